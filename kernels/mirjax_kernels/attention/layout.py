"""The memory layout of a ragged batch and of the paged KV cache, and the write to that cache.

Pages are one array, `[pages, kv_heads, page_size, 2 * dim]`, with a token's K and V side by side on the
last axis. One copy then moves a page's K and V, and head size 64 fills a TPU's 128 lanes with no padding.
An 8-bit page has further rows for its scales, which `quantized.py` describes.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Bool, Float, Int, Shaped

from mirjax_kernels.attention.quantized import (
    format_named,
    kv_cache_dtype_of,
    page_rows,
    page_size_of,
    plane_places,
    quantize_rows,
)

Queries = Float[Array, "tokens heads dim"]
KeysOrValues = Float[Array, "tokens kv_heads dim"]
Pages = Shaped[Array, "pages kv_heads rows two_dim"]
RelativeBias = Float[Array, "heads distances"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RaggedBatch:
    """Which packed tokens and which pages belong to each request.

    Request `r` owns the tokens `query_starts[r] : query_starts[r] + query_lens[r]`. They are the last of
    its `context_lens[r]` positions, and position `p` lives in page `block_tables[r, p // page_size]`.

    Spans are in order and do not overlap, but may leave gaps. A row with no queries is ignored wherever it
    stands, as are table entries past a context. A page that one request writes is in no other's context.

    Two fields may be left out. Keys before `first_keys[r]`, which is at most the first query's position, are
    hidden. Positions before `first_writes[r]` are read-only: their pages supply K and V, even for this step's tokens.
    """

    query_starts: Int[Array, " requests"]
    query_lens: Int[Array, " requests"]
    context_lens: Int[Array, " requests"]
    block_tables: Int[Array, "requests max_pages"]
    first_keys: Int[Array, " requests"] | None = None
    first_writes: Int[Array, " requests"] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sight:
    """The attention mask and score options, beyond causality. The default is plain causal attention.

    The query at `t` sees the key at `p <= t` if `p < keep_tokens`, or if `p > t - window` and `first_keys` allows.
    `kept_q` stands in for the queries against keys before `keep_tokens`. Each head's softmax also counts its
    logit in `sinks`, which has no value. `soft_cap` bounds the scaled scores, but not the sinks. `bias` is added after
    that, as `bias_at` reads it.
    """

    sinks: Float[Array, " heads"] | None = None
    kept_q: Queries | None = None
    window: int | None = dataclasses.field(default=None, metadata={"static": True})
    keep_tokens: int = dataclasses.field(default=0, metadata={"static": True})
    bias: RelativeBias | None = None
    soft_cap: float | None = dataclasses.field(default=None, metadata={"static": True})

    def scores(self, products: Float[Array, "..."], scale: float, unit: float = 1.0) -> Float[Array, "..."]:
        """Scales the products of queries and keys, and applies the soft cap (Gemma 2, arXiv 2408.00118).

        The result is multiplied by `unit`, which is `log2(e)` for a softmax in base 2.
        """
        if self.soft_cap is None:
            return products * (scale * unit)
        return jnp.tanh(products * (scale / self.soft_cap)) * (self.soft_cap * unit)

    def window_start(self, positions: Int[Array, "..."], first_keys: Int[Array, "..."] | None) -> Int[Array, "..."]:
        """The first key after the kept ones that each query attends to.

        For a query that is itself kept, it lies later.
        """
        start = jnp.full_like(positions, self.keep_tokens)
        start = start if self.window is None else jnp.maximum(start, positions - (self.window - 1))
        return start if first_keys is None else jnp.maximum(start, first_keys)


@dataclasses.dataclass(frozen=True)
class AttentionShape:
    """The static shapes and options that decide whether a back end can run a call."""

    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    dtype: jnp.dtype
    requests: int
    max_pages: int
    sink_attention: bool = False
    relative_bias: bool = False
    cross_attention: bool = False
    soft_cap: bool = False
    kv_cache_dtype: str | None = None

    @staticmethod
    def of(q: Queries, pages: Pages, batch: RaggedBatch) -> "AttentionShape":
        """The shape of a plain call. Only the arrays' shapes and dtypes are read."""
        (_, heads, dim), kv_heads = q.shape, pages.shape[1]
        requests, max_pages = batch.block_tables.shape
        sizes = heads, kv_heads, dim, page_size_of(pages)
        return AttentionShape(*sizes, q.dtype, requests, max_pages, kv_cache_dtype=kv_cache_dtype_of(pages))

    @property
    def beyond_pallas(self) -> str | None:
        """If the call needs a feature that only `xla` has, the reason that other back ends cannot run it."""
        needs = {"relative position bias": self.relative_bias, "cross-attention": self.cross_attention}
        return next((f"it has no {name}" for name, needed in needs.items() if needed), None)


def check_bias(bias: RelativeBias | None, heads: int) -> None:
    if bias is not None and (bias.ndim != 2 or len(bias) != heads or bias.shape[1] % 2 == 0):
        raise ValueError(f"bias must be [{heads} heads, 2 * R + 1], but its shape is {bias.shape}")


def bias_at(bias: RelativeBias, distances: Int[Array, "..."]) -> Float[Array, "heads ..."]:
    """The bias of keys that lie `distances` after their queries. Greater distances use the table's ends."""
    return jnp.take(bias.astype(jnp.float32), distances + bias.shape[1] // 2, axis=1, mode="clip")


def pages_shape(
    num_pages: int, page_size: int, kv_heads: int, head_dim: int, kv_cache_dtype: str | None = None
) -> tuple[int, int, int, int]:
    """The shape of the array that holds `num_pages` pages: of floats, or of `int8` or `fp8` with their scales."""
    return num_pages, kv_heads, page_rows(page_size, 2 * head_dim, kv_cache_dtype), 2 * head_dim


def pages_dtype(dtype: jnp.dtype, implementation: str, platform: str, kv_cache_dtype: str | None = None) -> jnp.dtype:
    """The dtype in which to keep pages of `dtype` values, rounded to `kv_cache_dtype` if that is given.

    To write to a bfloat16 array on a CPU, XLA converts all of it to float32 and back. So the back ends that run there
    also accept the bits as uint16.
    """
    if kv_cache_dtype is not None:
        return format_named(kv_cache_dtype).stored
    bits = dtype == jnp.bfloat16 and platform == "cpu" and implementation in ("xla", "native")
    return jnp.dtype(jnp.uint16 if bits else dtype)


def locate_tokens(
    batch: RaggedBatch, tokens: int
) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"], Bool[Array, " tokens"]]:
    """Each packed token's request, its position there, and whether it has a request at all."""
    offsets = jnp.arange(tokens)[:, None] - batch.query_starts
    inside = (offsets >= 0) & (offsets < batch.query_lens)
    rows = jnp.where(inside, jnp.arange(len(batch.query_lens)), 0).sum(1)
    positions = jnp.where(inside, offsets + batch.context_lens - batch.query_lens, 0).sum(1)
    return rows, positions, inside.any(1)


def starts_of(counts: Int[Array, " owners"]) -> Int[Array, " owners"]:
    """Where each owner's items start, in a list of `counts[0]` items, then `counts[1]`, and so on."""
    # A masked sum is one fusion on a GPU, where `cumsum` is several.
    index = jnp.arange(len(counts))
    return jnp.where(index < index[:, None], counts, 0).sum(1)


def expand(counts: Int[Array, " owners"], capacity: int) -> tuple[Int[Array, " items"], Int[Array, " items"]]:
    """Each item's owner in such a list, and its index among that owner's. Spare items continue the last owner's."""
    starts, index = starts_of(counts), jnp.arange(capacity)
    owner = (index[:, None] >= starts).sum(1) - 1
    return owner, index - starts[owner]


def write_pages(
    k: KeysOrValues, v: KeysOrValues, pages: Pages, batch: RaggedBatch, page_offset: Int[Array, ""]
) -> Pages:
    """Stores each token's K and V in its slot. Tokens of no request are dropped, and so are read-only ones."""
    (num_pages, kv_heads, height, width), page_size = pages.shape, page_size_of(pages)
    if len(k) == kv_heads == 1:
        # XLA turns a scatter of one row into an update that copies the pool on a CPU. The added token has no request.
        k, v = (jnp.pad(array, [(0, 1), (0, 0), (0, 0)]) for array in (k, v))
    rows, positions, live = locate_tokens(batch, len(k))
    if batch.first_writes is not None:
        live &= positions >= batch.first_writes[rows]
    page = jnp.where(live, batch.block_tables[rows, positions // page_size] + page_offset, num_pages)
    # Whole rows of a 2-D view: with any other scatter, XLA transposes the pool and so copies it.
    first_rows = ((page[:, None] * kv_heads + jnp.arange(kv_heads)) * height).reshape(-1)
    slots = (positions % page_size).repeat(kv_heads)
    flat, new = pages.reshape(-1, width), jnp.concatenate([k, v], axis=-1).reshape(-1, width)
    if (kv_cache_dtype := kv_cache_dtype_of(pages)) is not None:
        new, planes = quantize_rows(new, kv_cache_dtype, split=k.shape[-1])
        plane_rows, columns = plane_places(slots, page_size, width)
        flat = flat.at[first_rows[:, None] + plane_rows, columns].set(planes, mode="drop")
    written = flat.at[first_rows + slots].set(new.view(pages.dtype), mode="drop").reshape(pages.shape)
    if kv_heads > 1:
        return written
    # A CPU would lay the axis of one head outermost, and then copy the pool to move it back.
    in_order = functools.partial(with_layout_constraint, layouts=Layout(major_to_minor=(0, 1, 2, 3)))
    return jax.lax.platform_dependent(written, cpu=in_order, default=lambda same: same)


def without_writes(q: Queries, pages: Pages, batch: RaggedBatch) -> tuple[KeysOrValues, KeysOrValues, RaggedBatch]:
    """Placeholders for K and V, and the batch with every position read-only, for a kernel whose write is fused in."""
    unused = jnp.zeros((len(q), pages.shape[1], q.shape[2]), q.dtype)
    return unused, unused, dataclasses.replace(batch, first_writes=batch.context_lens)
