"""Paged attention in plain XLA, for CPUs and every GPU.

Queries are cut into tiles, and a group of tiles walks its keys a block at a time with an online softmax
(Milakov and Gimelshein, arXiv 1805.02867). Both loops take their length from the batch, so time follows the
tokens present, and only one block of keys for each tile of a group is ever gathered.
"""

import functools
from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax_kernels.attention.layout import (
    AttentionShape,
    KeysOrValues,
    Pages,
    Queries,
    RaggedBatch,
    write_pages,
)


class Tiling(NamedTuple):
    """Tiles in a group, queries in a tile and keys in a block."""

    tiles: int
    queries: int
    keys: int


# For decode and for prefill. A CPU wants a block to stay in its cache. A GPU wants few trips, since the host
# reads the loop's condition on each.
_CPU = Tiling(8, 1, 64), Tiling(1, 64, 128)
_ACCELERATOR = Tiling(32, 1, 512), Tiling(4, 128, 512)
_MASKED = -1e30


class Tiles(NamedTuple):
    """Each tile's request, first packed token, first position, and the position after its last."""

    row: Int[Array, " tiles"]
    token: Int[Array, " tiles"]
    position: Int[Array, " tiles"]
    end: Int[Array, " tiles"]


def unsupported_shape(shape: AttentionShape, *, interpret: bool) -> str | None:
    """Every shape runs."""
    return None


def unsupported_device(device: jax.Device) -> str | None:
    """Every device runs it."""
    return None


def attend(
    q: Queries,
    k: KeysOrValues,
    v: KeysOrValues,
    pages: Pages,
    batch: RaggedBatch,
    *,
    page_offset: Int[Array, ""],
    scale: float,
    max_query_len: int,
    interpret: bool,
) -> tuple[Queries, Pages]:
    """Writes K and V, then serves the requests with one query and the longer ones, each with its own tiling."""
    pages = write_pages(k, v, pages, batch, page_offset)

    def both_passes(decode: Tiling, prefill: Tiling) -> Queries:
        run = functools.partial(_attend_tiles, q, pages, batch, page_offset, scale)
        out = run(jnp.zeros_like(q), jnp.where(batch.query_lens == 1, 1, 0), decode)
        if max_query_len > 1:
            prefill = prefill._replace(queries=min(prefill.queries, max_query_len))
            out = run(out, jnp.where(batch.query_lens > 1, batch.query_lens, 0), prefill)
        return out

    return lax.platform_dependent(cpu=lambda: both_passes(*_CPU), default=lambda: both_passes(*_ACCELERATOR)), pages


def _attend_tiles(
    q: Queries,
    pages: Pages,
    batch: RaggedBatch,
    page_offset: Int[Array, ""],
    scale: float,
    out: Queries,
    lens: Int[Array, " requests"],
    tiling: Tiling,
) -> Queries:
    """Fills `out` for the requests whose `lens` are not zero."""
    most = len(lens) + (len(q) // tiling.queries if tiling.queries > 1 else 0)
    size = min(tiling.tiles, most)
    tiles, count = _cut_tiles(batch, lens, tiling.queries, -(-most // size) * size)

    def attend_group(index: Int[Array, ""], out: Queries) -> Queries:
        group = jax.tree.map(lambda field: lax.dynamic_slice_in_dim(field, index * size, size), tiles)
        offsets = jnp.arange(tiling.queries)
        positions = group.position[:, None] + offsets
        tokens = jnp.where(positions < group.end[:, None], group.token[:, None] + offsets, len(q))
        queries = q.at[tokens].get(mode="clip")
        result = _walk_keys(queries, positions, group, pages, batch, page_offset, scale, tiling.keys)
        return out.at[tokens].set(result.astype(out.dtype), mode="drop")

    return lax.fori_loop(0, -(-count // size), attend_group, out)


def _cut_tiles(
    batch: RaggedBatch, lens: Int[Array, " requests"], queries: int, capacity: int
) -> tuple[Tiles, Int[Array, ""]]:
    """The tiles, longest context first so that those of a group end together, and their number."""
    counts = -(-lens // queries)
    ends = jnp.cumsum(counts)
    index = jnp.arange(capacity)
    row = jnp.minimum((index[:, None] >= ends).sum(1), len(lens) - 1)
    offset = (index - (ends - counts)[row]) * queries
    position = (batch.context_lens - lens)[row] + offset
    end = jnp.where(index < ends[-1], jnp.minimum(position + queries, batch.context_lens[row]), 0)
    order = jnp.argsort(-end)
    return Tiles(row[order], (batch.query_starts[row] + offset)[order], position[order], end[order]), ends[-1]


def _walk_keys(
    q: Float[Array, "tiles queries heads dim"],
    positions: Int[Array, "tiles queries"],
    group: Tiles,
    pages: Pages,
    batch: RaggedBatch,
    page_offset: Int[Array, ""],
    scale: float,
    keys: int,
) -> Float[Array, "tiles queries heads dim"]:
    _, kv_heads, page_size, _ = pages.shape
    _, queries, heads, dim = q.shape
    block_pages = max(keys // page_size, 1)
    keys, by_head = block_pages * page_size, pages.reshape(-1, page_size, 2 * dim)
    q = einops.rearrange(q, "t q (h g) d -> t h (q g) d", h=kv_heads)
    positions = jnp.repeat(positions, heads // kv_heads, axis=1)
    dot = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)

    def visit(block: Int[Array, ""], carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, weighted = carry
        columns = block * block_pages + jnp.arange(block_pages)
        ids = batch.block_tables.at[group.row[:, None], columns].get(mode="clip") + page_offset
        rows = ids[:, None, :] * kv_heads + jnp.arange(kv_heads)[:, None]
        # One gather for K and one for V, each straight into its matmul's layout, so that neither is copied again.
        k, v = (
            einops.rearrange(by_head.at[rows, :, half].get(mode="clip").view(q.dtype), "t h n p d -> t h (n p) d")
            for half in (slice(dim), slice(dim, None))
        )
        key_positions = block * keys + jnp.arange(keys)
        # A slot past the context may hold NaN, and a weight of zero would not hide it.
        values = jnp.where((key_positions < group.end[:, None])[:, None, :, None], v, 0)
        scores = dot("thqd,thkd->thqk", q, k) * scale
        scores = jnp.where(key_positions <= positions[:, None, :, None], scores, _MASKED)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        weighted = weighted * decay + dot("thqk,thkd->thqd", weights.astype(values.dtype), values)
        return new_peak, total * decay + weights.sum(-1, keepdims=True), weighted

    column = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    start = column + _MASKED, column, jnp.zeros(q.shape, jnp.float32)
    _, total, weighted = lax.fori_loop(0, -(-group.end.max() // keys), visit, start)
    return einops.rearrange(weighted / total, "t h (q g) d -> t q (h g) d", q=queries)
