"""The reference for paged and sink attention: a slow, dense formula in NumPy."""

import numpy as np
from jaxtyping import Float

from mirjax_kernels.attention.layout import KeysOrValues, Pages, Queries, RaggedBatch
from mirjax_kernels.attention.quantized import kv_cache_dtype_of, page_size_of, plane_places, quantize_rows, widen_pages


def dense_reference(
    q: Queries,
    k: KeysOrValues | None,
    v: KeysOrValues | None,
    pages: Pages,
    batch: RaggedBatch,
    *,
    scale: float | None = None,
    soft_cap: float | None = None,
    page_offset: int = 0,
    sinks: Float[np.ndarray, " heads"] | None = None,
    window: int | None = None,
    keep_tokens: int = 0,
    kept_q: Queries | None = None,
    bias: Float[np.ndarray, "heads distances"] | None = None,
) -> tuple[Float[np.ndarray, "tokens heads dim"], np.ndarray]:
    """`softmax(cap(scale * Q K^T) + mask) V` for one request at a time, in float64, and the written pages.

    With 8-bit pages, K and V are the rounded values, this step's included.
    """
    _, heads, dim = q.shape
    kv_heads, page_size = pages.shape[1], page_size_of(pages)
    scale = dim**-0.5 if scale is None else scale
    queries, kept_queries = (np.asarray(q if array is None else array).astype(np.float64) for array in (q, kept_q))
    sink = np.full(heads, -np.inf) if sinks is None else np.asarray(sinks).astype(np.float64)
    new = None if k is None else np.concatenate([np.asarray(k), np.asarray(v)], axis=-1)
    written, out = np.array(pages), np.zeros(q.shape)
    fields = batch.query_starts, batch.query_lens, batch.context_lens, batch.first_keys, batch.first_writes
    columns = (np.zeros(len(batch.query_lens), int) if field is None else np.asarray(field) for field in fields)
    for table, start, length, context, first_key, first_write in zip(batch.block_tables, *columns, strict=True):
        if length == 0:
            continue
        span, keys, positions = slice(start, start + length), np.arange(context), np.arange(context - length, context)
        page, slot = np.asarray(table)[keys // page_size] + page_offset, keys % page_size
        if new is not None:
            fresh = positions[positions >= first_write]
            write_slots(written, page[fresh], slot[fresh], new[span][positions >= first_write])
        in_window = (keys > positions[:, None] - (window or context)) & (keys >= first_key)
        visible = (keys <= positions[:, None]) & (in_window | (keys < keep_tokens))
        keys, visible = keys[visible.any(0)], visible[:, visible.any(0)]
        kv = read_slots(written, page[keys], slot[keys]).repeat(heads // kv_heads, axis=1).transpose(1, 0, 2)
        plain, kept = (array[span].transpose(1, 0, 2) @ kv[..., :dim].mT for array in (queries, kept_queries))
        scores = scale * np.where(keys < keep_tokens, kept, plain)
        if soft_cap is not None:
            scores = soft_cap * np.tanh(scores / soft_cap)
        scores = np.where(visible, scores, -np.inf)
        if bias is not None:
            reach = bias.shape[1] // 2
            scores += np.asarray(bias, np.float64)[:, np.clip(keys - positions[:, None], -reach, reach) + reach]
        scores = np.concatenate([scores, np.broadcast_to(sink[:, None, None], (heads, length, 1))], axis=-1)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        out[span] = ((weights / weights.sum(-1, keepdims=True))[..., :-1] @ kv[..., dim:]).transpose(1, 0, 2)
    return out, written


def write_slots(
    pages: np.ndarray, page: np.ndarray, slot: np.ndarray, new: np.ndarray, split: int | None = None
) -> None:
    """Stores `new`, which is `[tokens, kv_heads, width]`, in these slots of these pages."""
    if (kv_cache_dtype := kv_cache_dtype_of(pages)) is not None:
        new, planes = quantize_rows(new, kv_cache_dtype, split)
        pages[page[:, None], :, *plane_places(slot, page_size_of(pages), pages.shape[-1])] = planes.swapaxes(1, 2)
    pages[page, :, slot] = new


def read_slots(pages: np.ndarray, page: np.ndarray, slot: np.ndarray, split: int | None = None) -> np.ndarray:
    """The values in these slots of these pages, `[tokens, kv_heads, width]` in float64."""
    if kv_cache_dtype_of(pages) is not None:
        used, page = np.unique(page, return_inverse=True)
        pages = widen_pages(pages[used], split)
    return pages[page, :, slot].astype(np.float64)


def same_pages(found: np.ndarray, expected: np.ndarray) -> bool:
    """Whether two pools hold the same values.

    A GPU's or a TPU's division is not correctly rounded, so a few 8-bit codes in a thousand may be a step apart.
    """
    if kv_cache_dtype_of(expected) is None:
        return np.array_equal(found.astype(np.float32), expected.astype(np.float32), equal_nan=True)
    page_size = page_size_of(expected)
    steps = np.abs(found[..., :page_size, :].astype(np.int16) - expected[..., :page_size, :])
    same_scales = np.array_equal(found[..., page_size:, :], expected[..., page_size:, :])
    return same_scales and bool(steps.max() <= 1 and steps.mean() < 0.01)
