"""A prompt as the frontend hands it to the engine."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mirjax.frontend.grammar import Constraint
from mirjax.frontend.reply_parser import ReplySpec
from mirjax.types.encoding import Encoding
from mirjax.types.errors import ErrorCode
from mirjax.types.params import SamplingParams
from mirjax.types.prompt import Prompt
from mirjax.types.request import Outcome, Request


class Input(NamedTuple):
    """A prompt that is ready for the queue, or one with the reason that it can never run.

    Attributes:
        prompt: Has no images: the request's `encodings` have copies, in the order of their placeholders in `token_ids`.
        request: The template from which each sample's `Request` is made.
        decoder_ids: What the decoder starts with, if `token_ids` are an encoder's source.
        truncated: How many tokens truncation removed.
        reply: How the output is parsed, if the prompt is a chat.
    """

    prompt: Prompt
    request: Request
    token_ids: list[int]
    refusal: Outcome | None = None
    constraint: Constraint | None = None
    decoder_ids: list[int] | None = None
    truncated: int = 0
    reply: ReplySpec | None = None

    @staticmethod
    def of(prompt: Prompt, params: SamplingParams, token_ids: list[int]) -> "Input":
        return Input(prompt, Request.template(params), token_ids)

    @staticmethod
    def refused(
        prompt: Prompt, params: SamplingParams, message: str, code: ErrorCode = ErrorCode.INVALID_PROMPT
    ) -> "Input":
        return Input.of(dataclasses.replace(prompt, images=()), params, []).refuse(code, message)

    @property
    def params(self) -> SamplingParams:
        return self.request.params

    @property
    def sequence(self) -> list[int]:
        """The tokens that the output follows."""
        return self.token_ids if self.decoder_ids is None else self.decoder_ids

    @property
    def grammar_tokens(self) -> frozenset[int]:
        """The special tokens that its grammar may use."""
        return frozenset() if self.reply is None else self.reply.grammar_tokens

    def with_request(self, **fields: Any) -> "Input":
        """A copy with these fields of its request changed."""
        return self._replace(request=self.request._replace(**fields))

    def refuse(self, code: ErrorCode, message: str) -> "Input":
        return Input.of(self.prompt, self.params, self.token_ids)._replace(refusal=Outcome.failure(code, message))

    def as_source(self, decoder_ids: list[int]) -> "Input":
        """A copy for an encoder-decoder: `token_ids` go to the encoder, and the decoder starts with `decoder_ids`."""
        content = SourceTokens(np.array(self.token_ids, "<i4").tobytes())
        source = Encoding(content, hashlib.sha256(content.data).digest(), len(self.token_ids), len(self.token_ids))
        return self.with_request(encodings=(source,))._replace(decoder_ids=decoder_ids)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SourceTokens:
    """The `Content` of an encoder-decoder's source."""

    data: bytes = dataclasses.field(repr=False)

    def inputs(self) -> tuple[np.ndarray, ...]:
        return (np.frombuffer(self.data, "<i4"),)


def outside_vocabulary(name: str, tokens: Sequence[int], size: int) -> str | None:
    if not tokens or 0 <= min(tokens) <= max(tokens) < size:
        return None
    token = min(tokens) if min(tokens) < 0 else max(tokens)
    return f"{name} has the token id {token}, outside the vocabulary; use ids from 0 to {size - 1}"


def invalid_unicode(text: str) -> str | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return f"the prompt is not valid Unicode at character {error.start}; repair it"
    return None
