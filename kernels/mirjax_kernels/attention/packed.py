"""Attention within each of many packed segments, for encoders: every token sees its whole segment, and nothing is kept.

A tile of one segment's queries walks that segment's keys a block at a time with an online softmax. The loops take
their lengths from the segments, so time follows the sum of their squares, and only one block of scores ever exists.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax_kernels.attention.layout import Queries

_ByHead = Float[Array, "heads tokens dim"]
_MASKED = -1e30
# Each segment is served by the first tile that holds it whole, or else by the last.
_CPU = 32, 128
_ACCELERATOR = 128, 512


@functools.partial(jax.jit, static_argnames=("scale", "max_len"))
def packed_attention(
    q: Queries,
    k: Queries,
    v: Queries,
    starts: Int[Array, " segments"],
    lens: Int[Array, " segments"],
    *,
    scale: float | None = None,
    max_len: int | None = None,
    bias: Float[Array, "heads distances"] | None = None,
) -> Queries:
    """Each token of the segment `starts[s] : starts[s] + lens[s]` attends to all of that segment.

    Args:
        starts, lens: The segments are in order and do not overlap, but may be empty or leave gaps.
        scale: Multiplies the scores; `dim ** -0.5` by default.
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
    longest = min(max_len or len(q), len(q))
    scale = q.shape[-1] ** -0.5 if scale is None else scale

    def run(sizes: tuple[int, ...]) -> Queries:
        sizes = tuple(sorted({min(size, longest) for size in sizes}))
        queries, keys, values = (jnp.pad(x, ((0, sizes[-1]), (0, 0), (0, 0))).swapaxes(0, 1) for x in (q, k, v))
        out = jnp.zeros_like(queries)
        for above, size in zip((0, *sizes), sizes, strict=False):
            served = (lens > above) & ((lens <= size) | (size == sizes[-1]))
            out = _attend(queries, keys, values, out, starts, jnp.where(served, lens, 0), bias, scale, size)
        return out[:, : len(q)].swapaxes(0, 1)

    return lax.platform_dependent(cpu=lambda: run(_CPU), default=lambda: run(_ACCELERATOR))


def _attend(
    q: _ByHead,
    k: _ByHead,
    v: _ByHead,
    out: _ByHead,
    starts: Int[Array, " segments"],
    lens: Int[Array, " segments"],
    bias: Float[Array, "heads distances"] | None,
    scale: float,
    size: int,
) -> _ByHead:
    counts = -(-lens // size)
    ends = jnp.cumsum(counts)
    dot = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)
    offsets = jnp.arange(size)

    def tile(index: Int[Array, ""], out: _ByHead) -> _ByHead:
        segment = (index >= ends).sum()
        start, length = starts[segment], lens[segment]
        position = (index - ends[segment] + counts[segment]) * size
        queries = lax.dynamic_slice_in_dim(q, start + position, size, 1)

        def visit(block: Int[Array, ""], state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            keys, values = (lax.dynamic_slice_in_dim(x, start + block * size, size, 1) for x in (k, v))
            at = block * size + offsets
            scores = dot("hqd,hkd->hqk", queries, keys) * scale
            if bias is not None:
                reach = bias.shape[1] // 2
                scores += bias[:, jnp.clip(at - (position + offsets)[:, None], -reach, reach) + reach]
            scores = jnp.where(at < length, scores, _MASKED)
            peak = jnp.maximum(state[0], scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - peak), jnp.exp(state[0] - peak)
            new = dot("hqk,hkd->hqd", weights.astype(v.dtype), jnp.where((at < length)[:, None], values, 0))
            return peak, state[1] * decay + weights.sum(-1, keepdims=True), state[2] * decay + new

        column = jnp.zeros((len(q), size, 1), jnp.float32)
        first = column + _MASKED, column, jnp.zeros(queries.shape, jnp.float32)
        _, total, weighted = lax.fori_loop(0, counts[segment], visit, first)
        old = lax.dynamic_slice_in_dim(out, start + position, size, 1)
        new = jnp.where((position + offsets < length)[:, None], (weighted / total).astype(out.dtype), old)
        return lax.dynamic_update_slice_in_dim(out, new, start + position, 1)

    return lax.fori_loop(0, ends[-1], tile, out)
