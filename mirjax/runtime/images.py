"""Where a span's image tokens find their features, and how far their rotary positions are from their own."""

import numpy as np
from jaxtyping import Int

from mirjax.scheduler import Span


def feature_tokens(span: Span, page_size: int) -> Int[np.ndarray, " tokens"]:
    """The span's tokens, with `~row` in place of each name, for that row of the pool of features."""
    tokens = span.state.tokens[span.start : span.start + span.length].copy()
    for encoding, pages, _ in span.state.table.encoded:
        if encoding.start is not None:
            own, index = _overlap(span, encoding.readers)
            tokens[own] = ~(pages[index // page_size] * page_size + index % page_size)
    return tokens


def position_shifts(span: Span) -> Int[np.ndarray, "3 tokens"]:
    """What to add to each position for time, row and column.

    An image's tokens share one time, and count rows and columns from it. The text goes on after the longer side, so
    all that follows an image, the output too, lies earlier than its place in the sequence.
    """
    shifts = np.zeros((3, span.length), np.int32)
    for encoding in span.state.request.encodings:
        if encoding.grid is not None:
            own, index = _overlap(span, encoding.readers)
            shifts[:, own] += np.stack([index * 0, *np.divmod(index, encoding.grid[1])]) - index
            shifts[:, max(encoding.readers.stop - span.start, 0) :] += max(encoding.grid) - encoding.length
    return shifts


def _overlap(span: Span, positions: range) -> tuple[np.ndarray, np.ndarray]:
    """The positions that both have, counted from the start of each."""
    both = np.arange(max(span.start, positions.start), min(span.start + span.length, positions.stop))
    return both - span.start, both - positions.start
