"""Random batches, padded with NaN to expose mistakes, for the start-up check of `auto` and for tests."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mirjax_kernels.attention.layout import RaggedBatch
from mirjax_kernels.recurrent.layout import DeltaShape, DeltaState, delta_state_shapes


class Case(NamedTuple):
    """The positional arguments of `gated_delta`, in NumPy."""

    x: np.ndarray
    log_decay: np.ndarray
    beta: np.ndarray
    conv_weight: np.ndarray
    state: DeltaState
    batch: RaggedBatch


def random_case(
    shape: DeltaShape, lens: Sequence[int], *, tokens: int | None = None, slot_offset: int = 0, seed: int = 0
) -> Case:
    """Rows of these lengths in shuffled slots, with a gap before every second one.

    Every third row starts at position 0, and an empty row names the slot of the row before it. Tokens of no row hold
    NaN, and so does every slot that no row resumes.
    """
    rng, rows = np.random.default_rng(seed), np.arange(len(lens))
    query_lens = np.array(lens, np.int32)
    ends = np.cumsum(query_lens + rows % 2, dtype=np.int32)
    slots = rng.permutation(len(lens) + 1)[:-1].astype(np.int32)
    slots = np.where(query_lens > 0, slots, np.roll(slots, 1))
    earlier = (rows % 3).astype(np.int32)
    batch = RaggedBatch(ends - query_lens, query_lens, query_lens + earlier, np.stack([slots, slots[::-1]], 1))  # type: ignore[arg-type]

    positions = np.arange(tokens or ends[-1] + 1)[:, None]
    live = ((positions >= ends - query_lens) & (positions < ends)).any(1, keepdims=True)
    decay, beta = rng.random((2, len(positions), shape.value_heads), np.float32)
    # Some heads remember the whole sequence, and some only a few tokens.
    rates = np.geomspace(1e-3, 3, shape.value_heads, dtype=np.float32)
    x = rng.standard_normal((len(positions), shape.channels), np.float32)
    x, log_decay, beta = (np.where(live, array, np.nan) for array in (x, -decay * rates, beta))

    shapes = delta_state_shapes(slot_offset + len(lens) + 1, *dataclasses.astuple(shape))
    state = [np.full(array.shape, np.nan, np.float32) for array in shapes]
    resumed = slots[(query_lens > 0) & (earlier > 0)] + slot_offset
    for array in state:
        array[resumed] = rng.standard_normal((len(resumed), *array.shape[1:]), np.float32)
    conv_weight = rng.standard_normal((shape.taps, shape.channels), np.float32) / 2
    return Case(x, log_decay, beta, conv_weight, DeltaState._make(state), batch)
