"""A fork of a request: one whose output starts with some of another's.

To the scheduler it is an ordinary request, whose prompt has those tokens. The prefix cache gives it its parent's pages,
and so it shares just what is valid under its own adapter, steering, patches and hooks.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from mirjax.config import ResolvedConfig
from mirjax.engine.request_output import Progress, noise_key
from mirjax.frontend import Input
from mirjax.types.request import Request


class Branch(NamedTuple):
    """A point in a sample's output that forks can start from.

    Attributes:
        start: The output up to there, with the sample's id.
        key: That of the sample's noise.
        computed: `start` has all that the sample returns of the positions before its last token.
    """

    source: Input
    prompt_index: int
    start: Progress
    key: tuple[int, int]
    computed: bool

    def with_last_token(self, token: int, logprob: float) -> "Branch":
        """The branch on which another token was picked last."""
        tokens, logprobs = [*self.start.tokens[:-1], token], [*self.start.logprobs[:-1], logprob]
        return self._replace(start=self.start._replace(tokens=tokens, logprobs=logprobs))

    def child_key(self, seed: int, index: int) -> tuple[int, int]:
        """The noise of the fork's child `index`. Under the parent's seed, the first has the parent's noise."""
        if seed != self.source.params.seed:
            return noise_key(f"{seed:x} {index}")
        return noise_key(f"{self.key} {len(self.start.tokens)} {index}") if index else self.key


def child_of(
    branch: Branch, source: Input, config: ResolvedConfig, vocab_size: int, most: int | None = None
) -> tuple[Input, Progress]:
    """The child's input, given its parent's prompt under its own params, and the output that it starts with.

    It generates at `most` so many tokens.
    """
    start, params = branch.start, source.params
    count = len(start.tokens)
    inherits = branch.computed and _outputs(source.request) == _outputs(branch.source.request)
    room = min(params.max_tokens or config.max_model_len, config.max_length - len(source.sequence)) - count
    child = source.with_request(
        parent=start.id,
        inherited=count,
        reported=len(source.sequence) + count - 1 if inherits else 0,
        max_new_tokens=max(min(room, most or room), 0),
    )
    if source.prompt.context_key is not None:  # It would wait for its parent, as a later turn of the conversation.
        child = child._replace(prompt=dataclasses.replace(source.prompt, context_key=None))

    top = [dict(list(likeliest.items())[: params.top_logprobs]) for likeliest in start.top]
    logits = start.logits or [np.full(vocab_size, math.nan, np.float32)] * (count if params.return_logits else 0)
    return child, start._replace(
        tokens=[*start.tokens],
        logprobs=[*start.logprobs],
        top=(top or [{} for _ in range(count)]) if params.top_logprobs else [],
        logits=[*logits] if params.return_logits else [],
        readouts=[*start.readouts] if inherits else [],
        states=[*start.states] if inherits else [],
        experts=start.experts if inherits else (),
    )


def _outputs(request: Request) -> tuple[Any, ...]:
    """All that decides a request's prompt log-probabilities, activations and routed experts."""
    params = request.params
    scores = request.reading and (request.reading, params.top_logprobs)
    captures = request.recorded, request.captures, request.capture_positions, request.calls
    return request.salt, request.position_salts, scores, captures, params.return_routed_experts
