"""`Request`, as the scheduler takes it, and its final `Outcome`."""

import bisect
import enum
import hashlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import DTypeLike

from mirjax.types.encoding import Encoding
from mirjax.types.errors import ErrorCode
from mirjax.types.hooks import Capture, HookCall, Patch
from mirjax.types.lora import Lora
from mirjax.types.params import SamplingParams

Tokens = Int[np.ndarray, " tokens"]


def frozen_ints(*parts: Sequence[int] | np.ndarray, dtype: DTypeLike = np.int32) -> np.ndarray:
    """The parts, concatenated into a new read-only array."""
    array = np.concatenate(parts, dtype=dtype, casting="unsafe")
    array.setflags(write=False)
    return array


class Reading(NamedTuple):
    """Asks for prompt log-probabilities or a pooled embedding, over the positions from `first` to `stop`.

    With `pooled`, their hidden states are pooled by each of the `modes`. If it is also `classified`, there is one
    position, and the result is the classifier head's logits there. Otherwise the result is the log-probability of each
    position's next token, at `temperature`. The tokens in `beyond` follow the prompt's last.
    """

    first: int
    stop: int
    pooled: bool = False
    temperature: float = 1.0
    beyond: tuple[int, ...] = ()
    modes: tuple[str, ...] = ("mean",)
    classified: bool = False


class Steering(NamedTuple):
    """A vector to add to the hidden states of each of these layers, which are in order."""

    layers: tuple[int, ...]
    vectors: Float[np.ndarray, "layers width"]

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(repr(self.layers).encode() + self.vectors.astype("<f4").tobytes()).digest()


class Role(enum.StrEnum):
    """An engine's part in a request: all of it, or only the prefill or the decode under disaggregated prefill."""

    WHOLE = "whole"
    PREFILL = "prefill"
    DECODE = "decode"


class Request(NamedTuple):
    """One sample of one prompt, with all that the scheduler and the runner need to know of it.

    Ids rise in the order of arrival, so a lower id is an older request. Snapshots store it by these names.

    Attributes:
        prompt: The token ids, with content hashes in place of image placeholders; see `with_names`.
        causal: If not, every token sees the whole prompt, which must then be one span.
        reading: The prompt log-probabilities or the pooling that it asks for.
        samples: If not, it ends once the prompt is computed.
        recorded: The layers whose hidden states it reports.
        lora: The adapter that `params.lora` named when it was submitted.
        token_types: For an encoder, the type of each of the prompt's tokens. If there are none, all have type 0.
        captures, patches, calls: What it returns of the model's hook sites, what it replaces there, and its hooks.
        capture_positions: The sorted positions of `recorded` and `captures`. One number stands for all from there on.
        max_new_tokens: If set, it ends after so many tokens, whatever `params.max_tokens` says.
        parent: The request that it is a fork of.
        inherited: The last so many tokens of `prompt` are output that it took from its parent.
        reported: It also took the log-probabilities, activations and experts of the positions before this one.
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
    lora: Lora | None = None
    token_types: tuple[int, ...] = ()
    captures: tuple[Capture, ...] = ()
    patches: tuple[Patch, ...] = ()
    calls: tuple[HookCall, ...] = ()
    capture_positions: tuple[int, ...] | int = 0
    max_new_tokens: int | None = None
    parent: int | None = None
    inherited: int = 0
    reported: int = 0

    @staticmethod
    def template(params: SamplingParams) -> "Request":
        """A request that has no id, tokens or arrival time yet."""
        return Request(-1, frozen_ints(()), params)

    @property
    def prompt_length(self) -> int:
        """The length of the user's prompt, which is where the output begins."""
        return len(self.prompt) - self.inherited

    @property
    def uses_hooks(self) -> bool:
        return bool(self.steering or self.recorded or self.captures or self.patches or self.calls)

    def without_hooks(self) -> "Request":
        return self._replace(steering=None, recorded=(), captures=(), patches=(), calls=())

    def captured(self, start: int, stop: int) -> Sequence[int]:
        """The positions from `start` to `stop` whose activations it returns."""
        if not (self.recorded or self.captures):
            return ()
        if isinstance(positions := self.capture_positions, int):
            return range(max(start, positions), stop)
        return positions[bisect.bisect_left(positions, start) : bisect.bisect_left(positions, stop)]

    @property
    def returns_activations(self) -> bool:
        """Whether its decodes return logits or activations, which a step keeps only for its last forward pass."""
        return self.params.return_logits or bool(self.captured(len(self.prompt), sys.maxsize))

    @property
    def returns_by_position(self) -> bool:
        """Whether it returns prompt log-probabilities, activations or routed experts."""
        return bool(self.reading or self.recorded or self.captures or self.params.return_routed_experts)

    @property
    def returns_details(self) -> bool:
        """Whether it needs more from a step than tokens and their log-probabilities."""
        params, activations = self.params, self.recorded or self.captures
        return bool(activations or params.return_logits or params.top_logprobs or params.return_routed_experts)

    @property
    def cacheable(self) -> bool:
        """Whether it uses the prefix cache. An embedding needs every position's output, so it does not."""
        if self.reading is None or not self.reading.pooled:
            return True
        return self.reading.classified and self.causal

    @property
    def salt(self) -> bytes:
        """The cache salt: what decides its KV cache from position 0 on, besides its tokens.

        It is part of the root prefix-cache key. What starts later enters the keys at its own position: an image does
        so through the hashes in `prompt`, and a patch through `position_salts`.
        """
        sources = b"".join(encoding.digest for encoding in self.encodings if encoding.start is None)
        steering = b"" if self.steering is None else self.steering.digest
        calls = b"".join(b"hook" + call.digest for call in self.calls if call.edits)
        return sources + steering + (b"" if self.lora is None else b"lora" + self.lora.digest) + calls

    @property
    def position_salts(self) -> tuple[tuple[int, int], ...]:
        """Each patched position, in order, with a 62-bit hash of its patches."""
        digests: dict[int, bytes] = {}
        for patch in self.patches:
            for index, position in enumerate(patch.positions.tolist()):
                digests[position] = hashlib.sha256(digests.get(position, b"") + patch.digest(index)).digest()
        return tuple((position, int.from_bytes(digests[position][:8]) >> 2) for position in sorted(digests))

    @property
    def source_length(self) -> int:
        """The length of an encoder-decoder's source; 0 for other models."""
        return sum(encoding.length for encoding in self.encodings if encoding.start is None)


class Outcome(NamedTuple):
    """A request's one final status."""

    finish_reason: str
    code: ErrorCode | None = None
    message: str | None = None

    @staticmethod
    def failure(code: ErrorCode, message: str) -> "Outcome":
        reasons = {ErrorCode.CANCELLED: "cancelled", ErrorCode.TIMED_OUT: "timeout"}
        return Outcome(reasons.get(code, "error"), code, message)
