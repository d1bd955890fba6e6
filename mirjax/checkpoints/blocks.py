"""Reads the blocks of a tensor that some devices hold, and nothing else of it."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from mirjax.checkpoints.tensors import Stored
from mirjax.models.axes import Indices

Block = Sequence[Indices]


def read_blocks(tensors: Stored, name: str, blocks: Mapping[int, Block]) -> dict[int, np.ndarray]:
    """Blocks that differ on one axis alone are read together, so what they share is read once."""
    axes = zip(*blocks.values(), strict=True)
    differing = [axis for axis, each in enumerate(axes) if len({places.tobytes() for places in each}) > 1]
    together = collections.defaultdict(list)
    for cut, block in blocks.items():
        together[tuple(block[axis].tobytes() for axis in differing[:-1])].append(cut)
    found: dict[int, np.ndarray] = {}
    for cuts in together.values():
        needed = [_distinct(each) for each in zip(*(blocks[cut] for cut in cuts), strict=True)]
        values = _read(tensors, name, needed)
        found |= {cut: _arranged(values, needed, blocks[cut]) for cut in cuts}
    return found


def _distinct(places: Sequence[Indices]) -> Indices:
    return np.flatnonzero(np.bincount(np.concatenate(places) + 1)[1:])


def _read(tensors: Stored, name: str, needed: Block, box: tuple[slice, ...] = ()) -> np.ndarray:
    """One read for each box of adjacent places."""
    if not all(map(len, needed)):
        return np.zeros([len(each) for each in needed], tensors.read_dtype(name))
    if len(box) == len(needed):
        return tensors.read(name, box)
    places = needed[len(box)]
    runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    parts = [_read(tensors, name, needed, (*box, slice(int(run[0]), int(run[-1]) + 1))) for run in runs]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, len(box))


def _arranged(values: np.ndarray, present: Block, block: Block) -> np.ndarray:
    if not values.size:
        return np.zeros([len(each) for each in block], values.dtype)
    for axis, (have, want) in enumerate(zip(present, block, strict=True)):
        if not np.array_equal(have, want):
            values = values.take(np.searchsorted(have, want), axis)
            values.swapaxes(0, axis)[want < 0] = 0
    return values
