"""Bidirectional attention within packed segments, for encoders. It has no KV cache.

A tile of one segment's queries visits that segment's keys a block at a time, with an online softmax. The loop lengths
come from the segments, so time is proportional to the sum of their squares, and only one block of scores ever exists.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax_kernels.attention.layout import Queries, RelativeBias, Sight, bias_at, check_bias

Segments = Int[Array, " segments"]
Softmax = tuple[Float[Array, "heads queries 1"], Float[Array, "heads queries 1"], Float[Array, "heads queries dim"]]


class Tiling(NamedTuple):
    """The queries per tile and keys per block for segments of up to `longest` tokens."""

    longest: int
    queries: int
    keys: int


_ANY = 2**31 - 1
# Small tiles waste least on a CPU, but only large ones use several cores. An accelerator wants few iterations.
_CPU = Tiling(32, 32, 32), Tiling(64, 64, 64), Tiling(128, 32, 128), Tiling(256, 64, 256), Tiling(_ANY, 256, 256)
_ACCELERATOR = Tiling(128, 128, 128), Tiling(_ANY, 512, 512)
_MASKED = -1e30


@functools.partial(jax.jit, static_argnames=("scale", "soft_cap", "max_len"))
def packed_attention(
    q: Queries,
    k: Queries,
    v: Queries,
    starts: Segments,
    lens: Segments,
    *,
    scale: float | None = None,
    soft_cap: float | None = None,
    max_len: int | None = None,
    bias: RelativeBias | None = None,
) -> Queries:
    """Each token of the segment `starts[s] : starts[s] + lens[s]` attends to all of that segment.

    Args:
        starts, lens: The segments are in order and do not overlap, but may be empty or leave gaps.
        scale: Multiplies the scores; `dim ** -0.5` by default.
        soft_cap: Replaces each scaled score `s` with `soft_cap * tanh(s / soft_cap)`, before the bias.
        max_len: A promise that no segment is longer. No code is compiled for longer ones.
        bias: `[heads, 2 * R + 1]`. Entry `clip(key - query, -R, R) + R` is added to the scaled score.

    Returns:
        The output, which is zero for tokens of no segment. Nothing outside a segment, NaN included, affects it.
    """
    if q.ndim != 3 or not q.shape == k.shape == v.shape or not q.dtype == k.dtype == v.dtype:
        found = ", ".join(f"{x.dtype}{list(x.shape)}" for x in (q, k, v))
        raise ValueError(f"q, k and v must be [tokens, heads, dim] and alike, but they are {found}")
    if starts.ndim != 1 or starts.shape != lens.shape:
        raise ValueError(f"starts and lens must both be [segments], but they are {starts.shape} and {lens.shape}")
    check_bias(bias, q.shape[1])
    longest = min(max_len or len(q), len(q))
    sight = Sight(bias=bias, soft_cap=soft_cap)
    attend = functools.partial(_attend, q, k, v, starts, sight, q.shape[-1] ** -0.5 if scale is None else scale)

    def run(tilings: tuple[Tiling, ...]) -> Queries:
        out, served = jnp.zeros_like(q), 0
        for tiling in tilings:
            if served < longest:
                served_lens = jnp.where((lens > served) & (lens <= tiling.longest), lens, 0)
                out, served = attend(out, served_lens, Tiling(*(min(size, longest) for size in tiling))), tiling.longest
        return out

    return lax.platform_dependent(cpu=lambda: run(_CPU), default=lambda: run(_ACCELERATOR))


def _attend(
    q: Queries,
    k: Queries,
    v: Queries,
    starts: Segments,
    sight: Sight,
    scale: float,
    out: Queries,
    lens: Segments,
    tiling: Tiling,
) -> Queries:
    """Fills `out` for the segments whose `lens` are not zero."""
    counts = -(-lens // tiling.queries)
    ends = jnp.cumsum(counts)
    dot = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)

    def span(first: Int[Array, ""], end: Int[Array, ""], size: int) -> tuple[Array, Array]:
        """Where a slice of `size` rows starts so as to stay inside the array, and which of its rows are wanted."""
        start = jnp.minimum(first, len(q) - size)
        rows = start + jnp.arange(size)
        return start, (rows >= first) & (rows < end)

    def attend_tile(index: Int[Array, ""], out: Queries) -> Queries:
        segment = (index >= ends).sum()
        first, length = starts[segment], lens[segment]
        row, wanted = span(first + (index - (ends - counts)[segment]) * tiling.queries, first + length, tiling.queries)
        queries = lax.dynamic_slice_in_dim(q, row, tiling.queries).swapaxes(0, 1)

        def visit(block: int | Int[Array, ""], before: Softmax | None) -> Softmax:
            column, visible = span(first + block * tiling.keys, first + length, tiling.keys)
            # A masked row may hold NaN, and neither a weight of zero nor an added mask would hide it.
            keys, values = (
                jnp.where(visible[:, None], lax.dynamic_slice_in_dim(x, column, tiling.keys).swapaxes(0, 1), 0)
                for x in (k, v)
            )
            scores = sight.scores(dot("hqd,hkd->hqk", queries, keys), scale) + jnp.where(visible, 0, _MASKED)
            if (bias := sight.bias) is not None:
                scores += bias_at(bias, column - row + jnp.arange(tiling.keys) - jnp.arange(tiling.queries)[:, None])
            peak = scores.max(-1, keepdims=True)
            peak = peak if before is None else jnp.maximum(peak, before[0])
            weights = jnp.exp(scores - peak)
            total, weighted = weights.sum(-1, keepdims=True), dot("hqk,hkd->hqd", weights.astype(v.dtype), values)
            if before is None:
                return peak, total, weighted
            decay = jnp.exp(before[0] - peak)
            return peak, before[1] * decay + total, before[2] * decay + weighted

        if tiling.longest <= tiling.keys:
            _, total, weighted = visit(0, None)
        else:
            zeros = jnp.zeros((*queries.shape[:2], 1), jnp.float32)
            empty = zeros + _MASKED, zeros, jnp.zeros(queries.shape, jnp.float32)
            _, total, weighted = lax.fori_loop(0, -(-length // tiling.keys), visit, empty)
        new, old = (weighted / total).swapaxes(0, 1), lax.dynamic_slice_in_dim(out, row, tiling.queries)
        return lax.dynamic_update_slice_in_dim(out, jnp.where(wanted[:, None, None], new.astype(q.dtype), old), row, 0)

    return lax.fori_loop(0, ends[-1], attend_tile, out)
