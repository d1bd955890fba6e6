"""Reads only the blocks of a tensor that the local shards need."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from mirjax.checkpoints.tensors import Stored
from mirjax.models.axes import Indices

Block = Sequence[Indices]


def read_blocks(tensors: Stored, name: str, blocks: Mapping[int, Block]) -> dict[int, np.ndarray]:
    """Reads each shard's block. Blocks that differ on only one axis are read together, so shared data is read once."""
    axes = zip(*blocks.values(), strict=True)
    differing = [axis for axis, per_block in enumerate(axes) if len({indices.tobytes() for indices in per_block}) > 1]
    together = collections.defaultdict(list)
    for shard, block in blocks.items():
        together[tuple(block[axis].tobytes() for axis in differing[:-1])].append(shard)
    found: dict[int, np.ndarray] = {}
    for shards in together.values():
        needed = [_distinct(per_block) for per_block in zip(*(blocks[shard] for shard in shards), strict=True)]
        values = _read(tensors, name, needed)
        found |= {shard: _arranged(values, needed, blocks[shard]) for shard in shards}
    return found


def _distinct(indices: Sequence[Indices]) -> Indices:
    return np.flatnonzero(np.bincount(np.concatenate(indices) + 1)[1:])


def _read(tensors: Stored, name: str, needed: Block, box: tuple[slice, ...] = ()) -> np.ndarray:
    """Reads the `needed` indices, with one read for each contiguous box."""
    if not all(map(len, needed)):
        return np.zeros([len(axis_indices) for axis_indices in needed], tensors.read_dtype(name))
    if len(box) == len(needed):
        return tensors.read(name, box)
    indices = needed[len(box)]
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    parts = [_read(tensors, name, needed, (*box, slice(int(run[0]), int(run[-1]) + 1))) for run in runs]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, len(box))


def _arranged(values: np.ndarray, present: Block, block: Block) -> np.ndarray:
    if not values.size:
        return np.zeros([len(indices) for indices in block], values.dtype)
    for axis, (have, want) in enumerate(zip(present, block, strict=True)):
        if not np.array_equal(have, want):
            values = values.take(np.searchsorted(have, want), axis)
            values.swapaxes(0, axis)[want < 0] = 0
    return values
