"""Maps a span's image tokens to their encoder features, and to their multimodal rotary positions (M-RoPE)."""

import numpy as np
from jaxtyping import Int

from mirjax.scheduler import Span


def feature_tokens(span: Span, page_size: int) -> Int[np.ndarray, " tokens"]:
    """The span's token ids, with each image token replaced by `~row`, its row in the pool of image features."""
    tokens = span.state.tokens[span.start : span.start + span.length].copy()
    for encoding, pages, _ in span.state.table.encoded:
        if encoding.start is not None:
            in_span, index = _overlap(span, encoding.readers)
            tokens[in_span] = ~(pages[index // page_size] * page_size + index % page_size)
    return tokens


def position_shifts(span: Span) -> Int[np.ndarray, "3 tokens"]:
    """The offsets to add to each token's position, for time, row and column.

    An image's tokens share one time, and count rows and columns from it. The text resumes after the image's longer
    side, so every later token, including the output, has a rotary position below its index in the sequence.
    """
    shifts = np.zeros((3, span.length), np.int32)
    for encoding in span.state.request.encodings:
        if encoding.grid is not None:
            in_span, index = _overlap(span, encoding.readers)
            shifts[:, in_span] += np.stack([index * 0, *np.divmod(index, encoding.grid[1])]) - index
            shifts[:, max(encoding.readers.stop - span.start, 0) :] += max(encoding.grid) - encoding.length
    return shifts


def _overlap(span: Span, positions: range) -> tuple[np.ndarray, np.ndarray]:
    """The positions that the span and the range share, as offsets into the span and into the range."""
    both = np.arange(max(span.start, positions.start), min(span.start + span.length, positions.stop))
    return both - span.start, both - positions.start
