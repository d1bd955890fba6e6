"""Reads only the blocks of a tensor that the local shards need."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mirjax.checkpoints.matrices import Index
from mirjax.checkpoints.tensors import Box, Stored, stored_index
from mirjax.models.axes import Indices
from mirjax_kernels.quantized.weight import CODE_DTYPES, Packing

Block = Sequence[Indices]
Read = Callable[[Box], np.ndarray]


class CodedBlock(NamedTuple):
    """A block of a quantised matrix, with a row for each output and an element for each code."""

    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None


def read_blocks(tensors: Stored, name: str, blocks: Mapping[int, Block]) -> dict[int, np.ndarray]:
    """Reads each shard's block. A quantised matrix is dequantised."""
    return _read_each(functools.partial(tensors.read, name), tensors.read_dtype(name), blocks)


def read_coded_blocks(
    tensors: Stored, name: str, blocks: Mapping[int, Block], packing: Packing
) -> dict[int, CodedBlock]:
    """Reads each shard's block of a quantised matrix, with a scale for each of the packing's groups of each output."""
    entry = tensors.entries[name]

    def coded(codes: np.ndarray, block: Block) -> CodedBlock:
        *experts, outputs, inputs = block
        firsts = inputs[:: packing.group or len(inputs)]
        stack: Index
        stack, first_row = tuple(slice(axis[0], axis[-1] + 1) for axis in experts), 0
        if entry.part is not None:
            stack, first_row = entry.part[:1], entry.part[1]
        scales, zeros = tensors.stored_scales(entry, stack, first_row + outputs.clip(0), firsts.clip(0))
        # Padding gets no scale. Any in the rest of a group only meets the zero outputs of the matrix before.
        return CodedBlock(codes, np.where((outputs[:, None] < 0) | (firsts < 0), np.float32(0), scales), zeros)

    codes = _read_each(
        lambda box: tensors.stored_codes(entry, stored_index(entry, box)), CODE_DTYPES[packing.format], blocks
    )
    return {shard: coded(codes[shard], block) for shard, block in blocks.items()}


def _read_each(read: Read, dtype: np.dtype, blocks: Mapping[int, Block]) -> dict[int, np.ndarray]:
    """Blocks that differ on only one axis are read together, so shared data is read once."""
    axes = zip(*blocks.values(), strict=True)
    differing = [axis for axis, per_block in enumerate(axes) if len({indices.tobytes() for indices in per_block}) > 1]
    together = collections.defaultdict(list)
    for shard, block in blocks.items():
        together[tuple(block[axis].tobytes() for axis in differing[:-1])].append(shard)
    found: dict[int, np.ndarray] = {}
    for shards in together.values():
        needed = [_distinct(per_block) for per_block in zip(*(blocks[shard] for shard in shards), strict=True)]
        values = _read(read, dtype, needed)
        found |= {shard: _arranged(values, needed, blocks[shard]) for shard in shards}
    return found


def _distinct(indices: Sequence[Indices]) -> Indices:
    return np.flatnonzero(np.bincount(np.concatenate(indices) + 1)[1:])


def _read(read: Read, dtype: np.dtype, needed: Block, box: tuple[slice, ...] = ()) -> np.ndarray:
    """Reads the `needed` indices, with one read for each contiguous box."""
    if not all(map(len, needed)):
        return np.zeros([len(axis_indices) for axis_indices in needed], dtype)
    if len(box) == len(needed):
        return read(box)
    indices = needed[len(box)]
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    parts = [_read(read, dtype, needed, (*box, slice(int(run[0]), int(run[-1]) + 1))) for run in runs]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, len(box))


def _arranged(values: np.ndarray, present: Block, block: Block) -> np.ndarray:
    if not values.size:
        return np.zeros([len(indices) for indices in block], values.dtype)
    for axis, (have, want) in enumerate(zip(present, block, strict=True)):
        if not np.array_equal(have, want):
            values = values.take(np.searchsorted(have, want), axis)
            values.swapaxes(0, axis)[want < 0] = 0
    return values
