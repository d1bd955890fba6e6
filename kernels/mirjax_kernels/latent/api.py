"""The latent attention op. It checks its arguments, picks a back end and runs it under `jax.jit`."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mirjax_kernels.attention.layout import RaggedBatch, pages_dtype
from mirjax_kernels.latent.layout import Latents, LatentShape, Outputs, Pages, Queries
from mirjax_kernels.latent.selection import LATENT_ATTENTION, backend


@functools.partial(
    jax.jit,
    static_argnames=("rank", "scale", "max_query_len", "implementation", "interpret"),
    donate_argnames="pages",
)
def latent_attention(
    q: Queries,
    latents: Latents,
    pages: Pages,
    batch: RaggedBatch,
    *,
    rank: int,
    scale: float,
    page_offset: int | Int[Array, ""] = 0,
    max_query_len: int | None = None,
    implementation: str = "auto",
    interpret: bool = False,
) -> tuple[Outputs, Pages]:
    """Writes `latents` into their pages, then attends causally over each request's context.

    This is multi-head latent attention (DeepSeek-V2, arXiv 2405.04434) in its absorbed form. With a request's latents
    as the rows of `C`, every head computes `softmax(scale * q C^T + mask) C[:, :rank]`. The caller folds the keys'
    up-projection into `q`, and applies the values' up-projection to the output.

    Args:
        q, latents: This step's tokens, prefill chunks and decodes packed together.
        pages: The cache, made with `latent_pages_shape` and `pages_dtype`. It is donated, so use the one returned.
            If it is in 8 bits, `latents` are rounded as they are written, and this step too attends to them so.
        batch: Which tokens and pages belong to each request. It may have `first_writes`, but no `first_keys`.
        rank: How many of a latent's first channels are its value.
        scale: Multiplies the scores. It has no default, since it follows the head size before absorption.
        page_offset: Is added to every table entry, so that all layers can share one array and one table.
        max_query_len: A promise that no request has more queries. With 1, no prefill code is compiled.
        implementation: `auto`, `xla` or `pallas_gpu`. Only `auto` ever falls back.
        interpret: Runs the Pallas kernel in its interpreter, or `xla` in the form that a GPU takes, on any device.

    Returns:
        The output, which is zero for tokens of no request, and the updated pages. Whatever lies outside a
        request's own tokens and context, NaN included, has no effect on that request.
    """
    _check_arrays(q, latents, pages, rank)
    _check_batch(batch)
    shape = LatentShape.of(q, pages, batch, rank)
    choice = LATENT_ATTENTION.choose(implementation, shape, interpret=interpret)
    if pages.dtype not in (q.dtype, pages_dtype(q.dtype, choice.name, "cpu", shape.kv_cache_dtype)):
        raise ValueError(f"{choice.name} needs pages in {q.dtype}, but they are {pages.dtype}; use pages_dtype")
    return backend(choice.name).attend(
        q,
        latents,
        pages,
        batch,
        rank=rank,
        scale=scale,
        page_offset=jnp.asarray(page_offset, jnp.int32),
        max_query_len=min(max_query_len or len(q), len(q)),
        interpret=interpret,
    )


def _check_arrays(q: Queries, latents: Latents, pages: Pages, rank: int) -> None:
    if q.ndim != 3 or pages.ndim != 3:
        raise ValueError(
            "q must be [tokens, heads, width] and pages [pages, page_size, width], "
            f"but they are {q.shape} and {pages.shape}; use latent_pages_shape"
        )
    tokens, _, width = q.shape
    if latents.shape != (tokens, width):
        raise ValueError(f"latents must be [tokens, width], {(tokens, width)}, but their shape is {latents.shape}")
    if pages.shape[2] != width:
        raise ValueError(f"pages are {pages.shape[2]} wide, but the latents are {width}; use latent_pages_shape")
    if not 1 <= rank <= width:
        raise ValueError(f"rank must be from 1 to the latents' width, {width}, but it is {rank}")
    if q.dtype != latents.dtype:
        raise ValueError(f"q and latents must share a dtype, but have {q.dtype} and {latents.dtype}")


def _check_batch(batch: RaggedBatch) -> None:
    if batch.block_tables.ndim != 2:
        raise ValueError(f"block_tables must be [requests, max_pages], but its shape is {batch.block_tables.shape}")
    if batch.first_keys is not None:
        raise ValueError("latent_attention sees every earlier key, so the batch must have no first_keys")
    requests = len(batch.block_tables)
    by_request = batch.query_starts, batch.query_lens, batch.context_lens, batch.first_writes
    if any(field is not None and field.shape != (requests,) for field in by_request):
        raise ValueError(f"beside its block_tables, the fields of the batch must each have {requests} entries")
