"""Walks a ragged batch through the delta rule in plain XLA, a group of rows at a time and a chunk at a time.

Only one group's slots are ever out of the pool. The loop lengths come from the batch, so time is proportional to the
tokens present. But on a GPU each iteration of such a loop costs a host sync. So there the loops have a fixed length,
unless that would take much more work than the syncs cost.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int

from mirjax_kernels.recurrent.layout import DeltaShape, DeltaState, Inputs, Outputs, Spans, load_slots, store_slots
from mirjax_kernels.recurrent.rule import advance

Rule = Callable[..., tuple[Array, DeltaState]]
Progress = tuple[Outputs, DeltaState]


class Tiling(NamedTuple):
    """The most requests in a group, and the most tokens in a chunk and in all of a group's chunks.

    `all_matmuls` is that of `advance`.
    """

    requests: int
    chunk: int
    tokens: int
    all_matmuls: bool


# A CPU wants a slot to stay in its cache, and an accelerator wants few iterations.
CPU = Tiling(1, 16, 16, all_matmuls=True)
ACCELERATOR = Tiling(16, 128, 144, all_matmuls=False)
FIXED = Tiling(64, 128, 1024, all_matmuls=False)
# Fixed-length loops pad every row to a chunk. They are used if that makes at most this many tokens.
_MOST_PADDED_TOKENS = 4096


def unsupported_shape(shape: DeltaShape, *, interpret: bool) -> str | None:
    """Every shape runs."""
    return None


def unsupported_device(device: jax.Device) -> str | None:
    """Every device runs it."""
    return None


def run(
    inputs: Inputs,
    conv_weight: Float32[Array, "taps channels"],
    state: DeltaState,
    spans: Spans,
    *,
    max_query_len: int,
    write: bool,
    interpret: bool,
    in_turn: bool = False,
) -> Progress:
    """`gated_delta` with its arguments checked."""
    arguments = inputs, conv_weight, state, spans
    options: dict[str, Any] = {"max_query_len": max_query_len, "write": write, "in_turn": in_turn}
    forms = {
        "cpu": functools.partial(walk_present_rows, CPU, *arguments, **options),
        "default": functools.partial(walk_present_rows, ACCELERATOR, *arguments, **options),
    }
    # A fixed walk passes a row's state from chunk to chunk through the pool, which `write=False` forbids.
    one_chunk = max_query_len <= FIXED.chunk
    if (write or one_chunk) and len(spans.start) * min(max_query_len, FIXED.chunk) <= _MOST_PADDED_TOKENS:
        forms["cuda"] = functools.partial(walk_all_rows, FIXED, *arguments, **options)
    out, pool = lax.platform_dependent(**forms)
    return out, pool if write else state


def walk_present_rows(
    tiling: Tiling,
    inputs: Inputs,
    conv_weight: Float32[Array, "taps channels"],
    state: DeltaState,
    spans: Spans,
    *,
    max_query_len: int,
    write: bool,
    in_turn: bool,
) -> Progress:
    """Runs the rows of one token, then the longer ones, in loops whose lengths depend on the batch."""
    rule = functools.partial(advance, conv_weight, all_matmuls=tiling.all_matmuls)
    progress, size = (_no_outputs(inputs, state), state), 1 if in_turn else tiling.requests
    progress = _serve(inputs, rule, spans.only(spans.length == 1), progress, size, 1, write=write)
    if max_query_len == 1:
        return progress
    return walk_longer_rows(tiling, inputs, conv_weight, progress, spans, max_query_len=max_query_len, write=write)


def walk_longer_rows(
    tiling: Tiling,
    inputs: Inputs,
    conv_weight: Float32[Array, "taps channels"],
    progress: Progress,
    spans: Spans,
    *,
    max_query_len: int,
    write: bool,
) -> Progress:
    """Adds the rows of more than one token to the outputs and the state so far."""
    rule = functools.partial(advance, conv_weight, all_matmuls=tiling.all_matmuls)
    chunk = min(tiling.chunk, max_query_len)
    size = min(tiling.requests, tiling.tokens // chunk)
    return _serve(inputs, rule, spans.only(spans.length > 1), progress, size, chunk, write=write)


def walk_all_rows(
    tiling: Tiling,
    inputs: Inputs,
    conv_weight: Float32[Array, "taps channels"],
    state: DeltaState,
    spans: Spans,
    *,
    max_query_len: int,
    write: bool,
    in_turn: bool,
) -> Progress:
    """Runs every row's first chunk in groups, then the later chunks one by one, in loops of a fixed length.

    It is a row's first chunk that may be short. The later ones are then full, so the packed tokens bound their number.
    """
    rule = functools.partial(advance, conv_weight, all_matmuls=tiling.all_matmuls)
    rows, chunk = len(spans.start), min(tiling.chunk, max_query_len)

    def serve_group(progress: Progress, group: Spans) -> tuple[Progress, None]:
        out, pool = progress
        out, held = _serve_chunk(inputs, rule, group, chunk, 0, (out, _load(pool, group)))
        return (out, _store(pool, group, held) if write else pool), None

    later_chunks = jnp.maximum(spans.length - 1, 0) // chunk
    firsts = spans._replace(length=spans.length - later_chunks * chunk)
    iterations = rows if in_turn else -(-rows // min(tiling.requests, tiling.tokens // chunk))
    groups = jax.tree.map(lambda field: jnp.pad(field, (0, -rows % iterations)).reshape(iterations, -1), firsts)
    progress, _ = lax.scan(serve_group, (_no_outputs(inputs, state), state), groups)
    if max_query_len == chunk:
        return progress

    index, ends = jnp.arange((len(inputs.x) - 1) // chunk), jnp.cumsum(later_chunks)
    row = jnp.minimum((index[:, None] >= ends).sum(1), rows - 1)
    whole = spans.take(row)
    done = whole.length - (ends[row] - index) * chunk
    later = Spans(whole.start + done, jnp.where(index < ends[-1], chunk, 0), whole.earlier + done, whole.slot)
    return lax.scan(serve_group, progress, jax.tree.map(lambda field: field[:, None], later))[0]


def _serve(
    inputs: Inputs, rule: Rule, spans: Spans, progress: Progress, size: int, chunk: int, *, write: bool
) -> Progress:
    """Fills the outputs and advances the state for the rows that are not empty, `size` of them at a time."""
    rows, ranks = len(spans.start), jnp.cumsum(spans.length > 0)
    size = min(size, rows)

    def serve_group(index: Int[Array, ""], progress: Progress) -> Progress:
        out, pool = progress
        wanted = index * size + jnp.arange(size)
        group = spans.take(jnp.minimum((ranks <= wanted[:, None]).sum(1), rows - 1)).only(wanted < ranks[-1])
        serve_chunk = functools.partial(_serve_chunk, inputs, rule, group, chunk)
        # A loop even for one chunk: a CPU would fuse the arithmetic with the store, run it slowly and copy the pool.
        out, held = lax.fori_loop(0, -(-group.length.max() // chunk), serve_chunk, (out, _load(pool, group)))
        return out, _store(pool, group, held) if write else pool

    return lax.fori_loop(0, -(-ranks[-1] // size), serve_group, progress)


def _serve_chunk(
    inputs: Inputs, rule: Rule, group: Spans, chunk: int, step: Int[Array, ""] | int, progress: Progress
) -> Progress:
    """Takes chunk number `step` of each row through the rule. The state is that of the group, and not the pool."""
    out, held = progress
    offsets = step * chunk + jnp.arange(chunk)
    live = offsets < group.length[:, None]
    tokens = jnp.where(live, group.start[:, None] + offsets, len(out))
    x, log_decay, beta = (array.at[tokens].get(mode="fill", fill_value=0).astype(out.dtype) for array in inputs)
    result, held = rule(held, x, log_decay, beta, live.sum(1))
    return out.at[tokens].set(result, mode="drop"), held


def _no_outputs(inputs: Inputs, state: DeltaState) -> Outputs:
    return jnp.zeros((len(inputs.x), *state.recurrent.shape[1:3]), jnp.float32)


def _load(pool: DeltaState, group: Spans) -> DeltaState:
    return DeltaState._make(load_slots(array, group) for array in pool)


def _store(pool: DeltaState, group: Spans, held: DeltaState) -> DeltaState:
    return DeltaState._make(store_slots(array, group, new) for array, new in zip(pool, held, strict=True))
