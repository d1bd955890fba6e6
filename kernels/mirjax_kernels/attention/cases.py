"""Random ragged batches, padded with NaN to expose mistakes, for the start-up check of `auto` and for tests."""

from collections.abc import Sequence

import numpy as np

from mirjax_kernels.attention.layout import AttentionShape, RaggedBatch, pages_shape
from mirjax_kernels.attention.quantized import quantize_pages

# As a code, this is NaN in fp8, and the largest number in int8.
_GARBAGE = 0x7F


def random_case(
    shape: AttentionShape,
    spans: Sequence[tuple[int, int]],
    *,
    gap: int = 0,
    page_offset: int = 0,
    seed: int = 0,
    window: int | None = None,
    keep_tokens: int = 0,
    first_keys: Sequence[int] | None = None,
    first_writes: Sequence[int] | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, RaggedBatch]:
    """Returns `(q, k, v, pages, batch)` for `spans` of `(queries, context)`, with `gap` spare tokens after each.

    Tables are shuffled. Every token and slot that must not count holds NaN, and every table entry that must
    not count names a page of NaN.
    """
    rng = np.random.default_rng(seed)
    size, dim = shape.page_size, shape.head_dim
    lens, contexts = np.array([*spans, *[(0, 0)] * (shape.requests - len(spans))], np.int32).T
    strides = lens + gap * (np.arange(shape.requests) < len(spans))
    starts = (np.cumsum(strides) - strides).astype(np.int32)
    hidden, read_only = (
        np.array([*(firsts or ()), *[0] * shape.requests][: shape.requests], np.int32)
        for firsts in (first_keys, first_writes)
    )
    counts = np.where(lens > 0, -(-contexts // size), 0)
    spare, *order = rng.permutation(counts.sum() + 1)

    tables = np.full((shape.requests, shape.max_pages), spare, np.int32)
    pages = np.full(pages_shape(page_offset + counts.sum() + 1, size, shape.kv_heads, dim), np.nan)
    qkv = np.full((max(strides.sum(), 1), shape.heads + 2 * shape.kv_heads, dim), np.nan)
    for row in np.flatnonzero(lens):
        tables[row, : counts[row]], order = order[: counts[row]], order[counts[row] :]
        first, keys = contexts[row] - lens[row], np.arange(contexts[row])
        seen = keys[(keys < keep_tokens) | (keys >= max(first + 1 - (window or contexts[row]), hidden[row]))]
        tables[row, np.setdiff1d(np.arange(counts[row]), seen // size)] = spare
        past = seen[seen < max(first, read_only[row])]
        where = tables[row, past // size] + page_offset, slice(None), past % size
        pages[where] = rng.standard_normal((len(past), shape.kv_heads, 2 * dim))
        qkv[starts[row] : starts[row] + lens[row]] = rng.standard_normal((lens[row], *qkv.shape[1:]))
    q, k, v = np.split(qkv.astype(shape.dtype), [shape.heads, shape.heads + shape.kv_heads], axis=1)
    optional = None if first_keys is None else hidden, None if first_writes is None else read_only
    batch = RaggedBatch(starts, lens, contexts, tables, *optional)  # type: ignore[arg-type]
    return q, k, v, stored_pages(pages.astype(shape.dtype), shape.kv_cache_dtype), batch


def stored_pages(pages: np.ndarray, kv_cache_dtype: str | None, split: int | None = None) -> np.ndarray:
    """Pages of floats as a pool of `kv_cache_dtype` holds them. NaN becomes a garbage code with an infinite scale."""
    if kv_cache_dtype is None:
        return pages
    packed = quantize_pages(pages, kv_cache_dtype, split)
    packed[..., : pages.shape[-2], :][np.isnan(pages)] = _GARBAGE
    return packed
