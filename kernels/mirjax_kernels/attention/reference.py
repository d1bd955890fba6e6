"""The definition of paged attention as a dense formula in NumPy. It is slow, and is there to be compared with."""

import numpy as np
from jaxtyping import Float

from mirjax_kernels.attention.layout import KeysOrValues, Pages, Queries, RaggedBatch


def dense_reference(
    q: Queries,
    k: KeysOrValues,
    v: KeysOrValues,
    pages: Pages,
    batch: RaggedBatch,
    *,
    scale: float | None = None,
    page_offset: int = 0,
) -> tuple[Float[np.ndarray, "tokens heads dim"], np.ndarray]:
    """`softmax(scale * Q K^T + causal mask) V` for one request at a time, in float64, and the written pages."""
    _, heads, dim = q.shape
    _, kv_heads, page_size, _ = pages.shape
    queries = np.asarray(q).astype(np.float64) * (dim**-0.5 if scale is None else scale)
    new = np.concatenate([np.asarray(k), np.asarray(v)], axis=-1)
    written, out = np.array(pages), np.zeros(q.shape)
    fields = batch.query_starts, batch.query_lens, batch.context_lens, batch.block_tables
    for start, length, context, table in zip(*map(np.asarray, fields), strict=True):
        if length == 0:
            continue
        span, positions = slice(start, start + length), np.arange(context)
        page, slot = table[positions // page_size] + page_offset, positions % page_size
        written[page[-length:], :, slot[-length:]] = new[span]
        kv = written[page, :, slot].astype(np.float64).repeat(heads // kv_heads, axis=1).transpose(1, 0, 2)
        scores = queries[span].transpose(1, 0, 2) @ kv[..., :dim].transpose(0, 2, 1)
        scores = np.where(positions <= positions[-length:, None], scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        out[span] = (weights / weights.sum(-1, keepdims=True) @ kv[..., dim:]).transpose(1, 0, 2)
    return out, written
