"""`paged_attention`: checks its arguments, picks a back end and runs it under `jax.jit`."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mirjax_kernels.attention.layout import AttentionShape, KeysOrValues, Pages, Queries, RaggedBatch, pages_dtype
from mirjax_kernels.attention.selection import backend, choose_implementation


@functools.partial(
    jax.jit,
    static_argnames=("scale", "max_query_len", "implementation", "interpret"),
    donate_argnames="pages",
)
def paged_attention(
    q: Queries,
    k: KeysOrValues,
    v: KeysOrValues,
    pages: Pages,
    batch: RaggedBatch,
    *,
    scale: float | None = None,
    page_offset: int | Int[Array, ""] = 0,
    max_query_len: int | None = None,
    implementation: str = "auto",
    interpret: bool = False,
) -> tuple[Queries, Pages]:
    """Writes `k` and `v` into their pages, then attends causally over each request's context.

    Args:
        q, k, v: This step's tokens, prefill chunks and decodes packed together. Query head `h` reads K/V
            head `h // (heads // kv_heads)`.
        pages: The pool, made with `pages_shape` and `pages_dtype`. It is donated: go on with the one that is returned.
        batch: Which tokens and pages belong to each request.
        scale: Multiplies the scores; `dim ** -0.5` by default.
        page_offset: Is added to every table entry, so that all layers can share one array and one table.
        max_query_len: A promise that no request has more queries. With 1, no prefill code is compiled.
        implementation: `auto`, `xla`, `pallas_tpu` or `pallas_gpu`. Only `auto` ever falls back.
        interpret: Runs a Pallas kernel in its interpreter, on any device.

    Returns:
        The output, which is zero for tokens of no request, and the updated pages. Whatever lies outside a
        request's own tokens and context, NaN included, has no effect on that request.
    """
    shape = _shape_of(q, k, v, pages, batch)
    choice = choose_implementation(implementation, shape, interpret=interpret)
    if pages.dtype != q.dtype and choice.name != "xla":
        raise ValueError(f"{choice.name} needs pages in {q.dtype}, but they are {pages.dtype}; use pages_dtype")
    return backend(choice.name).attend(
        q,
        k,
        v,
        pages,
        batch,
        page_offset=jnp.asarray(page_offset, jnp.int32),
        scale=shape.head_dim**-0.5 if scale is None else scale,
        max_query_len=min(max_query_len or len(q), len(q)),
        interpret=interpret,
    )


def _shape_of(q: Queries, k: KeysOrValues, v: KeysOrValues, pages: Pages, batch: RaggedBatch) -> AttentionShape:
    if q.ndim != 3 or pages.ndim != 4 or batch.block_tables.ndim != 2:
        raise ValueError(
            "q must be [tokens, heads, dim], pages [pages, kv_heads, page_size, 2 * dim] and block_tables "
            f"[requests, max_pages], but they are {q.shape}, {pages.shape} and {batch.block_tables.shape}"
        )
    tokens, heads, dim = q.shape
    _, kv_heads, page_size, width = pages.shape
    requests, max_pages = batch.block_tables.shape
    if width != 2 * dim:
        raise ValueError(f"pages are {width} wide, but head size {dim} needs {2 * dim}; use pages_shape")
    if not k.shape == v.shape == (tokens, kv_heads, dim):
        raise ValueError(f"k and v must be {(tokens, kv_heads, dim)}, but they are {k.shape} and {v.shape}")
    if heads % kv_heads:
        raise ValueError(f"{heads} query heads do not divide among {kv_heads} K/V heads")
    if not q.dtype == k.dtype == v.dtype or pages.dtype not in (q.dtype, pages_dtype(q.dtype, "xla", "cpu")):
        raise ValueError(
            f"q, k, v and pages must share a dtype, but have {q.dtype}, {k.dtype}, {v.dtype} and {pages.dtype}"
        )
    if not batch.query_starts.shape == batch.query_lens.shape == batch.context_lens.shape == (requests,):
        raise ValueError(f"query_starts, query_lens and context_lens must each have {requests} entries")
    return AttentionShape(heads, kv_heads, dim, page_size, q.dtype, requests, max_pages)
