"""Random ragged batches, padded with NaN to expose mistakes, for the start-up check of `auto` and for tests."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mirjax_kernels.attention import cases
from mirjax_kernels.attention.layout import AttentionShape, RaggedBatch
from mirjax_kernels.latent.layout import LatentShape


class Case(NamedTuple):
    """The positional arguments of `latent_attention`, in NumPy."""

    q: np.ndarray
    latents: np.ndarray
    pages: np.ndarray
    batch: RaggedBatch


def random_case(
    shape: LatentShape,
    spans: Sequence[tuple[int, int]],
    *,
    gap: int = 0,
    page_offset: int = 0,
    seed: int = 0,
    first_writes: Sequence[int] | None = None,
) -> Case:
    """A case of paged attention for `spans` of `(queries, context)`, whose one head of keys serves as the latents.

    Tables are shuffled, and every token, slot and table entry that must not count leads to NaN.
    """
    one_head = AttentionShape(
        shape.heads, 1, shape.width, shape.page_size, shape.dtype, shape.requests, shape.max_pages
    )
    q, k, _, pages, batch = cases.random_case(
        one_head, spans, gap=gap, page_offset=page_offset, seed=seed, first_writes=first_writes
    )
    latents = pages[:, 0, :, : shape.width].copy()
    return Case(q, k[:, 0], cases.stored_pages(latents, shape.kv_cache_dtype, split=shape.rank), batch)
