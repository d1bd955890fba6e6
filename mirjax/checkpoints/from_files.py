"""Fills weights from files. Each process reads only what its own devices hold, one weight of one layer at a time."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array
from tqdm.auto import tqdm

from mirjax.checkpoints.blocks import Block, read_blocks
from mirjax.checkpoints.fingerprint import LANES, checksum, factors
from mirjax.checkpoints.placing import Place, as_held, blank, rounding_of, with_layer
from mirjax.checkpoints.tensors import Stored
from mirjax.models import Weight
from mirjax.models.int8 import Channels
from mirjax.models.weight import Shape, join


def fill_from_files(
    weights: Sequence[Weight], tensors: Stored, mesh: Mesh, place: Place, *, progress: bool
) -> dict[str, np.ndarray]:
    """Returns each tensor's checksum."""
    wanted = [name for weight in weights for name in weight.layout.tensors()]
    checksums, rows = np.zeros((len(wanted), 2, LANES), np.uint32), {name: row for row, name in enumerate(wanted)}
    total = sum(math.prod(weight.layout.stack_shape) for weight in weights)
    with tqdm(desc="Loading weights", total=total, unit="weight", leave=False, disable=not progress) as bar:
        for weight in weights:
            for counted in _fill(weight, tensors, NamedSharding(mesh, weight.layout.spec)):
                for name, own in counted:
                    checksums[rows[name]] += own
                bar.update()
            weight.set_value(place(weight.get_raw_value()))
    as_held, as_stored = _summed_over_processes(checksums, mesh).swapaxes(0, 1)
    tensors.verify(dict(zip(wanted, as_stored, strict=True)))
    return dict(zip(wanted, as_held, strict=True))


def _fill(weight: Weight, tensors: Stored, sharding: NamedSharding) -> Iterator[list[tuple[str, np.ndarray]]]:
    """After each layer or expert, yields the checksums of the blocks that it falls to this process to count.

    Each is a pair: in the weight's dtype, and, if there is a record to compare with, as stored.
    """
    layout = weight.layout
    cuts = sorted(set(map(_first_row, sharding.addressable_devices_indices_map((layout.num_shards,)).values())))
    blocks = {cut: layout.blocks(cut) for cut in cuts}
    spread = functools.partial(_spread, sharding, layout.num_shards)
    weighting = spread({cut: [factors(block) for block in layout.blocks(cut, once=True)] for cut in cuts})
    # The experts on different devices make one array, so they need one dtype.
    mixed = layout.num_shards > 1 and len(set(map(tensors.read_dtype, layout.tensors()))) > 1
    value = blank(weight, sharding) if layout.stack else None
    for index in np.ndindex(layout.stack_shape):
        names = {cut: layout.names(index, cut) for cut in cuts}
        parts = spread(jax.tree.map(lambda x: x.astype(np.float32) if mixed else x, _read(tensors, names, blocks)))
        sums = [
            _checksums(part, own, sharding, weight.dtype, part.dtype if tensors.recorded else weight.dtype)
            for part, own in zip(parts, weighting, strict=True)
        ]
        value = _join(value, index, parts, sharding, layout.pattern, layout.padding, weight.dtype, rounding_of(weight))
        jax.block_until_ready(value)
        del parts
        yield [
            (names[_first_row(shard.index)][part], np.asarray(shard.data)[0])
            for part, each in enumerate(sums)
            for shard in each.addressable_shards
            if shard.replica_id == 0
        ]
    weight.set_value(value)


def _read(
    tensors: Stored, names: Mapping[int, list[str]], blocks: Mapping[int, Sequence[Block]]
) -> dict[int, list[np.ndarray]]:
    """Each cut's block of each of its tensors."""
    wanted: dict[str, dict[int, Block]] = collections.defaultdict(dict)
    for cut, own in names.items():
        for name, block in zip(own, blocks[cut], strict=True):
            wanted[name][cut] = block
    found = {name: read_blocks(tensors, name, own) for name, own in wanted.items()}
    return {cut: [found[name][cut] for name in own] for cut, own in names.items()}


def _spread(sharding: NamedSharding, cuts: int, trees: Mapping[int, Any]) -> Any:
    """Joins the arrays of all cuts on their first axis, given those of this process's."""

    def whole(*arrays: np.ndarray) -> Array:
        own, (rows, *rest) = dict(zip(trees, arrays, strict=True)), arrays[0].shape
        return jax.make_array_from_callback((cuts * rows, *rest), sharding, lambda at: own[_first_row(at) // rows])

    return jax.tree.map(whole, *trees.values())


def _first_row(index: Any) -> int:
    return index[0].start or 0


def _summed_over_processes(own: np.ndarray, mesh: Mesh) -> np.ndarray:
    if not mesh.is_multi_process:
        return own
    sharding, devices = NamedSharding(mesh, PartitionSpec(mesh.axis_names)), mesh.local_devices
    shards = [jax.device_put(own[None] * (device == devices[0]), device) for device in devices]
    every = jax.make_array_from_single_device_arrays((mesh.size, *own.shape), sharding, shards)
    return np.asarray(jax.jit(lambda x: x.sum(0, x.dtype), out_shardings=NamedSharding(mesh, PartitionSpec()))(every))


@functools.partial(jax.jit, static_argnames=("sharding", "held", "stored"))
def _checksums(part: Array, weighting: list[Array], sharding: NamedSharding, held: np.dtype, stored: np.dtype) -> Array:
    """A pair for each cut. In one program with `_join`, the cast that they share would be written out."""

    def pair(block: Array, own: list[Array]) -> Array:
        by_dtype = {dtype: checksum(block.astype(dtype), own) for dtype in dict.fromkeys((held, stored))}
        return jnp.stack([by_dtype[held], by_dtype[stored]])[None]

    return _on_each_device(pair, sharding)(part, weighting)


@functools.partial(
    jax.jit, static_argnames=("sharding", "pattern", "padding", "dtype", "rounding"), donate_argnames="stack"
)
def _join(
    stack: Any,
    index: tuple[int, ...],
    parts: list[Array],
    sharding: NamedSharding,
    pattern: str | None,
    padding: Shape,
    dtype: np.dtype,
    rounding: Channels | None,
) -> Any:
    """The parts as one layer, in its place in the stack if there is one."""

    def run(stack: Any, own: list[Array]) -> Any:
        layer = as_held(join([each.astype(dtype) for each in own], pattern, padding), rounding, sharding)
        return layer if stack is None else with_layer(stack, index, layer)

    return _on_each_device(run, sharding)(stack, parts)


def _on_each_device(function: Callable[..., Any], sharding: NamedSharding) -> Callable[..., Any]:
    if sharding.spec == PartitionSpec():
        return function
    return jax.shard_map(function, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec, check_vma=False)
