"""Turns what was read from a prompt into an embedding, a classification or a score."""

import math
from collections.abc import Sequence

import numpy as np

from mirjax.frontend import Input
from mirjax.frontend.pooling import Pooling
from mirjax.runtime.output import Readout
from mirjax.types.errors import ErrorCode
from mirjax.types.outputs import Classification, Completion, Embedding, Score


def embedding_of(source: Input, completion: Completion, readout: Readout, how: Pooling, width: int) -> Embedding:
    """Builds one prompt's embedding. A prompt that failed gives `width` NaNs."""
    if completion.error is not None or readout.total is None:
        vector = np.full(width, np.nan)
    else:
        vector = how.finish(readout.total)
    return Embedding(
        vector.astype(np.float32), len(source.token_ids), source.truncated, completion.error, completion.error_code
    )


def classification_of(source: Input, completion: Completion, readout: Readout, labels: Sequence[str]) -> Classification:
    """Builds one prompt's classification. A prompt that failed gives a NaN for each label."""
    error, code = completion.error, completion.error_code
    if error is None and readout.total is not None and len(readout.total) != len(labels):
        error = f"the head's number of labels changed to {len(readout.total)} during the call; classify it again"
        code = ErrorCode.INVALID_PARAMS
    if error is not None or readout.total is None:
        logits, label = np.full(len(labels), np.nan), None
    else:
        logits, label = readout.total, labels[int(readout.total.argmax())]
    counts = len(source.token_ids), source.truncated, completion.cached_tokens
    return Classification(logits.astype(np.float32), label, *counts, error, code)


def score_of(source: Input, completion: Completion, readout: Readout) -> Score:
    if completion.error is not None or source.request.reading is None:
        return Score(math.nan, [], False, error=completion.error, error_code=completion.error_code)
    logprobs, tokens = (
        list(readout.logprobs),
        [*source.sequence[source.request.reading.first + 1 :], *source.request.reading.beyond],
    )
    return Score(math.fsum(logprobs), logprobs, all(readout.greedy), tokens, completion.cached_tokens)
