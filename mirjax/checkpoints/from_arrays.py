"""Fills weights from arrays, with one program on the devices for each layer of each weight."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from mirjax.checkpoints.arrays import Arrays
from mirjax.checkpoints.forms import Form, checksums, layers_of
from mirjax.checkpoints.placing import Place, as_held, blank, with_layer
from mirjax.models import Weight
from mirjax.models.quantization import Storage

# The host runs ahead of the devices until this many bytes of unsharded tensors are queued there.
_MAX_QUEUED_BYTES = 2**30


def fill_from_arrays(weights: Sequence[Weight], arrays: Arrays, mesh: Mesh, place: Place) -> dict[str, np.ndarray]:
    """Loads the weights, and returns each tensor's checksum."""
    names, sums, waiting = [], [], 0
    for weight in weights:
        form, sharding, value = Form.of(weight.layout), NamedSharding(mesh, weight.layout.spec), None
        for index, layer_names in layers_of(weight.layout):
            if index and value is None:
                value = blank(weight, sharding)
            flat = [name for part in layer_names for name in part]
            tensors = arrays.take(flat, mesh)
            value, layer_sums = _placed(value, index, tensors, form, sharding, weight.dtype, Storage.of(weight.layout))
            names += flat
            sums.append(layer_sums)
            if (waiting := waiting + sum(tensor.nbytes for tensor in tensors)) > _MAX_QUEUED_BYTES:
                jax.block_until_ready(value)
                waiting = 0
        assert value is not None
        weight.set_value(place(value))
    jax.block_until_ready([weight.get_raw_value() for weight in weights])
    return dict(zip(names, np.concatenate(jax.device_get(sums)), strict=True))


@functools.partial(jax.jit, static_argnames=("form", "sharding", "dtype", "storage"), donate_argnames="stack")
def _placed(
    stack: Array | None,
    index: tuple[int, ...],
    tensors: list[Array],
    form: Form,
    sharding: NamedSharding,
    dtype: np.dtype,
    storage: Storage | None,
) -> tuple[Array, Array]:
    """The weight with this layer in it, and the checksums of the layer's tensors."""

    def on_each_device(stack: Array | None, index: tuple[int, ...], tensors: list[Array]) -> tuple[Array, Array]:
        count, cast = len(tensors) // len(form.parts), [tensor.astype(dtype) for tensor in tensors]
        parts = [jnp.stack(cast[first : first + count]) for first in range(0, len(cast), count)]
        shard = form.share(parts, lax.axis_index(sharding.spec[0]) if form.cuts > 1 else 0)
        held = as_held(shard, storage, sharding)
        return held if stack is None else with_layer(stack, index, held), jnp.concatenate(
            [checksums(part) for part in parts]
        )

    sharded, replicated = sharding.spec, PartitionSpec()
    specs: dict[str, Any] = {"in_specs": (sharded, replicated, replicated), "out_specs": (sharded, replicated)}
    return jax.shard_map(on_each_device, mesh=sharding.mesh, check_vma=False, **specs)(stack, index, tensors)
