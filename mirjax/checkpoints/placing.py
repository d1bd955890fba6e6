"""Moves arrays between devices without passing through the host, and small ones to the host."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from mirjax.config.parallel import AXES
from mirjax.models import Weight
from mirjax.models.quantization import Storage
from mirjax.types.errors import InvalidArgumentError

Result = TypeVar("Result")
Place = Callable[[Array], Array]


def default_mesh() -> Mesh:
    """The default device, as an engine's mesh."""
    return Mesh(np.full((1,) * len(AXES), jnp.zeros(()).device), AXES)


def blank(weight: Weight, sharding: NamedSharding) -> Any:
    """A zeroed stack of layers to fill."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype, device=sharding), weight.get_raw_value())


def as_held(block: Array, storage: Storage | None, sharding: NamedSharding) -> Any:
    """One device's block of one layer, quantised if it has a `storage`."""
    return block if storage is None else storage.rounded(block, sharding.spec[0] if sharding.spec else None)


def with_layer(stack: Any, index: tuple[int, ...], layer: Any) -> Any:
    def update(whole: Array, values: Array) -> Array:
        return jax.lax.dynamic_update_slice(whole, values[(None,) * len(index)], (*index, *[0] * values.ndim))

    def update_bits(*pair: Array) -> Array:
        """Updates the array as integers, since a CPU would pass over all of a bfloat16 or FP8 array to write to it."""
        dtype = pair[0].dtype
        return update(*(array.view(f"uint{8 * dtype.itemsize}") for array in pair)).view(dtype)

    def put(whole: Array, values: Array) -> Array:
        on_cpu = update_bits if whole.dtype in (jnp.bfloat16, jnp.float8_e4m3fn) else update
        return jax.lax.platform_dependent(whole, values, cpu=on_cpu, default=update)

    return jax.tree.map(put, stack, layer)


def whole_on(mesh: Mesh, array: Any) -> Array:
    """The array, replicated on every device of the mesh. It may share the given one's memory."""
    wanted = NamedSharding(mesh, PartitionSpec())
    if not isinstance(array, jax.Array):
        return jax.make_array_from_callback(array.shape, wanted, lambda _: np.asarray(array))
    if array.sharding == wanted:
        return array
    # `device_put` joins shards on the host.
    copies = {shard.device: shard.data for shard in gathered(array).addressable_shards}
    first = next(iter(copies.values()))
    shards = [copies[device] if device in copies else jax.device_put(first, device) for device in mesh.local_devices]
    return jax.make_array_from_single_device_arrays(array.shape, wanted, shards)


def gathered(array: Array) -> Array:
    """The array, replicated on its own devices."""
    if array.is_fully_replicated:
        return array
    assert isinstance(array.sharding, NamedSharding)
    return in_turn(array, _identity(NamedSharding(array.sharding.mesh, PartitionSpec()))(array))


def on_host(name: str, array: Any) -> np.ndarray:
    """The whole array in NumPy. If it spans processes, all of them must call this."""
    if isinstance(array, np.ndarray):
        return array
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer) or array.is_deleted():
        raise InvalidArgumentError(
            f"{name} is traced, or has been deleted by a step that it was donated to; "
            "use what the step returned, outside jit"
        )
    return np.asarray(array if array.is_fully_addressable else gathered(array).addressable_data(0))


def in_turn(given: Array, result: Result) -> Result:
    """Returns `result`, after waiting for it if `given` spans processes.

    CPUs run programs concurrently, and their collectives then deadlock.
    """
    return result if given.is_fully_addressable else jax.block_until_ready(result)


def on_auto_axes(array: Array) -> Array:
    """The same buffers, on a mesh with automatic axes.

    With explicit axes, a program would have to state each result's sharding.
    """
    sharding = array.sharding
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
        return array
    mesh = sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, NamedSharding(mesh, sharding.spec), shards)


@functools.lru_cache(maxsize=16)
def _identity(sharding: NamedSharding) -> Any:
    return jax.jit(lambda array: array, out_shardings=sharding)
