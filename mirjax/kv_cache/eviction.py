"""Eviction orders other than least recently used."""

import math
import numbers
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mirjax.types.errors import InvalidArgumentError


class PageFacts(NamedTuple):
    """What `EngineConfig.eviction` is told of a cached page or checkpoint when it is used or given back.

    Attributes:
        last_used: The time of that on its pool's clock, which ticks for each page that is used or given back.
        reuses: How many times a request has taken it from the cache.
        depth: The pages before it in its prefix, or in its encoder's output.
    """

    last_used: int
    reuses: int
    depth: int


EvictionOrder = Callable[[PageFacts], float]


def order_of(eviction: str | EvictionOrder) -> EvictionOrder | None:
    """The function that a config's `eviction` stands for, or None for `lru`, which needs no facts."""
    if not isinstance(eviction, str):
        return eviction
    return _least_frequently_used if eviction == "lfu" else None


def rank(order: EvictionOrder, facts: PageFacts) -> float:
    """Calls the user's function, and checks that it gave a number that sorts. NaN would lose pages in the queue."""
    try:
        answer = order(facts)
        value = float(answer) if isinstance(answer, numbers.Real | np.bool_) else math.nan
    except Exception as error:
        raise InvalidArgumentError(f"eviction must give a number, but for {facts} it raised {error!r}") from error
    if math.isnan(value):
        raise InvalidArgumentError(f"eviction must give a number, but for {facts} it gave {answer!r:.80}")
    return value


def _least_frequently_used(page: PageFacts) -> float:
    return page.reuses
