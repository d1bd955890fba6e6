"""The reference for paged and sink attention: a slow, dense formula in NumPy."""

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
    sinks: Float[np.ndarray, " heads"] | None = None,
    window: int | None = None,
    keep_tokens: int = 0,
    kept_q: Queries | None = None,
    bias: Float[np.ndarray, "heads distances"] | None = None,
) -> tuple[Float[np.ndarray, "tokens heads dim"], np.ndarray]:
    """`softmax(scale * Q K^T + mask) V` for one request at a time, in float64, and the written pages."""
    _, heads, dim = q.shape
    _, kv_heads, page_size, _ = pages.shape
    scale = dim**-0.5 if scale is None else scale
    queries, kept_queries = (np.asarray(q if array is None else array).astype(np.float64) for array in (q, kept_q))
    sink = np.full(heads, -np.inf) if sinks is None else np.asarray(sinks).astype(np.float64)
    new = np.concatenate([np.asarray(k), np.asarray(v)], axis=-1)
    written, out = np.array(pages), np.zeros(q.shape)
    fields = batch.query_starts, batch.query_lens, batch.context_lens, batch.first_keys, batch.first_writes
    columns = (np.zeros(len(batch.query_lens), int) if field is None else np.asarray(field) for field in fields)
    for table, start, length, context, first_key, first_write in zip(batch.block_tables, *columns, strict=True):
        if length == 0:
            continue
        span, keys, positions = slice(start, start + length), np.arange(context), np.arange(context - length, context)
        page, slot = np.asarray(table)[keys // page_size] + page_offset, keys % page_size
        fresh = positions[positions >= first_write]
        written[page[fresh], :, slot[fresh]] = new[span][positions >= first_write]
        in_window = (keys > positions[:, None] - (window or context)) & (keys >= first_key)
        visible = (keys <= positions[:, None]) & (in_window | (keys < keep_tokens))
        keys, visible = keys[visible.any(0)], visible[:, visible.any(0)]
        kv = written[page[keys], :, slot[keys]].astype(np.float64).repeat(heads // kv_heads, axis=1).transpose(1, 0, 2)
        plain, kept = (array[span].transpose(1, 0, 2) @ kv[..., :dim].mT for array in (queries, kept_queries))
        scores = np.where(visible, scale * np.where(keys < keep_tokens, kept, plain), -np.inf)
        if bias is not None:
            reach = bias.shape[1] // 2
            scores += np.asarray(bias, np.float64)[:, np.clip(keys - positions[:, None], -reach, reach) + reach]
        scores = np.concatenate([scores, np.broadcast_to(sink[:, None, None], (heads, length, 1))], axis=-1)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        out[span] = ((weights / weights.sum(-1, keepdims=True))[..., :-1] @ kv[..., dim:]).transpose(1, 0, 2)
    return out, written
