"""A request's sampling parameters as one row of 32-bit numbers."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from mirjax.types.params import MOST_PROCESSOR_ARGS
from mirjax.types.request import Request

# Parameters are clipped to this size, and factors to its inverse, so that no step of sampling gives NaN.
LARGEST = 1e30
MOST = 2**30
# The device ends a row early at these many stop tokens. The host finds any others, and drops what follows them.
_DEVICE_STOPS = 8
# The values of `Options.adjusted`.
UNADJUSTED, ADJUSTED, WITH_RULES = range(3)


class Options(NamedTuple):
    """`SamplingParams` for each row of a batch.

    Attributes:
        adjusted: If not 0, its slot's bias, stop tokens and history apply. At `WITH_RULES`, so do its rules.
        biased: Its bias is not all zeros.
        first_stop: The first position at which a stop token may be sampled.
        processed: It reports the log-probability in the distribution that it sampled.
        top: It reports the likeliest tokens too.
        constrained: Its mask applies.
    """

    key: UInt32[Array, "rows 2"]
    stop_tokens: Int[Array, "rows stops"]
    args: Float[Array, "rows args"]
    temperature: Float[Array, " rows"]
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]
    repetition_penalty: Float[Array, " rows"]
    presence_penalty: Float[Array, " rows"]
    frequency_penalty: Float[Array, " rows"]
    top_k: Int[Array, " rows"]
    penalty_window: Int[Array, " rows"]
    prompt_length: Int[Array, " rows"]
    first_stop: Int[Array, " rows"]
    adjusted: Int[Array, " rows"]
    biased: Int[Array, " rows"]
    processed: Int[Array, " rows"]
    top: Int[Array, " rows"]
    constrained: Int[Array, " rows"]


OPTIONS = np.dtype(
    [
        ("key", np.uint32, (2,)),
        ("stop_tokens", np.int32, (_DEVICE_STOPS,)),
        ("args", np.float32, (MOST_PROCESSOR_ARGS,)),
        *((name, np.float32) for name in ("temperature", "top_p", "min_p")),
        *((name, np.float32) for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")),
        *((name, np.int32) for name in ("top_k", "penalty_window", "prompt_length", "first_stop")),
        *((name, np.int32) for name in ("adjusted", "biased", "processed", "top", "constrained")),
    ]
)


def needs_slot(request: Request) -> bool:
    return _adjustment(request) != UNADJUSTED


def options_row(request: Request, context: int = MOST) -> tuple[Any, ...]:
    """The values for one record of `OPTIONS`. Penalties see no more than the latest `context` tokens."""
    params, prompt_length = request.params, len(request.prompt)
    return (
        request.key,
        (*request.stop_tokens, *[-1] * _DEVICE_STOPS)[:_DEVICE_STOPS],
        (*params.processor_args, *[0] * MOST_PROCESSOR_ARGS)[:MOST_PROCESSOR_ARGS],
        params.temperature and factor(params.temperature),
        factor(params.top_p),
        params.min_p,
        factor(params.repetition_penalty),
        bounded(params.presence_penalty),
        bounded(params.frequency_penalty),
        min(max(params.top_k, 0), MOST),
        min(params.penalty_window or context, context),
        prompt_length,
        min(params.first_stop(prompt_length), MOST),
        _adjustment(request),
        bool(params.logit_bias),
        params.logprobs_mode == "processed",
        params.top_logprobs,
        params.constrained,
    )


def _adjustment(request: Request) -> int:
    params, prompt_length = request.params, len(request.prompt)
    if params.has_rules:
        return WITH_RULES
    if params.has_penalties or params.logit_bias or params.first_stop(prompt_length) > prompt_length:
        return ADJUSTED
    return UNADJUSTED


def bounded(value: float) -> float:
    return min(max(value, -LARGEST), LARGEST)


def factor(value: float) -> float:
    return min(max(value, 1 / LARGEST), LARGEST)
