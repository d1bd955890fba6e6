"""A request as a trace gives it, and the tokens that stand in for its text."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from mirjax.types.checks import Checks
from mirjax.types.request import Tokens, frozen_ints
from mirjax.types.values import is_integer


class Block(NamedTuple):
    """A named run of prompt tokens. Blocks with the same name share a prefix, and others share no token."""

    name: Hashable
    tokens: int


@dataclasses.dataclass(frozen=True, slots=True)
class TraceRequest:
    """When a request comes, how long it is, and what it shares with others.

    Attributes:
        arrival_s: Seconds from any origin; the simulation starts at the earliest.
        output_tokens: It generates this many, unless it reaches `max_model_len` first.
        blocks: What the prompt starts with. The rest of the prompt is unique to this request.
        output_name: The name under which later prompts can hold the output as a block.
        context_key, priority, timeout_s: As in `Prompt`.
    """

    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    blocks: Sequence[Block] = ()
    output_name: Hashable = None
    context_key: str | None = None
    priority: int = 0
    timeout_s: float | None = None

    def __post_init__(self) -> None:
        check = Checks(self)
        check.number("arrival_s")
        check.integer("prompt_tokens", 0)
        check.integer("output_tokens", 1)
        check.integer("priority")
        check.number("timeout_s", 0, optional=True)
        check.require("context_key", isinstance(self.context_key, str | None), "a string")
        check.require("blocks", isinstance(self.blocks, Sequence) and all(map(_is_block, self.blocks)), "Blocks")
        check.store("blocks", tuple(self.blocks))
        named = sum(block.tokens for block in self.blocks)
        check.require("prompt_tokens", named <= self.prompt_tokens, f"at least the {named} tokens of its blocks")


class Vocabulary:
    """Assigns each block name a distinct token id. A block is that token, repeated."""

    def __init__(self) -> None:
        self._unused = itertools.count()
        self._tokens: dict[Hashable, int] = collections.defaultdict(self._unused.__next__)

    def prompt(self, request: TraceRequest) -> Tokens:
        tokens = [self._tokens[block.name] for block in request.blocks]
        lengths = [block.tokens for block in request.blocks]
        unique = request.prompt_tokens - sum(lengths)
        return frozen_ints(np.repeat(np.array([*tokens, next(self._unused)], np.int32), [*lengths, unique]))

    def output_token(self, request: TraceRequest) -> int:
        """An output with no name is in no prompt, so it can never be a hit."""
        return next(self._unused) if request.output_name is None else self._tokens[request.output_name]


def _is_block(block: object) -> bool:
    return isinstance(block, Block) and is_integer(block.tokens) and block.tokens >= 0
