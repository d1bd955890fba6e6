"""What both forms of the XLA back end share: tiles of queries, and the online softmax over one block of their keys."""

import dataclasses
import functools
from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mirjax_kernels.attention.layout import Pages, Queries, RaggedBatch, Sight, bias_at, expand
from mirjax_kernels.attention.quantized import kv_cache_dtype_of, page_size_of, widen_pages

MASKED = -1e30

TileRows = Float[Array, "tiles kv_heads rows dim"]
Positions = Int[Array, "tiles rows"]


class Tiling(NamedTuple):
    """Tiles in a group, queries in a tile and keys in a block."""

    tiles: int
    queries: int
    keys: int


class Tiles(NamedTuple):
    """Each tile's request, first packed token, first position, and the position after its last."""

    row: Int[Array, " tiles"]
    token: Int[Array, " tiles"]
    position: Int[Array, " tiles"]
    end: Int[Array, " tiles"]

    def tokens(self, queries: int, none: int) -> Int[Array, "tiles queries"]:
        """The packed token of each query, or `none` past the tile's end."""
        offsets = jnp.arange(queries)
        return jnp.where(self.position[:, None] + offsets < self.end[:, None], self.token[:, None] + offsets, none)


class Softmax(NamedTuple):
    """The online softmax of each query and head: the highest score so far, and two sums that are relative to it."""

    peak: Float[Array, "tiles kv_heads rows 1"]
    total: Float[Array, "tiles kv_heads rows 1"]
    weighted: TileRows


class View(NamedTuple):
    """Each row sees the keys from `starts` to `ends`. Both rise along a tile, whose blocks start at its first page."""

    starts: Positions
    ends: Positions

    def span(self, page_size: int) -> Int[Array, " tiles"]:
        """How many slots each tile's blocks must cover. It may be negative."""
        return self.ends[:, -1] - self.starts[:, 0] // page_size * page_size


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Keys:
    """A batch's keys, and which of them a query sees. None lies past `key_lens`, if that is given."""

    batch: RaggedBatch
    sight: Sight
    key_lens: Int[Array, " requests"] | None

    def views(self, tiles: Tiles, queries: int, group: int) -> tuple[View, View]:
        """The kept keys and the other keys that the tiles attend to. Each of a tile's `queries` has `group` rows."""
        positions = jnp.repeat(tiles.position[:, None] + jnp.arange(queries), group, axis=1)
        ends = jnp.minimum(positions + 1, tiles.end[:, None])
        if self.key_lens is not None:
            ends = jnp.minimum(ends, self.key_lens[tiles.row, None])
        first_keys = None if self.batch.first_keys is None else self.batch.first_keys[tiles.row, None]
        kept = View(positions * 0, jnp.minimum(ends, self.sight.keep_tokens))
        return kept, View(self.sight.window_start(positions, first_keys), ends)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of one call, after its K and V are written."""

    q: Queries
    pages: Pages
    keys: Keys
    page_offset: Int[Array, ""]
    scale: float = dataclasses.field(metadata={"static": True})

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.pages.shape[1]

    @property
    def page_size(self) -> int:
        return page_size_of(self.pages)

    def queries(self, tokens: Int[Array, "tiles queries"], *, kept: bool = False) -> TileRows:
        """The queries of these tokens: those for the `kept` keys, or those for the others."""
        kept_q = self.keys.sight.kept_q
        found = (kept_q if kept and kept_q is not None else self.q).at[tokens].get(mode="clip")
        return einops.rearrange(found, "t q (h g) d -> t h (q g) d", g=self.group)

    def start(self, tiles: int, queries: int) -> Softmax:
        """The initial online softmax. A sink counts as an earlier key with no value."""
        kv_heads, sinks = self.pages.shape[1], self.keys.sight.sinks
        shape = tiles, kv_heads, queries * self.group
        column, weighted = jnp.zeros((*shape, 1), jnp.float32), jnp.zeros((*shape, self.q.shape[2]), jnp.float32)
        if sinks is None:
            return Softmax(column + MASKED, column, weighted)
        by_row = jnp.tile(sinks.reshape(kv_heads, -1), (1, queries))
        return Softmax(column + jnp.maximum(by_row, MASKED)[..., None], column + 1, weighted)

    def finish(self, out: Queries, tokens: Int[Array, "tiles queries"], softmax: Softmax) -> Queries:
        """Writes the results of these tokens to `out`."""
        result = einops.rearrange(softmax.weighted / softmax.total, "t h (q g) d -> t q (h g) d", g=self.group)
        return out.at[tokens].set(result.astype(out.dtype), mode="drop")

    def visit(
        self, tiles: Tiles, q: TileRows, view: View, keys: int, block: Int[Array, "..."], softmax: Softmax | None
    ) -> Softmax:
        """Adds a block of `keys` keys, which is whole pages, to each row's softmax. None is an empty softmax.

        `block` is one index, or `[tiles, 1]`. A block with no key in view leaves every bit as it was.

        For tiles of one query, both matmuls take K and V side by side, and zeros in the queries cancel V. That doubles
        their work, but reads each page once and in order, which is all that counts in a decode.
        """
        kv_heads, page_size = self.pages.shape[1], self.page_size
        dim, block_pages = q.shape[-1], keys // page_size
        by_head = self.pages.reshape(-1, *self.pages.shape[2:])
        start, end = view.starts[:, :1], view.ends[:, -1:]
        first_page, last_page = start // page_size, jnp.maximum(end - 1, 0) // page_size
        dot = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)

        columns = jnp.minimum(first_page + block * block_pages + jnp.arange(block_pages), last_page)
        ids = self.keys.batch.block_tables.at[tiles.row[:, None], columns].get(mode="clip") + self.page_offset
        rows = ids[:, None, :] * kv_heads + jnp.arange(kv_heads)[:, None]
        positions = first_page * page_size + block * keys + jnp.arange(keys)
        in_view = ((positions >= start) & (positions < end)).reshape(-1, 1, block_pages, page_size, 1)

        def gather(channels: slice, *, clean: bool) -> Float[Array, "tiles kv_heads keys channels"]:
            """Gathers the block.

            `clean` zeroes masked slots, which may hold NaN that a weight of zero would not hide.
            """
            if kv_cache_dtype_of(by_head) is None:
                found = by_head.at[rows, :, channels].get(mode="clip").view(q.dtype)
            else:
                found = widen_pages(by_head.at[rows].get(mode="clip"))[..., channels].astype(q.dtype)
            return einops.rearrange(jnp.where(in_view, found, 0) if clean else found, "t h n p d -> t h (n p) d")

        if q.shape[2] == self.group:
            q = jnp.concatenate([q, jnp.zeros_like(q)], axis=-1)
            k = values = gather(slice(None), clean=True)
        else:
            k, values = gather(slice(dim), clean=False), gather(slice(dim, None), clean=True)
        visible = (positions[:, None] >= view.starts[..., None]) & (positions[:, None] < view.ends[..., None])
        scores = self.keys.sight.scores(dot("thqd,thkd->thqk", q, k), self.scale)
        if (bias := self.keys.sight.bias) is not None:
            queries = tiles.position[:, None] + jnp.arange(q.shape[2] // self.group)
            found = bias_at(bias, positions[:, None, :] - queries[..., None])
            scores += einops.rearrange(found, "(h g) t q k -> t h (q g) k", h=kv_heads)
        # A row that has seen no key yet weighs these as 1, and its first real score decays that to nothing.
        scores = jnp.where(visible[:, None], scores, MASKED)
        peak = scores.max(-1, keepdims=True)
        if softmax is not None:
            peak = jnp.maximum(softmax.peak, peak)
        weights = jnp.exp(scores - peak)
        total = weights.sum(-1, keepdims=True)
        weighted = dot("thqk,thkd->thqd", weights.astype(q.dtype), values)[..., -dim:]
        if softmax is None:
            return Softmax(peak, total, weighted)
        decay = jnp.exp(softmax.peak - peak)
        return Softmax(peak, softmax.total * decay + total, softmax.weighted * decay + weighted)


def whole_pages(keys: int, page_size: int) -> int:
    """The keys in a block of whole pages: at most `keys`, or else one page."""
    return max(keys // page_size, 1) * page_size


def cut_tiles(
    batch: RaggedBatch, served: Bool[Array, " requests"], queries: int, capacity: int
) -> tuple[Tiles, Int[Array, ""]]:
    """The `served` requests' tiles, longest context first so that those of a group end together, and their number."""
    counts = jnp.where(served, -(-batch.query_lens // queries), 0)
    row, nth = expand(counts, capacity)
    position = (batch.context_lens - batch.query_lens)[row] + nth * queries
    end = jnp.where(nth < counts[row], jnp.minimum(position + queries, batch.context_lens[row]), 0)
    order = jnp.argsort(-end)
    return Tiles(
        row[order], (batch.query_starts[row] + nth * queries)[order], position[order], end[order]
    ), counts.sum()
