"""The results of requests: completions, stream pieces, scores, embeddings and classifications."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from jaxtyping import Float, Int

from mirjax.types import html
from mirjax.types.errors import ErrorCode
from mirjax.types.vllm_names import refuse_attribute


@dataclasses.dataclass(frozen=True)
class Timings:
    """Seconds from submission to admission, to the first token and to the end. None if it never got there."""

    queue_s: float | None
    first_token_s: float | None
    total_s: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    """One sample of one prompt. A request that fails keeps what it had generated.

    Attributes:
        text: The output, without the stop string or the token that ended it.
        token_ids: The output, with the token that ended it.
        logprobs: The log-probability of each of `token_ids`.
        finish_reason: `stop`, `length`, `cancelled`, `timeout` or `error`.
        stop_reason: The stop string, or the one of `stop_token_ids`, that ended it. None for any other end.
        error: The cause and the fix, unless the reason is `stop` or `length`.
        error_code: The kind of error, for programs to test.
        prompt: The prompt's text, after any chat template. None if it was given as token ids.
        prompt_logprobs: On request, the log-probability of each prompt token; the first has None.
        top_logprobs, prompt_top_logprobs: On request, the likeliest tokens at each of those positions, in order.
        logits: With `return_logits`, the model's logits for each of `token_ids`.
        hidden_states: On request, by layer: those of the prompt's tokens, and of all of `token_ids` but the last.
        activations: By the sites in `capture`, for those same tokens. An attention pattern is `[heads, tokens, keys]`.
        routed_experts: On request, for those same tokens: their experts in each layer that has experts.
        beam_score: From `beam_search`: the sum of `logprobs`, over their number to the power of `length_penalty`.
        weights_version: How many times the engine's weights had been updated when it ended.
        prompt_version: The same when its prefill began. No older weights had any part in it.
        token_versions: The same when each of `token_ids` was sampled.
        recomputed_at: The lengths of the output at which its KV cache was computed again on newer weights.
        cached_tokens: The prompt tokens that the cache held at first admission. A fork's inherited output counts too.
        cache_source: Where they were: `device`, `host`, `conversation`, or None with no hit.
        preemptions: How many times it was preempted.
        shared_steps: Its steps that also held another request's prefill.
        shared_tokens: Its tokens that were computed in those steps.
        message: For a chat, the output as an assistant message that can be appended to the conversation. It has
            `role` and `content`, and any `reasoning_content` and `tool_calls`.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: str
    stop_reason: str | int | None = None
    error: str | None = None
    error_code: ErrorCode | None = None
    prompt: str | None = dataclasses.field(default=None, repr=False)
    prompt_token_ids: list[int] = dataclasses.field(repr=False)
    prompt_logprobs: list[float | None] | None = dataclasses.field(default=None, repr=False)
    top_logprobs: list[dict[int, float]] | None = dataclasses.field(default=None, repr=False)
    prompt_top_logprobs: list[dict[int, float] | None] | None = dataclasses.field(default=None, repr=False)
    prompt_index: int
    sample_index: int
    logits: Float[np.ndarray, "tokens vocab"] | None = dataclasses.field(default=None, repr=False, compare=False)
    hidden_states: dict[int, Float[np.ndarray, "tokens width"]] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    activations: dict[str, Any] | None = dataclasses.field(default=None, repr=False, compare=False)
    routed_experts: Int[np.ndarray, "tokens layers chosen"] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    beam_score: float | None = dataclasses.field(default=None, repr=False)
    weights_version: int = 0
    prompt_version: int = dataclasses.field(default=-1, repr=False)
    token_versions: list[int] = dataclasses.field(default_factory=list, repr=False)
    recomputed_at: list[int] = dataclasses.field(default_factory=list, repr=False)
    cached_tokens: int = 0
    cache_source: str | None = None
    preemptions: int = 0
    shared_steps: int = 0
    shared_tokens: int = 0
    message: dict[str, Any] | None = dataclasses.field(default=None, repr=False)
    timings: Timings

    def __post_init__(self) -> None:
        # One that an earlier release stored has neither.
        if self.prompt_version < 0:
            object.__setattr__(self, "prompt_version", self.weights_version)
        if not self.token_versions:
            object.__setattr__(self, "token_versions", [self.weights_version] * len(self.token_ids))

    @property
    def cumulative_logprob(self) -> float:
        """The sum of `logprobs`."""
        return math.fsum(self.logprobs)

    if not TYPE_CHECKING:  # A type checker would take every name as valid.

        def __getattr__(self, name: str) -> NoReturn:
            refuse_attribute("attribute of Completion", name)

    def _repr_html_(self) -> str:
        prompt = f"{len(self.prompt_token_ids):,} tokens"
        if self.cached_tokens:
            prompt += f", {self.cached_tokens:,} of them cached ({self.cache_source})"
        summary = {
            "text": self.text,
            "finish reason": self.finish_reason,
            "error": self.error,
            "prompt": prompt,
            "output": f"{len(self.token_ids):,} tokens, with a log-probability of {self.cumulative_logprob:.2f}",
            "preemptions": self.preemptions or None,
            "first token, s": self.timings.first_token_s,
            "total, s": self.timings.total_s,
        }
        return html.card(f"Completion: prompt {self.prompt_index}, sample {self.sample_index}", html.facts(summary))


class Completions(list[Completion]):
    """A list, which a notebook shows as a table."""

    def _repr_html_(self) -> str | None:
        if not all(isinstance(item, Completion) for item in self):
            return None
        sampled = any(item.sample_index for item in self)
        rows = [
            (
                *(item.prompt_index, item.sample_index if sampled else None, item.text, item.finish_reason),
                *(len(item.token_ids), item.cached_tokens or None, item.error),
            )
            for item in self[: html.MOST_ROWS]
        ]
        columns = "prompt", "sample", "text", "finish reason", "tokens", "cached", "error"
        return html.card(html.counted(len(self), "completion"), html.table(columns, rows, len(self)))


@dataclasses.dataclass(frozen=True)
class Piece:
    """One step's delta of a stream. A sample's pieces add up to its `Completion`, which its last piece carries.

    Attributes:
        top_logprobs: On request, the likeliest tokens at each of its positions.
        delta: For a chat, what it adds to the message's `content`, `reasoning_content` and `tool_calls`.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float]
    sample_index: int
    completion: Completion | None = None
    top_logprobs: list[dict[int, float]] | None = dataclasses.field(default=None, repr=False)
    delta: dict[str, Any] | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True)
class Score:
    """The log-probability of a continuation. One that fails has an `error`, and its `total` is NaN.

    Attributes:
        total: The sum of `token_logprobs`.
        is_greedy: Whether each of its tokens is the likeliest at its position.
        token_ids: The tokens that were scored.
        cached_tokens: The tokens of its context that the cache held.
    """

    total: float
    token_logprobs: list[float]
    is_greedy: bool
    token_ids: list[int] = dataclasses.field(default_factory=list)
    cached_tokens: int = 0
    error: str | None = None
    error_code: ErrorCode | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Embedding:
    """A text's embedding, from `tokens` tokens after `truncated_tokens` were cut off.

    With an `error`, `vector` is NaN.
    """

    vector: Float[np.ndarray, " width"] = dataclasses.field(repr=False)
    tokens: int
    truncated_tokens: int = 0
    error: str | None = None
    error_code: ErrorCode | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Classification:
    """A classifier head's output for one prompt. With an `error`, `logits` are NaN and there is no `label`.

    Attributes:
        label: The name of the largest logit.
        tokens: The tokens that the model read, after `truncated_tokens` were cut off.
        cached_tokens: Those of them that the cache held.
    """

    logits: Float[np.ndarray, " labels"]
    label: str | None
    tokens: int
    truncated_tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None
    error_code: ErrorCode | None = None
