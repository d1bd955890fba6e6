"""The reference for latent attention: a slow, dense formula in NumPy."""

import numpy as np
from jaxtyping import Float

from mirjax_kernels.attention.layout import RaggedBatch
from mirjax_kernels.attention.quantized import kv_cache_dtype_of, page_size_of
from mirjax_kernels.attention.reference import read_slots, write_slots
from mirjax_kernels.latent.layout import Latents, Pages, Queries


def latent_reference(
    q: Queries, latents: Latents, pages: Pages, batch: RaggedBatch, *, rank: int, scale: float, page_offset: int = 0
) -> tuple[Float[np.ndarray, "tokens heads rank"], np.ndarray]:
    """`softmax(scale * Q C^T + mask) C[:, :rank]` over each request's latents `C` in float64, and the new pages."""
    queries, new, written = np.asarray(q).astype(np.float64), np.asarray(latents), np.array(pages)
    # As the pages of one K/V head. They may hold bfloat16 as uint16.
    one_head = (written if kv_cache_dtype_of(written) else written.view(new.dtype))[:, None]
    page_size, out = page_size_of(written), np.zeros((*q.shape[:2], rank))
    fields = batch.query_starts, batch.query_lens, batch.context_lens, batch.first_writes
    columns = (np.zeros(len(batch.query_lens), int) if field is None else np.asarray(field) for field in fields)
    for table, start, length, context, first_write in zip(np.asarray(batch.block_tables), *columns, strict=True):
        if length == 0:
            continue
        span, keys, positions = slice(start, start + length), np.arange(context), np.arange(context - length, context)
        page, slot = table[keys // page_size] + page_offset, keys % page_size
        fresh = positions >= first_write
        write_slots(one_head, page[positions[fresh]], slot[positions[fresh]], new[span][fresh, None], split=rank)
        cached = read_slots(one_head, page, slot, split=rank)[:, 0]
        scores = np.where(keys <= positions[:, None, None], scale * (queries[span] @ cached.T), -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        out[span] = (weights / weights.sum(-1, keepdims=True)) @ cached[:, :rank]
    return out, written
