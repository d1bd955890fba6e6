"""A request as the scheduler takes it, and how it can end."""

import enum
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import DTypeLike

from mirjax.types.encoding import Encoding
from mirjax.types.errors import ErrorCode
from mirjax.types.params import SamplingParams

Tokens = Int[np.ndarray, " tokens"]


def frozen_ints(*parts: Sequence[int] | np.ndarray, dtype: DTypeLike = np.int32) -> np.ndarray:
    """The parts, end to end, in a new read-only array."""
    array = np.concatenate(parts, dtype=dtype, casting="unsafe")
    array.setflags(write=False)
    return array


class Reading(NamedTuple):
    """A result that is read from a prompt's positions, from `first` to `stop`.

    With `pooled`, their hidden states are pooled by each of the `modes`, and the prefix cache is bypassed. Otherwise
    it is the log-probability that each gives the next token, at a `temperature`. The tokens `beyond` come after the
    prompt's last.
    """

    first: int
    stop: int
    pooled: bool = False
    temperature: float = 1.0
    beyond: tuple[int, ...] = ()
    modes: tuple[str, ...] = ("mean",)


class Steering(NamedTuple):
    """A vector to add to the hidden states of each of these layers, which are in order."""

    layers: tuple[int, ...]
    vectors: Float[np.ndarray, "layers width"]

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(repr(self.layers).encode() + self.vectors.astype("<f4").tobytes()).digest()


class Role(enum.StrEnum):
    """What an engine does for a request: all, only its prefill, or what is left once another has done that."""

    WHOLE = "whole"
    PREFILL = "prefill"
    DECODE = "decode"


class Request(NamedTuple):
    """One sample of one prompt, with all that the scheduler and the runner need to know of it.

    Ids rise in the order of arrival, so a lower id is an older request. Snapshots store it by these names.

    Attributes:
        prompt: Where one of the `encodings` stands in for placeholders, it has their names.
        causal: If not, every token sees the whole prompt, which must then be one span.
        reading: What is read from the prompt as it is computed.
        samples: If not, it ends once the prompt is computed.
        recorded: The layers whose hidden states it reports.
    """

    id: int
    prompt: Tokens
    params: SamplingParams
    stop_tokens: tuple[int, ...] = ()
    key: tuple[int, int] = (0, 0)
    arrival: float = 0.0
    deadline: float | None = None
    priority: int = 0
    context_key: str | None = None
    encodings: tuple[Encoding, ...] = ()
    causal: bool = True
    reading: Reading | None = None
    samples: bool = True
    role: Role = Role.WHOLE
    steering: Steering | None = None
    recorded: tuple[int, ...] = ()

    @staticmethod
    def template(params: SamplingParams) -> "Request":
        """A request that has yet to get its id, its tokens and its place in the queue."""
        return Request(-1, frozen_ints(()), params)

    @property
    def returns_activations(self) -> bool:
        """It returns logits or hidden states, which a step keeps only for its last forward pass."""
        return self.params.return_logits or bool(self.recorded)

    @property
    def returns_details(self) -> bool:
        """A step gives it more than tokens and their log-probabilities."""
        return self.returns_activations or bool(self.params.top_logprobs)

    @property
    def cacheable(self) -> bool:
        """Whether it uses the prefix cache. An embedding needs every position's output, so it does not."""
        return self.reading is None or not self.reading.pooled

    @property
    def salt(self) -> bytes:
        """All beside its tokens that decides its K/V from position 0 on. It enters the root of its cache keys.

        What starts later enters the keys at its own position: an image does so through the names in `prompt`.
        """
        sources = b"".join(encoding.digest for encoding in self.encodings if encoding.start is None)
        return sources if self.steering is None else sources + self.steering.digest

    @property
    def source_length(self) -> int:
        """The tokens that an encoder reads in place of the decoder."""
        return sum(each.length for each in self.encodings if each.start is None)


class Outcome(NamedTuple):
    """A request's one final status."""

    finish_reason: str
    code: ErrorCode | None = None
    message: str | None = None

    @staticmethod
    def failure(code: ErrorCode, message: str) -> "Outcome":
        reasons = {ErrorCode.CANCELLED: "cancelled", ErrorCode.TIMED_OUT: "timeout"}
        return Outcome(reasons.get(code, "error"), code, message)
