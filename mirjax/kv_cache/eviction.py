"""An order of eviction other than the least recently used, and the facts that it needs. Only such a pool keeps them."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from rpds import HashTrieMap

from mirjax.config import EngineConfig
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


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Order:
    """The user's function, which is no leaf of the state."""

    function: Callable[[PageFacts], float]

    def rank(self, facts: PageFacts) -> float:
        """Always a float that sorts, since one that did not would lose pages in the line."""
        try:
            answer = self.function(facts)
            rank = float(answer) if isinstance(answer, numbers.Real | np.bool_) else math.nan
        except Exception as error:
            raise InvalidArgumentError(f"eviction must give a number, but for {facts} it raised {error!r}") from error
        if math.isnan(rank):
            raise InvalidArgumentError(f"eviction must give a number, but for {facts} it gave {answer!r:.80}")
        return rank


def _least_frequently_used(page: PageFacts) -> float:
    return page.reuses


class Ranking(NamedTuple):
    """`facts` has the reuses and depth of every page in the index. Listing a page overwrites any stale entry."""

    order: Order
    facts: HashTrieMap[int, tuple[int, int]] = HashTrieMap()

    @staticmethod
    def of(config: EngineConfig) -> Ranking | None:
        if config.eviction == "lru":
            return None
        return Ranking(Order(_least_frequently_used if config.eviction == "lfu" else config.eviction))

    def rank(self, page: int, last_used: int) -> float:
        return self.order.rank(PageFacts(last_used, *self.facts[page]))

    def listed(self, page: int, depth: int, earlier: int | None) -> Ranking:
        """A page takes over the reuses of an `earlier` one that had its contents, or their start."""
        return self.put(page, (0 if earlier is None else self.facts[earlier][0], depth))

    def reused(self, page: int) -> Ranking:
        reuses, depth = self.facts[page]
        return self.put(page, (reuses + 1, depth))

    def put(self, page: int, facts: tuple[int, int]) -> Ranking:
        return Ranking(self.order, self.facts.insert(page, facts))
