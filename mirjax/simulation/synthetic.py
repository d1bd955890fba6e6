"""Workloads drawn from a seed."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from mirjax.simulation.workload import Block, TraceRequest
from mirjax.types.checks import Checks


@dataclasses.dataclass(frozen=True)
class Uniform:
    """Lengths drawn uniformly from `least` to `most`, inclusive."""

    least: int
    most: int

    def __post_init__(self) -> None:
        Checks(self).integer("least", 1)
        Checks(self).integer("most", self.least)

    def draw(self, random: np.random.Generator) -> int:
        return int(random.integers(self.least, self.most, endpoint=True))


@dataclasses.dataclass(frozen=True)
class LogNormal:
    """Lengths with a long tail, cut at `most`. Their logarithm has the standard deviation `sigma`."""

    median: int
    sigma: float = 0.8
    most: int | None = None

    def __post_init__(self) -> None:
        Checks(self).integer("median", 1)
        Checks(self).number("sigma", 0, 10)
        Checks(self).integer("most", self.median, optional=True)

    def draw(self, random: np.random.Generator) -> int:
        length = max(round(random.lognormal(math.log(self.median), self.sigma)), 1)
        return min(length, self.most or length)


Length = int | Uniform | LogNormal


@dataclasses.dataclass(frozen=True, kw_only=True)
class Synthetic:
    """A synthetic workload: an iterable of requests, the same each time.

    Changing the rate or the prefixes does not change the lengths.

    Attributes:
        count: The number of requests, each turn counted.
        rate: Mean requests a second; conversations start as a Poisson process. None starts all at once.
        prompt_tokens: The new tokens in each prompt, after the prefix and any earlier turns.
        prefix_tokens: Each conversation starts with one of `prefixes` shared prefixes of this length.
        turns: Requests in a conversation. A turn's prompt holds the earlier prompts and their outputs.
        turn_gap_s: The mean time from a turn's arrival to the next one's, exponentially distributed.
    """

    count: int = 1000
    rate: float | None = 10.0
    prompt_tokens: Length = LogNormal(512, most=4096)
    output_tokens: Length = LogNormal(128, most=1024)
    prefix_tokens: int = 0
    prefixes: int = 1
    turns: int = 1
    turn_gap_s: float = 10.0
    seed: int = 0

    def __post_init__(self) -> None:
        check = Checks(self)
        for name in ("count", "prefixes", "turns"):
            check.integer(name, 1)
        for name in ("prefix_tokens", "seed"):
            check.integer(name, 0)
        for name in ("prompt_tokens", "output_tokens"):
            if not isinstance(getattr(self, name), Uniform | LogNormal):
                check.integer(name, 1)
        check.number("rate", 0, above=True, optional=True)
        check.number("turn_gap_s", 0)

    def __iter__(self) -> Iterator[TraceRequest]:
        return iter(
            sorted(itertools.islice(self._by_conversation(), self.count), key=lambda request: request.arrival_s)
        )

    def _by_conversation(self) -> Iterator[TraceRequest]:
        starts, gaps, choices, prompts, outputs = np.random.default_rng(self.seed).spawn(5)
        start = 0.0
        for conversation in itertools.count():
            # The seed is in the names, so that workloads of two seeds can be mixed and share nothing.
            key = f"{self.seed}/{conversation}"
            arrival, blocks = start, [Block((self.seed, int(choices.integers(self.prefixes))), self.prefix_tokens)]
            for turn in range(self.turns):
                blocks.append(Block((key, turn, "prompt"), _draw(self.prompt_tokens, prompts)))
                output = Block((key, turn, "output"), _draw(self.output_tokens, outputs))
                length = sum(block.tokens for block in blocks)
                yield TraceRequest(arrival, length, output.tokens, blocks, output.name, key if self.turns > 1 else None)
                blocks.append(output)
                arrival += gaps.exponential(self.turn_gap_s)
            start += starts.exponential(self.turns / self.rate) if self.rate else 0.0


def _draw(length: Length, random: np.random.Generator) -> int:
    return length if isinstance(length, int) else length.draw(random)
