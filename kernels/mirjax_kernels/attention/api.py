"""The paged attention ops. They check their arguments, pick a back end and run it under `jax.jit`."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mirjax_kernels.attention import xla
from mirjax_kernels.attention.layout import (
    AttentionShape,
    KeysOrValues,
    Pages,
    Queries,
    RaggedBatch,
    RelativeBias,
    Sight,
    check_bias,
    pages_dtype,
)
from mirjax_kernels.attention.quantized import kv_cache_dtype_of
from mirjax_kernels.attention.selection import backend, choose_implementation


@functools.partial(
    jax.jit,
    static_argnames=("scale", "soft_cap", "max_query_len", "implementation", "interpret"),
    donate_argnames="pages",
)
def paged_attention(
    q: Queries,
    k: KeysOrValues | None,
    v: KeysOrValues | None,
    pages: Pages,
    batch: RaggedBatch,
    *,
    scale: float | None = None,
    soft_cap: float | None = None,
    bias: RelativeBias | None = None,
    page_offset: int | Int[Array, ""] = 0,
    max_query_len: int | None = None,
    implementation: str = "auto",
    interpret: bool = False,
) -> tuple[Queries, Pages]:
    """Writes `k` and `v` into their pages, then attends causally over each request's context.

    Args:
        q, k, v: This step's tokens, prefill chunks and decodes packed together. Query head `h` reads K/V
            head `h // (heads // kv_heads)`. If `k` and `v` are None, nothing is written and the pages are returned as
            they are. They must then already hold this step's tokens, as when a layer shares an earlier one's KV cache.
        pages: The KV cache, made with `pages_shape` and `pages_dtype`. It is donated, so use the one that is returned.
            If it is in 8 bits, `k` and `v` are rounded as they are written, and this step too attends to them so.
        batch: Which tokens and pages belong to each request.
        scale: Multiplies the scores; `dim ** -0.5` by default.
        soft_cap: Replaces each scaled score `s` with `soft_cap * tanh(s / soft_cap)`, before the bias and the mask.
        bias: `[heads, 2 * R + 1]`. Entry `clip(key - query, -R, R) + R` is added to the scaled score, by `xla` only.
        page_offset: Is added to every table entry, so that all layers can share one array and one table.
        max_query_len: A promise that no request has more queries. With 1, no prefill code is compiled.
        implementation: `auto`, `xla`, `native`, `pallas_tpu` or `pallas_gpu`. Only `auto` ever falls back.
        interpret: Runs a Pallas kernel in its interpreter, or `xla` in the form that a GPU takes, on any device.

    Returns:
        The output, which is zero for tokens of no request, and the updated pages. Whatever lies outside a
        request's own tokens and context, NaN included, has no effect on that request.
    """
    sight = Sight(bias=bias, soft_cap=soft_cap)
    return _attend(q, k, v, pages, batch, sight, scale, page_offset, max_query_len, implementation, interpret)


@functools.partial(
    jax.jit,
    static_argnames=("window", "keep_tokens", "scale", "soft_cap", "max_query_len", "implementation", "interpret"),
    donate_argnames="pages",
)
def sink_attention(
    q: Queries,
    k: KeysOrValues | None,
    v: KeysOrValues | None,
    pages: Pages,
    batch: RaggedBatch,
    *,
    sinks: Float[Array, " heads"] | None = None,
    window: int | None = None,
    keep_tokens: int = 0,
    kept_q: Queries | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    page_offset: int | Int[Array, ""] = 0,
    max_query_len: int | None = None,
    implementation: str = "auto",
    interpret: bool = False,
) -> tuple[Queries, Pages]:
    """`paged_attention` with learned sinks, a sliding window and kept first tokens, in any combination.

    A page that none of a request's queries can see is never fetched, so its table entry may name any page.

    Args:
        sinks: A logit for each head, which takes its share of the softmax and has no value. It is not scaled or capped.
        window: The sliding window: a query attends to this many of the latest keys, its own included.
        keep_tokens: This many first keys stay visible, whatever `window` and `batch.first_keys` say.
        kept_q: The queries to use against the kept keys, such as rotated to another position; `q` by default.
    """
    if (window is not None and window < 1) or keep_tokens < 0:
        raise ValueError(f"window must be at least 1 and keep_tokens at least 0, but they are {window}, {keep_tokens}")
    if sinks is not None and sinks.shape != q.shape[1:2]:
        raise ValueError(f"sinks must have a logit for each head, {q.shape[1:2]}, but its shape is {sinks.shape}")
    if kept_q is not None and (kept_q.shape, kept_q.dtype) != (q.shape, q.dtype):
        raise ValueError(f"kept_q must be like q, {q.dtype}{list(q.shape)}, but is {kept_q.dtype}{list(kept_q.shape)}")
    sinks = None if sinks is None else sinks.astype(jnp.float32)
    sight = Sight(sinks, kept_q if keep_tokens else None, window, keep_tokens, soft_cap=soft_cap)
    return _attend(q, k, v, pages, batch, sight, scale, page_offset, max_query_len, implementation, interpret)


@functools.partial(jax.jit, static_argnames=("scale", "max_query_len", "interpret"))
def cross_attention(
    q: Queries,
    pages: Pages,
    batch: RaggedBatch,
    *,
    scale: float | None = None,
    page_offset: int | Int[Array, ""] = 0,
    max_query_len: int | None = None,
    interpret: bool = False,
) -> Queries:
    """Cross-attention: each of a request's queries attends to all `batch.context_lens` keys in its block table.

    Nothing is written, so requests may share pages; `write_pages` fills them. A request with no keys gives zeros.
    The other arguments are those of `paged_attention`, and the back end is always `xla`.
    """
    shape = _shape_of(q, pages, batch)
    if batch.first_keys is not None:
        raise ValueError("cross_attention sees every key, so the batch must have no first_keys")
    return xla.attend_across(
        q,
        pages,
        batch,
        page_offset=jnp.asarray(page_offset, jnp.int32),
        scale=shape.head_dim**-0.5 if scale is None else scale,
        max_query_len=min(max_query_len or len(q), len(q)),
        interpret=interpret,
    )


def _attend(
    q: Queries,
    k: KeysOrValues | None,
    v: KeysOrValues | None,
    pages: Pages,
    batch: RaggedBatch,
    sight: Sight,
    scale: float | None,
    page_offset: int | Int[Array, ""],
    max_query_len: int | None,
    implementation: str,
    interpret: bool,
) -> tuple[Queries, Pages]:
    options = sight.sinks, sight.window, sight.keep_tokens or None, batch.first_keys, batch.first_writes
    plain = k is not None and all(option is None for option in options)
    shape = _shape_of(q, pages, batch)
    _check_keys_and_values(q, k, v, shape)
    check_bias(sight.bias, shape.heads)
    if sight.soft_cap is not None and not 0 < sight.soft_cap < math.inf:
        raise ValueError(f"soft_cap must be positive and finite, but it is {sight.soft_cap}; use None for no cap")
    shape = dataclasses.replace(
        shape, sink_attention=not plain, relative_bias=sight.bias is not None, soft_cap=sight.soft_cap is not None
    )
    choice = choose_implementation(implementation, shape, interpret=interpret)
    if pages.dtype not in (q.dtype, pages_dtype(q.dtype, choice.name, "cpu", shape.kv_cache_dtype)):
        raise ValueError(f"{choice.name} needs pages in {q.dtype}, but they are {pages.dtype}; use pages_dtype")
    return backend(choice.name).attend(
        q,
        k,
        v,
        pages,
        batch,
        sight,
        page_offset=jnp.asarray(page_offset, jnp.int32),
        scale=shape.head_dim**-0.5 if scale is None else scale,
        max_query_len=min(max_query_len or len(q), len(q)),
        interpret=interpret,
    )


def _check_keys_and_values(q: Queries, k: KeysOrValues | None, v: KeysOrValues | None, shape: AttentionShape) -> None:
    if k is None and v is None:
        return
    if k is None or v is None:
        raise ValueError(f"only {'k' if k is None else 'v'} is None; give both k and v, or neither to write nothing")
    wanted = len(q), shape.kv_heads, shape.head_dim
    if not k.shape == v.shape == wanted:
        raise ValueError(f"k and v must be {wanted}, but they are {k.shape} and {v.shape}")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must share a dtype, but have {q.dtype}, {k.dtype} and {v.dtype}")


def _shape_of(q: Queries, pages: Pages, batch: RaggedBatch) -> AttentionShape:
    if q.ndim != 3 or pages.ndim != 4 or batch.block_tables.ndim != 2:
        raise ValueError(
            "q must be [tokens, heads, dim], pages [pages, kv_heads, page_size, 2 * dim] and block_tables "
            f"[requests, max_pages], but they are {q.shape}, {pages.shape} and {batch.block_tables.shape}"
        )
    _, heads, dim = q.shape
    _, kv_heads, _, width = pages.shape
    requests = len(batch.block_tables)
    if width != 2 * dim:
        raise ValueError(f"pages are {width} wide, but head size {dim} needs {2 * dim}; use pages_shape")
    if heads % kv_heads:
        raise ValueError(f"{heads} query heads do not divide among {kv_heads} K/V heads")
    if pages.dtype not in (q.dtype, pages_dtype(q.dtype, "xla", "cpu", kv_cache_dtype_of(pages))):
        raise ValueError(f"q and pages must share a dtype, but have {q.dtype} and {pages.dtype}; use pages_dtype")
    by_request = batch.query_starts, batch.query_lens, batch.context_lens, batch.first_keys, batch.first_writes
    if any(field is not None and field.shape != (requests,) for field in by_request):
        raise ValueError(f"beside its block_tables, the fields of the batch must each have {requests} entries")
    return AttentionShape.of(q, pages, batch)
