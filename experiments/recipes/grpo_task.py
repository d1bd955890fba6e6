"""The task of `grpo.py`: complete `min(72, 23) =`. To train on your own, replace this file."""

import itertools
import random
import re
from collections.abc import Sequence
from typing import NamedTuple

_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class Problem(NamedTuple):
    first: int
    second: int

    @property
    def prompt(self) -> str:
        return f"min({self.first}, {self.second}) ="


def split(held_out_pairs: int) -> tuple[list[Problem], list[Problem]]:
    """The training and the held-out problems, which share no pair of numbers and are the same in every run.

    Each pair comes in both orders, so a model that always copies the same position scores exactly one half.
    """
    pairs = list(itertools.combinations(range(10, 100), 2))
    if not 0 < held_out_pairs < len(pairs):
        raise ValueError(f"held_out_pairs must be from 1 to {len(pairs) - 1}, but is {held_out_pairs}")
    random.Random(0).shuffle(pairs)
    problems = [Problem(*order) for pair in pairs for order in (pair, pair[::-1])]
    return problems[2 * held_out_pairs :], problems[: 2 * held_out_pairs]


def reward(problem: Problem, text: str) -> float:
    """1 if the first number in the text is the answer, whatever is around it, and otherwise 0."""
    return float(_first_number(text) == min(problem))


def metrics(problems: Sequence[Problem], texts: Sequence[str]) -> dict[str, float]:
    """`accuracy`, and `copied`: the share of answers that are either of the two numbers, right or wrong."""
    answers = list(zip(problems, texts, strict=True))
    return {
        "accuracy": sum(reward(problem, text) for problem, text in answers) / len(answers),
        "copied": sum(_first_number(text) in problem for problem, text in answers) / len(answers),
    }


def _first_number(text: str) -> float | None:
    match = _NUMBER.search(text)
    return float(match[0]) if match else None
