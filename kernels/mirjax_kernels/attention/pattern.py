"""Attention weights, written out. The kernels never hold them, so they are computed beside one when a caller asks."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax_kernels.attention.layout import Pages, Queries, RaggedBatch, Sight
from mirjax_kernels.attention.quantized import kv_cache_dtype_of, page_size_of, widen_pages

Weights = Float[Array, "tokens heads keys"]
Visible = Bool[Array, "tokens keys"]
_dot = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)


def attention_weights(
    q: Queries, k: Float[Array, "keys kv_heads dim"], visible: Visible, sight: Sight, scale: float
) -> Weights:
    """One sequence's softmax over its visible keys, in float32. With sinks, a row sums to less than 1."""

    def products(queries: Queries) -> Weights:
        grouped = queries.astype(jnp.float32).reshape(len(q), k.shape[1], -1, q.shape[2])
        return _dot("thgd,khd->thgk", grouped, k.astype(jnp.float32)).reshape(*q.shape[:2], -1)

    scores = products(q)
    if sight.kept_q is not None:
        scores = jnp.where(jnp.arange(len(k)) < sight.keep_tokens, products(sight.kept_q), scores)
    scores = jnp.where(visible[:, None], sight.scores(scores, scale), -jnp.inf)
    total = jax.nn.logsumexp(scores, -1, keepdims=True)
    return jnp.exp(scores - (total if sight.sinks is None else jnp.logaddexp(total, sight.sinks[:, None])))


def weighted_values(
    weights: Weights, v: Float[Array, "keys kv_heads dim"], visible: Visible
) -> Float[Array, "tokens heads dim"]:
    """One sequence's sums of its visible values, in float32. The others may hold anything."""
    grouped = jnp.where(visible[:, None], weights, 0).reshape(len(weights), v.shape[1], -1, len(v))
    values = jnp.where(visible.any(0)[:, None, None], v.astype(jnp.float32), 0)
    return _dot("thgk,khd->thgd", grouped, values).reshape(*weights.shape[:2], -1)


@dataclasses.dataclass(frozen=True)
class PagedPattern:
    """The attention weights of some requests in a ragged batch, over pages that already hold this step's K and V.

    Attributes:
        wanted: The requests to compute, one at a time. The other tokens' weights are 0.
        keys: The number of columns. Column `p` is the key at position `p`.
        gaps: The positions that a request's block table leaves out after its first `kept`. `batch` does not count them.
        rank: If set, the pages hold latents: all of a row is the key, and so many of its channels are the value.
    """

    q: Queries
    pages: Pages
    batch: RaggedBatch
    sight: Sight
    scale: float
    page_offset: Int[Array, ""] | int
    max_query_len: int
    wanted: Bool[Array, " requests"]
    keys: int
    gaps: Int[Array, " requests"]
    kept: int = 0
    rank: int | None = None

    def weights(self) -> Weights:
        def of_request(tokens: Array, k: Array, v: Array, visible: Visible) -> Weights:
            kept_q = None if self.sight.kept_q is None else self.sight.kept_q[tokens]
            return attention_weights(
                self.q[tokens], k, visible, dataclasses.replace(self.sight, kept_q=kept_q), self.scale
            )

        return self._by_request(of_request, self.keys)

    def mix(self, weights: Weights) -> Float[Array, "tokens heads dim"]:
        """The sums of V under these weights."""
        width = self.rank or self.q.shape[2]
        return self._by_request(lambda tokens, k, v, visible: weighted_values(weights[tokens], v, visible), width)

    def _by_request(self, compute: Callable[[Array, Array, Array, Visible], Array], width: int) -> Array:
        batch, offsets, count = self.batch, jnp.arange(self.max_query_len), len(self.q)
        wanted = self.wanted & (batch.query_lens > 0)
        (order,) = jnp.nonzero(wanted, size=len(wanted))

        def add_request(number: Array, out: Array) -> Array:
            row = order[number]
            tokens, length = batch.query_starts[row] + offsets, batch.query_lens[row]
            positions = batch.context_lens[row] - length + jnp.minimum(offsets, length - 1)
            places, visible = self._keys_of(row, positions)
            values = compute(jnp.minimum(tokens, count - 1), *self._read(row, places), visible)
            return out.at[jnp.where(offsets < length, tokens, count)].set(values, mode="drop")

        return lax.fori_loop(0, wanted.sum(), add_request, jnp.zeros((*self.q.shape[:2], width), jnp.float32))

    def _keys_of(self, row: Array, positions: Int[Array, " tokens"]) -> tuple[Int[Array, " keys"], Visible]:
        """Each column's place in the request's block table, and the queries that see it."""
        columns, first_keys = jnp.arange(self.keys), self.batch.first_keys
        places = jnp.where(columns < self.kept, columns, columns - self.gaps[row])
        starts = self.sight.window_start(positions, None if first_keys is None else first_keys[row])
        seen = (places <= positions[:, None]) & ((places < self.sight.keep_tokens) | (places >= starts[:, None]))
        return jnp.maximum(places, 0), seen & ((columns < self.kept) | (places >= self.kept))

    def _read(self, row: Array, places: Int[Array, " keys"]) -> tuple[Array, Array]:
        size, dim = page_size_of(self.pages), self.q.shape[2]
        pages = self.pages[self.batch.block_tables[row, : -(-self.keys // size)] + self.page_offset]
        pages = pages.view(self.q.dtype) if kv_cache_dtype_of(pages) is None else widen_pages(pages, self.rank)
        if self.rank is not None:
            latents = pages.at[places // size, places % size].get(mode="clip")[:, None]
            return latents, latents[..., : self.rank]
        rows = pages.at[places // size, :, places % size].get(mode="clip")
        return rows[..., :dim], rows[..., dim:]
