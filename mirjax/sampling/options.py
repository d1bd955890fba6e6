"""The sampling options that the device reads, as one record of 32-bit numbers for each request.

Each option is declared once, as a field of `Options`. The record's dtype, `OPTIONS`, and its packing, `options_row`,
follow from that. Options are arrays and not constants, so a new value never causes a compilation.
"""

import typing
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from mirjax.types.params import MAX_PROCESSOR_ARGS, SamplingParams
from mirjax.types.request import Request

# Floats are clipped to this size, and divisors to its inverse, so that no stage of sampling gives NaN.
MAX_FLOAT = 1e30
# Positions and counts are clipped to this, so that sums of them fit in 32 bits.
MAX_INT = 2**30
# The device knows this many of a request's stop tokens. The host finds any others, and drops what follows them.
_DEVICE_STOP_TOKENS = 8
# The values of `Options.adjusted`.
UNADJUSTED, ADJUSTED, WITH_RULES = range(3)
# Those of `Options.logprobs_mode`.
RAW, PROCESSED, UNNORMALIZED = range(3)
_LOGPROBS_MODES = {"raw": RAW, "processed": PROCESSED, "unnormalized": UNNORMALIZED}

Floats = Annotated[Float[Array, " rows"], np.dtype(np.float32)]
Ints = Annotated[Int[Array, " rows"], np.dtype(np.int32)]
_Keys = Annotated[UInt32[Array, "rows 2"], np.dtype((np.uint32, (2,)))]
_StopTokens = Annotated[Int[Array, "rows stops"], np.dtype((np.int32, (_DEVICE_STOP_TOKENS,)))]
_ProcessorArgs = Annotated[Float[Array, "rows args"], np.dtype((np.float32, (MAX_PROCESSOR_ARGS,)))]


class _Row(NamedTuple):
    """What a record is packed from. Penalties count no more than the latest `context` tokens."""

    request: Request
    params: SamplingParams
    prompt_length: int
    context: int


def clip_float(value: float) -> float:
    """Limits a bias or a penalty to what float32 arithmetic can take."""
    return min(max(value, -MAX_FLOAT), MAX_FLOAT)


def clip_positive(value: float) -> float:
    """Limits a positive value, such as a temperature, so that it and its inverse are both finite in float32."""
    return min(max(value, 1 / MAX_FLOAT), MAX_FLOAT)


def _padded(values: Sequence[float], length: int, fill: int) -> tuple[float, ...]:
    return (*values, *[fill] * length)[:length]


def _adjustment(params: SamplingParams, prompt_length: int) -> int:
    if params.has_rules:
        return WITH_RULES
    if params.has_penalties or params.has_bias or params.first_stop(prompt_length) > prompt_length:
        return ADJUSTED
    return UNADJUSTED


class Options(NamedTuple):
    """The sampling options of a batch, as a pytree with one row for each request.

    Each field is `Annotated[its array type, the function that gives one request's value from a _Row]`.
    """

    # The request's random key, which is folded with each position.
    key: Annotated[_Keys, lambda row: row.request.key]
    stop_tokens: Annotated[_StopTokens, lambda row: _padded(row.request.stop_tokens, _DEVICE_STOP_TOKENS, -1)]
    args: Annotated[_ProcessorArgs, lambda row: _padded(row.params.processor_args, MAX_PROCESSOR_ARGS, 0)]
    temperature: Annotated[Floats, lambda row: clip_positive(row.params.temperature) if row.params.temperature else 0]
    top_p: Annotated[Floats, lambda row: clip_positive(row.params.top_p)]
    min_p: Annotated[Floats, lambda row: row.params.min_p]
    repetition_penalty: Annotated[Floats, lambda row: clip_positive(row.params.repetition_penalty)]
    presence_penalty: Annotated[Floats, lambda row: clip_float(row.params.presence_penalty)]
    frequency_penalty: Annotated[Floats, lambda row: clip_float(row.params.frequency_penalty)]
    top_k: Annotated[Ints, lambda row: min(max(row.params.top_k, 0), MAX_INT)]
    penalty_window: Annotated[Ints, lambda row: min(row.params.penalty_window or row.context, row.context)]
    prompt_length: Annotated[Ints, lambda row: row.prompt_length]
    # The first position at which a stop token may be sampled.
    first_stop: Annotated[Ints, lambda row: min(row.params.first_stop(row.prompt_length), MAX_INT)]
    # From `ADJUSTED` on, the bias, stop tokens and history in the request's slot apply. At `WITH_RULES`, its rules too.
    adjusted: Annotated[Ints, lambda row: _adjustment(row.params, row.prompt_length)]
    # Whether the request has a `logit_bias` or `allowed_token_ids`.
    biased: Annotated[Ints, lambda row: row.params.has_bias]
    logprobs_mode: Annotated[Ints, lambda row: _LOGPROBS_MODES[row.params.logprobs_mode]]
    # How many of the likeliest tokens it reports.
    top: Annotated[Ints, lambda row: row.params.top_logprobs]
    # Whether a grammar's token mask applies.
    constrained: Annotated[Ints, lambda row: row.params.constrained]


# Nested `Annotated` types flatten, so each field's metadata is its dtype and then its function.
_DECLARED = {name: hint.__metadata__ for name, hint in typing.get_type_hints(Options, include_extras=True).items()}
OPTIONS = np.dtype([(name, dtype) for name, (dtype, _) in _DECLARED.items()])
_PACKERS = tuple(pack for _, pack in _DECLARED.values())


def options_row(request: Request, context: int = MAX_INT) -> tuple[Any, ...]:
    """The values of one `OPTIONS` record. Penalties count no more than the latest `context` tokens."""
    row = _Row(request, request.params, request.prompt_length, context)
    return tuple([pack(row) for pack in _PACKERS])


def needs_slot(request: Request) -> bool:
    """Whether the sampler reads the request's slot, which must then be filled with `slot_contents`."""
    return _adjustment(request.params, request.prompt_length) != UNADJUSTED
