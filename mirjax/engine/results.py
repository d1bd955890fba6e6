"""Turns what was read from a prompt into an embedding or a score."""

import math

import numpy as np

from mirjax.frontend import Input
from mirjax.frontend.pooling import Pooling
from mirjax.runtime.output import Readout
from mirjax.types.outputs import Completion, Embedding, Score


def embedding_of(source: Input, completion: Completion, readout: Readout, how: Pooling, width: int) -> Embedding:
    """Builds one prompt's embedding. A prompt that failed gives `width` NaNs."""
    if completion.error is not None or readout.total is None:
        vector = np.full(width, np.nan)
    else:
        vector = how.finish(readout.total)
    return Embedding(
        vector.astype(np.float32), len(source.token_ids), source.truncated, completion.error, completion.error_code
    )


def score_of(source: Input, completion: Completion, readout: Readout) -> Score:
    if completion.error is not None or source.request.reading is None:
        return Score(math.nan, [], False, error=completion.error, error_code=completion.error_code)
    logprobs, tokens = (
        list(readout.logprobs),
        [*source.sequence[source.request.reading.first + 1 :], *source.request.reading.beyond],
    )
    return Score(math.fsum(logprobs), logprobs, all(readout.greedy), tokens, completion.cached_tokens)
