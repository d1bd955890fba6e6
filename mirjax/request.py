"""A request as the scheduler takes it, and how it can end."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mirjax.errors import ErrorCode
from mirjax.params import SamplingParams

Tokens = Int[np.ndarray, " tokens"]


def frozen_ints(*parts: Sequence[int] | np.ndarray) -> np.ndarray:
    """The parts, end to end, in a new read-only int32 array."""
    array = np.concatenate(parts, dtype=np.int32, casting="unsafe")
    array.setflags(write=False)
    return array


class Request(NamedTuple):
    """One sample of one prompt. Ids rise in the order of arrival, so a lower id is an older request."""

    id: int
    prompt: Tokens
    params: SamplingParams
    stop_tokens: tuple[int, ...] = ()
    key: tuple[int, int] = (0, 0)
    arrival: float = 0.0
    deadline: float | None = None
    priority: int = 0
    context_key: str | None = None


class Outcome(NamedTuple):
    """A request's one final status."""

    finish_reason: str
    code: ErrorCode | None = None
    message: str | None = None

    @staticmethod
    def failure(code: ErrorCode, message: str) -> "Outcome":
        reasons = {ErrorCode.CANCELLED: "cancelled", ErrorCode.TIMED_OUT: "timeout"}
        return Outcome(reasons.get(code, "error"), code, message)
