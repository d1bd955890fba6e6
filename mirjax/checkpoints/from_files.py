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

from mirjax.checkpoints.blocks import Block, CodedBlock, read_blocks, read_coded_blocks
from mirjax.checkpoints.fingerprint import LANES, checksum, factors
from mirjax.checkpoints.placing import Place, as_held, blank, with_layer
from mirjax.checkpoints.tensors import Stored
from mirjax.models import Layout, Weight
from mirjax.models.quantization import Storage
from mirjax.models.weight import Shape, join
from mirjax_kernels import Quantized

_ReadBlocks = Callable[[str, Mapping[int, Block]], Mapping[int, Any]]


def fill_from_files(
    weights: Sequence[Weight], tensors: Stored, mesh: Mesh, place: Place, *, progress: bool
) -> dict[str, np.ndarray]:
    """Loads the weights, and returns each tensor's checksum."""
    wanted = [name for weight in weights for name in weight.layout.tensors()]
    checksums, rows = np.zeros((len(wanted), 2, LANES), np.uint32), {name: row for row, name in enumerate(wanted)}
    total = sum(math.prod(weight.layout.stack_shape) for weight in weights)
    with tqdm(desc="Loading weights", total=total, unit="weight", leave=False, disable=not progress) as bar:
        for weight in weights:
            for counted in _fill(weight, tensors, NamedSharding(mesh, weight.layout.spec)):
                for name, block_checksums in counted:
                    checksums[rows[name]] += block_checksums
                bar.update()
            weight.set_value(place(weight.get_raw_value()))
    as_held, as_stored = _summed_over_processes(checksums, mesh).swapaxes(0, 1)
    tensors.verify(dict(zip(wanted, as_stored, strict=True)))
    return dict(zip(wanted, as_held, strict=True))


def _fill(weight: Weight, tensors: Stored, sharding: NamedSharding) -> Iterator[list[tuple[str, np.ndarray]]]:
    """Loads one weight. After each layer or expert, yields the checksums of the blocks that this process counts.

    Each is a pair: in the weight's dtype, and, if there is a recorded checksum to compare with, in the stored dtype.
    """
    layout = weight.layout
    shard_ids = sorted(set(map(_first_row, sharding.addressable_devices_indices_map((layout.num_shards,)).values())))
    blocks = {shard_id: layout.blocks(shard_id) for shard_id in shard_ids}
    spread = functools.partial(_spread, sharding, layout.num_shards)
    weighting = spread(
        {shard_id: [factors(block) for block in layout.blocks(shard_id, once=True)] for shard_id in shard_ids}
    )
    read = _reader(tensors, layout)
    value = blank(weight, sharding) if layout.stack else None
    for index in np.ndindex(layout.stack_shape):
        names = {shard_id: layout.names(index, shard_id) for shard_id in shard_ids}
        parts = spread(_read(read, names, blocks))
        sums = [
            _checksums(part, part_factors, sharding, weight.dtype, part.dtype if tensors.recorded else weight.dtype)
            for part, part_factors in zip(parts, weighting, strict=True)
        ]
        value = _join(
            value, index, parts, sharding, layout.pattern, layout.padding, weight.dtype, Storage.of(weight.layout)
        )
        jax.block_until_ready(value)
        del parts
        yield [
            (names[_first_row(shard.index)][part], np.asarray(shard.data)[0])
            for part, part_sums in enumerate(sums)
            for shard in part_sums.addressable_shards
            if shard.replica_id == 0
        ]
    weight.set_value(value)


def _reader(tensors: Stored, layout: Layout) -> _ReadBlocks:
    if layout.published:
        assert layout.packing is not None
        return functools.partial(read_coded_blocks, tensors, packing=layout.packing)
    # The experts on different devices make one array, so they need one dtype.
    if layout.num_shards > 1 and len(set(map(tensors.read_dtype, layout.tensors()))) > 1:
        return lambda name, blocks: jax.tree.map(lambda x: x.astype(np.float32), read_blocks(tensors, name, blocks))
    return functools.partial(read_blocks, tensors)


def _read(
    read: _ReadBlocks, names: Mapping[int, list[str]], blocks: Mapping[int, Sequence[Block]]
) -> dict[int, list[Any]]:
    """Reads each shard's block of each of its tensors."""
    wanted: dict[str, dict[int, Block]] = collections.defaultdict(dict)
    for shard, shard_names in names.items():
        for name, block in zip(shard_names, blocks[shard], strict=True):
            wanted[name][shard] = block
    found = {name: read(name, tensor_blocks) for name, tensor_blocks in wanted.items()}
    return {shard: [found[name][shard] for name in shard_names] for shard, shard_names in names.items()}


def _spread(sharding: NamedSharding, num_shards: int, trees: Mapping[int, Any]) -> Any:
    """Builds global arrays, sharded on their first axis, from this process's shards."""

    def whole(*arrays: np.ndarray) -> Array:
        local, (rows, *rest) = dict(zip(trees, arrays, strict=True)), arrays[0].shape
        return jax.make_array_from_callback(
            (num_shards * rows, *rest), sharding, lambda at: local[_first_row(at) // rows]
        )

    return jax.tree.map(whole, *trees.values())


def _first_row(index: Any) -> int:
    return index[0].start or 0


def _summed_over_processes(local: np.ndarray, mesh: Mesh) -> np.ndarray:
    if not mesh.is_multi_process:
        return local
    sharding, devices = NamedSharding(mesh, PartitionSpec(mesh.axis_names)), mesh.local_devices
    shards = [jax.device_put(local[None] * (device == devices[0]), device) for device in devices]
    every = jax.make_array_from_single_device_arrays((mesh.size, *local.shape), sharding, shards)
    return np.asarray(jax.jit(lambda x: x.sum(0, x.dtype), out_shardings=NamedSharding(mesh, PartitionSpec()))(every))


@functools.partial(jax.jit, static_argnames=("sharding", "held", "stored"))
def _checksums(part: Any, weighting: list[Array], sharding: NamedSharding, held: np.dtype, stored: np.dtype) -> Array:
    """Each shard's pair of checksums. In one program with `_join`, the cast that they share would be materialised.

    Codes count as the values that they stand for, so a fingerprint does not depend on which weights stay packed.
    """

    def pair(block: Any, block_factors: list[Array]) -> Array:
        if isinstance(block, CodedBlock):
            block = _packed([block], held)
        by_dtype = {dtype: checksum(block.astype(dtype), block_factors) for dtype in dict.fromkeys((held, stored))}
        return jnp.stack([by_dtype[held], by_dtype[stored]])[None]

    return _on_each_device(pair, sharding)(part, weighting)


@functools.partial(
    jax.jit, static_argnames=("sharding", "pattern", "padding", "dtype", "storage"), donate_argnames="stack"
)
def _join(
    stack: Any,
    index: tuple[int, ...],
    parts: list[Any],
    sharding: NamedSharding,
    pattern: str | None,
    padding: Shape,
    dtype: np.dtype,
    storage: Storage | None,
) -> Any:
    """Joins the parts into one layer, and writes that into the stack if there is one."""

    def run(stack: Any, blocks: list[Any]) -> Any:
        if storage is not None and isinstance(blocks[0], CodedBlock):
            layer = storage.arranged(_packed(blocks, dtype))
        else:
            layer = as_held(join([block.astype(dtype) for block in blocks], pattern, padding), storage, sharding)
        return layer if stack is None else with_layer(stack, index, layer)

    return _on_each_device(run, sharding)(stack, parts)


def _packed(blocks: list[CodedBlock], dtype: np.dtype) -> Quantized:
    """Joins blocks along their outputs."""
    codes, scales, zeros = jax.tree.map(lambda *arrays: jnp.concatenate(arrays, -2), *blocks)
    return Quantized.pack(codes, scales, zeros, dtype, transposed=True)


def _on_each_device(function: Callable[..., Any], sharding: NamedSharding) -> Callable[..., Any]:
    if sharding.spec == PartitionSpec():
        return function
    return jax.shard_map(function, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec, check_vma=False)
