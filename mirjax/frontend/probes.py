"""Validates a request's `steering` and `hidden_states` against the model."""

from typing import Any

import numpy as np

from mirjax.frontend.inputs import Input
from mirjax.types.errors import ErrorCode
from mirjax.types.request import Steering


def with_probes(source: Input, depth: int | None, width: int, refusal: str | None = None) -> Input:
    """Adds the steering vectors and the recorded layers to the request.

    `depth` is the number of blocks, or None if the model is not decoder-only. A negative layer counts from the end.
    """
    asked, vectors = source.params.hidden_states, source.params.steering or {}
    if source.refusal or not (asked or vectors):
        return source
    if depth is None or refusal:
        return source.refuse(
            ErrorCode.INVALID_PARAMS, refusal or "hidden_states and steering need a decoder-only model"
        )
    recorded: Any = range(depth + 1) if asked is True else asked or ()
    if outside := [layer for layer in (*recorded, *vectors) if not -depth - 1 <= layer <= depth]:
        message = f"the model has no layer {outside[0]}; use 0 for the embeddings, or 1 to {depth} for a block's output"
        return source.refuse(ErrorCode.INVALID_PARAMS, message)
    sums: dict[int, np.ndarray] = {}
    for layer, vector in vectors.items():
        if len(vector) != width:
            message = f"the steering vector of layer {layer} has {len(vector)} values; give the model's width, {width}"
            return source.refuse(ErrorCode.INVALID_PARAMS, message)
        sums[layer % (depth + 1)] = sums.get(layer % (depth + 1), 0) + np.array(vector, np.float32)
    source = source.with_request(recorded=tuple(layer % (depth + 1) for layer in recorded))
    if not sums:
        return source
    stacked = np.stack([sums[layer] for layer in sorted(sums)])
    stacked.setflags(write=False)
    return source.with_request(steering=Steering(tuple(sorted(sums)), stacked))
