"""The memory layout of a ragged batch and of the paged KV cache, and the write to that cache.

Pages are one array, `[pages, kv_heads, page_size, 2 * dim]`, with a token's K and V side by side on the
last axis. One copy then moves a page's K and V, and head size 64 fills a TPU's 128 lanes with no padding.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

Queries = Float[Array, "tokens heads dim"]
KeysOrValues = Float[Array, "tokens kv_heads dim"]
Pages = Shaped[Array, "pages kv_heads page_size two_dim"]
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
    logit in `sinks`, which has no value. `bias` is added to the scaled scores, as `bias_at` reads it.
    """

    sinks: Float[Array, " heads"] | None = None
    kept_q: Queries | None = None
    window: int | None = dataclasses.field(default=None, metadata={"static": True})
    keep_tokens: int = dataclasses.field(default=0, metadata={"static": True})
    bias: RelativeBias | None = None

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

    @staticmethod
    def of(q: Queries, pages: Pages, batch: RaggedBatch) -> "AttentionShape":
        """The shape of a plain call. Only the shapes of the arrays are read."""
        (_, heads, dim), (_, kv_heads, page_size, _) = q.shape, pages.shape
        requests, max_pages = batch.block_tables.shape
        return AttentionShape(heads, kv_heads, dim, page_size, q.dtype, requests, max_pages)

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


def pages_shape(num_pages: int, page_size: int, kv_heads: int, head_dim: int) -> tuple[int, int, int, int]:
    """The shape of the array that holds `num_pages` pages."""
    return num_pages, kv_heads, page_size, 2 * head_dim


def pages_dtype(dtype: jnp.dtype, implementation: str, platform: str) -> jnp.dtype:
    """The dtype in which to keep pages of `dtype` values.

    To write to a bfloat16 array on a CPU, XLA converts all of it to float32 and back. So the back ends that run there
    also accept the bits as uint16.
    """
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
    num_pages, kv_heads, page_size, width = pages.shape
    rows, positions, live = locate_tokens(batch, len(k))
    if batch.first_writes is not None:
        live &= positions >= batch.first_writes[rows]
    page = jnp.where(live, batch.block_tables[rows, positions // page_size] + page_offset, num_pages)
    # Whole rows of a 2-D view: with any other scatter, XLA transposes the pool and so copies it.
    slots = (page[:, None] * kv_heads + jnp.arange(kv_heads)) * page_size + (positions % page_size)[:, None]
    new = jnp.concatenate([k, v], axis=-1).reshape(-1, width).view(pages.dtype)
    return pages.reshape(-1, width).at[slots.reshape(-1)].set(new, mode="drop").reshape(pages.shape)
