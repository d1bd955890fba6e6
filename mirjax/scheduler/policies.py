"""Policies order admission, pick victims and split a step's budget.

The scheduler keeps the guarantees. Whatever a policy answers, no request starves and no limit is passed.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from mirjax.config import EngineConfig
from mirjax.scheduler.requests import RequestState
from mirjax.types.request import Request


class Policy:
    """`balanced`: first come, first served, in mixed batches. Subclass it, and keep the methods pure.

    Attributes:
        overtakes: How many waiters that do not fit may be passed in one step.
    """

    overtakes = 0

    def rank(self, request: Request) -> float:
        """Orders the queue, lowest first and then by arrival. It is asked once, at submission."""
        return 0

    def order_admission(
        self, waiting: Iterator[RequestState], prefill_tokens: Callable[[RequestState], int]
    ) -> Iterable[RequestState]:
        """Reorders the front of the queue in each step. `prefill_tokens` counts what the cache does not hold."""
        return waiting

    def order_victims(self, requests: Sequence[RequestState]) -> Iterable[RequestState]:
        """The first is the first to lose its pages. One answer serves for all that a step preempts."""
        return sorted(requests, key=lambda state: (state.rank, state.id), reverse=True)

    def split_budget(self, budget: int, decode: int, prefill: int) -> tuple[int, int]:
        """The most tokens for decodes and for prefill, when they ask for `decode` and `prefill`."""
        return decode, budget - decode


class Latency(Policy):
    """Decodes first. While any runs, prefill gets an eighth of the budget, so that every step is short."""

    def split_budget(self, budget: int, decode: int, prefill: int) -> tuple[int, int]:
        return decode, min(budget - decode, max(budget // 8, 1)) if decode else budget


class Throughput(Policy):
    """Fills the batch soonest: prefill has first call on the budget, and requests that fit pass those that do not."""

    overtakes = 16

    def split_budget(self, budget: int, decode: int, prefill: int) -> tuple[int, int]:
        return budget - min(prefill, budget), budget


class PrefillFirst(Policy):
    """A step is all prefill while there is any, and otherwise all decode."""

    def split_budget(self, budget: int, decode: int, prefill: int) -> tuple[int, int]:
        return (0, budget) if prefill else (budget, 0)


class Priority(Policy):
    """The lowest `Prompt.priority` number is admitted first and preempted last."""

    def rank(self, request: Request) -> float:
        return request.priority


class CacheAware(Policy):
    """Of the first 64 waiters, the one with the least to prefill goes first."""

    def order_admission(
        self, waiting: Iterator[RequestState], prefill_tokens: Callable[[RequestState], int]
    ) -> Iterable[RequestState]:
        return itertools.chain(sorted(itertools.islice(waiting, 64), key=prefill_tokens), waiting)


_BY_NAME = {
    "balanced": Policy(),
    "latency": Latency(),
    "throughput": Throughput(),
    "prefill_first": PrefillFirst(),
    "priority": Priority(),
    "cache_aware": CacheAware(),
}


def policy_of(config: EngineConfig) -> Policy:
    return _BY_NAME[config.policy] if isinstance(config.policy, str) else config.policy
