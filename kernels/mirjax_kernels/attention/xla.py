"""Paged attention in plain XLA, for CPUs and every GPU.

Queries are cut into tiles, and a group of tiles walks its keys a block at a time with an online softmax
(Milakov and Gimelshein, arXiv 1805.02867). Both loops take their length from the batch, so time follows the
tokens in view, and only one block of keys for each tile of a group is ever gathered.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax_kernels.attention import tuning
from mirjax_kernels.attention.layout import (
    AttentionShape,
    KeysOrValues,
    Pages,
    Queries,
    RaggedBatch,
    RelativeBias,
    Sight,
    bias_at,
    write_pages,
)


class Tiling(NamedTuple):
    """Tiles in a group, queries in a tile and keys in a block."""

    tiles: int
    queries: int
    keys: int


# For decode and for prefill. A CPU wants a block to stay in its cache. A GPU wants few trips, since the host
# reads the loop's condition on each.
_CPU = {"decode": Tiling(8, 1, 64), "prefill": Tiling(1, 64, 128)}
_ACCELERATOR = {"decode": Tiling(32, 1, 512), "prefill": Tiling(4, 128, 512)}
_MASKED = -1e30


class Tiles(NamedTuple):
    """Each tile's request, first packed token, first position, and the position after its last."""

    row: Int[Array, " tiles"]
    token: Int[Array, " tiles"]
    position: Int[Array, " tiles"]
    end: Int[Array, " tiles"]


class Softmax(NamedTuple):
    """For each query and head: the highest score so far, and the weights and weighted values, summed under it."""

    peak: Float[Array, "tiles kv_heads rows 1"]
    total: Float[Array, "tiles kv_heads rows 1"]
    weighted: Float[Array, "tiles kv_heads rows dim"]


def unsupported_shape(shape: AttentionShape, *, interpret: bool) -> str | None:
    """Every shape runs."""
    return None


def unsupported_device(device: jax.Device) -> str | None:
    """Every device runs it."""
    return None


def candidates(shape: AttentionShape, phase: tuning.Phase) -> list[Tiling]:
    """The default for this kind of device, with its sizes scaled one or two at a time."""
    default = (_CPU if tuning.target().platform == "cpu" else _ACCELERATOR)[phase]
    factors: list[tuple[float, float, float]] = [(1, 1, 2), (1, 1, 0.5), (2, 1, 1), (0.5, 1, 1), (1, 1, 4)]
    if phase == "decode":
        factors += [(0.5, 1, 2), (0.25, 1, 4), (0.125, 1, 4), (0.125, 1, 8), (2, 1, 0.5)]
    else:
        factors += [(1, 2, 1), (1, 0.5, 1), (1, 2, 2), (0.5, 4, 2), (1, 0.5, 2)]
    scaled = (Tiling(*(max(int(size * by), 1) for size, by in zip(default, each, strict=True))) for each in factors)
    return [each for each in dict.fromkeys(scaled) if each != default and each.keys >= shape.page_size]


def attend(
    q: Queries,
    k: KeysOrValues,
    v: KeysOrValues,
    pages: Pages,
    batch: RaggedBatch,
    sight: Sight,
    *,
    page_offset: Int[Array, ""],
    scale: float,
    max_query_len: int,
    interpret: bool,
) -> tuple[Queries, Pages]:
    """Writes K and V, then attends causally. So here, unlike in Pallas, a row may read what another row writes."""
    pages = write_pages(k, v, pages, batch, page_offset)
    return _read(q, pages, batch, sight, None, page_offset, scale, max_query_len), pages


def attend_across(
    q: Queries, pages: Pages, batch: RaggedBatch, *, page_offset: Int[Array, ""], scale: float, max_query_len: int
) -> Queries:
    """The queries are placed after their context, so that tiles are cut and ordered as they are for causal ones."""
    lens = jnp.where(batch.context_lens > 0, batch.query_lens, 0)
    placed = dataclasses.replace(batch, query_lens=lens, context_lens=batch.context_lens + lens)
    return _read(q, pages, placed, Sight(), batch.context_lens, page_offset, scale, max_query_len)


def _read(
    q: Queries,
    pages: Pages,
    batch: RaggedBatch,
    sight: Sight,
    key_lens: Int[Array, " requests"] | None,
    page_offset: Int[Array, ""],
    scale: float,
    max_query_len: int,
) -> Queries:
    """Serves the requests with one query and the longer ones, each with its own tiling. No key lies past `key_lens`."""
    _, kv_heads, page_size, _ = pages.shape
    requests, max_pages = batch.block_tables.shape
    shape = AttentionShape(q.shape[1], kv_heads, q.shape[2], page_size, q.dtype, requests, max_pages)

    def tiling(phase: tuning.Phase, on_cpu: bool) -> Tiling:
        sizes = default = (_CPU if on_cpu else _ACCELERATOR)[phase]
        if on_cpu == (tuning.target().platform == "cpu"):
            sizes = tuning.tuned("xla", shape, phase, default, candidates)
        # Tiles are tuned on long contexts, and a block costs the same however little of it is in view.
        keys = min(sizes.keys, max(default.keys, sight.window or sizes.keys))
        return Tiling(sizes.tiles, min(sizes.queries, max_query_len), keys)

    def both_passes(on_cpu: bool) -> Queries:
        run = functools.partial(_attend_tiles, q, pages, batch, sight, key_lens, page_offset, scale)
        out = run(jnp.zeros_like(q), jnp.where(batch.query_lens == 1, 1, 0), tiling("decode", on_cpu))
        if max_query_len > 1:
            out = run(out, jnp.where(batch.query_lens > 1, batch.query_lens, 0), tiling("prefill", on_cpu))
        return out

    return lax.platform_dependent(cpu=lambda: both_passes(True), default=lambda: both_passes(False))


def _attend_tiles(
    q: Queries,
    pages: Pages,
    batch: RaggedBatch,
    sight: Sight,
    key_lens: Int[Array, " requests"] | None,
    page_offset: Int[Array, ""],
    scale: float,
    out: Queries,
    lens: Int[Array, " requests"],
    tiling: Tiling,
) -> Queries:
    """Fills `out` for the requests whose `lens` are not zero."""
    most = len(lens) + (len(q) // tiling.queries if tiling.queries > 1 else 0)
    size, kv_heads = min(tiling.tiles, most), pages.shape[1]
    tiles, count = _cut_tiles(batch, lens, tiling.queries, -(-most // size) * size)

    def attend_group(index: Int[Array, ""], out: Queries) -> Queries:
        group = jax.tree.map(lambda field: lax.dynamic_slice_in_dim(field, index * size, size), tiles)
        offsets = jnp.arange(tiling.queries)
        positions = group.position[:, None] + offsets
        tokens = jnp.where(positions < group.end[:, None], group.token[:, None] + offsets, len(q))
        walk = functools.partial(
            _walk_keys, pages, batch.block_tables, group.row, page_offset, scale, whole_slots=tiling.queries == 1
        )

        def by_kv_head(x: Queries) -> Float[Array, "tiles kv_heads rows dim"]:
            return einops.rearrange(x.at[tokens].get(mode="clip"), "t q (h g) d -> t h (q g) d", h=kv_heads)

        queries, positions = by_kv_head(q), jnp.repeat(positions, q.shape[1] // kv_heads, axis=1)
        softmax, ends = _start(queries, sight.sinks), jnp.minimum(positions + 1, group.end[:, None])
        if key_lens is not None:
            ends = jnp.minimum(ends, key_lens[group.row, None])
        if (bias := sight.bias) is not None:
            walk = functools.partial(walk, bias=functools.partial(_tile_bias, bias, group, offsets, kv_heads))
        if keep := sight.keep_tokens:
            kept_q = queries if sight.kept_q is None else by_kv_head(sight.kept_q)
            softmax = walk(softmax, kept_q, positions * 0, jnp.minimum(ends, keep), min(tiling.keys, keep))
        starts = sight.window_start(positions, None if batch.first_keys is None else batch.first_keys[group.row, None])
        _, total, weighted = walk(softmax, queries, starts, ends, tiling.keys)
        result = einops.rearrange(weighted / total, "t h (q g) d -> t q (h g) d", q=tiling.queries)
        return out.at[tokens].set(result.astype(out.dtype), mode="drop")

    return lax.fori_loop(0, -(-count // size), attend_group, out)


def _tile_bias(
    bias: RelativeBias, tiles: Tiles, offsets: Int[Array, " queries"], kv_heads: int, keys: Int[Array, "tiles keys"]
) -> Float[Array, "tiles kv_heads rows keys"]:
    distances = keys[:, None, :] - (tiles.position[:, None] + offsets)[..., None]
    return einops.rearrange(bias_at(bias, distances), "(h g) t q k -> t h (q g) k", h=kv_heads)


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


def _start(q: Float[Array, "tiles kv_heads rows dim"], sinks: Float[Array, " heads"] | None) -> Softmax:
    """A sink is a key that has already been met, with no value."""
    _, kv_heads, rows, _ = q.shape
    column, weighted = jnp.zeros((*q.shape[:-1], 1), jnp.float32), jnp.zeros(q.shape, jnp.float32)
    if sinks is None:
        return Softmax(column + _MASKED, column, weighted)
    by_row = jnp.tile(sinks.reshape(kv_heads, -1), (1, rows * kv_heads // len(sinks)))
    return Softmax(column + jnp.maximum(by_row, _MASKED)[..., None], column + 1, weighted)


def _walk_keys(
    pages: Pages,
    tables: Int[Array, "requests max_pages"],
    request: Int[Array, " tiles"],
    page_offset: Int[Array, ""],
    scale: float,
    softmax: Softmax,
    q: Float[Array, "tiles kv_heads rows dim"],
    starts: Int[Array, "tiles rows"],
    ends: Int[Array, "tiles rows"],
    keys: int,
    *,
    whole_slots: bool,
    bias: Callable[[Int[Array, "tiles keys"]], Float[Array, "tiles kv_heads rows keys"]] | None = None,
) -> Softmax:
    """Adds the keys from `starts` to `ends` to each row's softmax. Both rise along a tile.

    A tile's blocks start at its own first page, and one with no key in view leaves every bit as it was. So the result
    for a tile of one query does not depend on the others in its group, which exact repeats rely on.

    With `whole_slots`, both matmuls take K and V side by side, and zeros in the queries cancel V. That doubles their
    work, but reads each page once and in order, which is all that counts in a decode.
    """
    _, kv_heads, page_size, _ = pages.shape
    dim, block_pages = q.shape[-1], max(keys // page_size, 1)
    keys, by_head = block_pages * page_size, pages.reshape(-1, page_size, 2 * dim)
    start, end = starts[:, :1], ends[:, -1:]
    first_page, last_page = start // page_size, jnp.maximum(end - 1, 0) // page_size
    dot = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)
    q = jnp.concatenate([q, jnp.zeros_like(q)], axis=-1) if whole_slots else q

    def visit(block: Int[Array, ""], softmax: Softmax) -> Softmax:
        columns = jnp.minimum(first_page + block * block_pages + jnp.arange(block_pages), last_page)
        ids = tables.at[request[:, None], columns].get(mode="clip") + page_offset
        rows = ids[:, None, :] * kv_heads + jnp.arange(kv_heads)[:, None]
        positions = first_page * page_size + block * keys + jnp.arange(keys)
        in_view = ((positions >= start) & (positions < end)).reshape(-1, 1, block_pages, page_size, 1)

        def gather(channels: slice, *, clean: bool) -> Float[Array, "tiles kv_heads keys channels"]:
            """A slot out of view may hold NaN, and a weight of zero would not hide it."""
            found = by_head.at[rows, :, channels].get(mode="clip").view(q.dtype)
            return einops.rearrange(jnp.where(in_view, found, 0) if clean else found, "t h n p d -> t h (n p) d")

        if whole_slots:
            k = values = gather(slice(None), clean=True)
        else:
            k, values = gather(slice(dim), clean=False), gather(slice(dim, None), clean=True)
        visible = (positions[:, None] >= starts[..., None]) & (positions[:, None] < ends[..., None])
        scores = dot("thqd,thkd->thqk", q, k) * scale
        # A row that has seen no key yet weighs these as 1, and its first real score decays that to nothing.
        scores = jnp.where(visible[:, None], scores if bias is None else scores + bias(positions), _MASKED)
        peak = jnp.maximum(softmax.peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(softmax.peak - peak)
        weighted = softmax.weighted * decay + dot("thqk,thkd->thqd", weights.astype(q.dtype), values)[..., -dim:]
        return Softmax(peak, softmax.total * decay + weights.sum(-1, keepdims=True), weighted)

    return lax.fori_loop(0, -(-(end - first_page * page_size).max() // keys), visit, softmax)
