"""Chooses a request's replica: its conversation's or its parent's, or else the cheapest by `config.routing`.

Loads are counted in tokens. A decode reads its whole context at every step, so a request weighs all of its tokens for
as long as it stays, cached or not.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from rpds import HashTrieMap

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.coordinator import KVCacheCoordinator
from mirjax.scheduler.requests import RequestState
from mirjax.scheduler.state import SchedulerState
from mirjax.types.request import Request, Role

# A token that need not be computed is worth this much load. So a replica takes at most this many equal prompts more
# than one that lacks them.
_PREFIX_WORTH = 8
# `max_tokens` is often only a ceiling, and one far above the prompt would drown every prefix.
_LIKELY_OUTPUT = 256
# Past work fades over about this many requests for each replica.
_MEMORY = 16


class Stay(NamedTuple):
    """What a request adds to its replica's `Load`: its tokens, and the keys of its root and its prompt's pages."""

    tokens: int
    keys: tuple[bytes, ...]


class Load(NamedTuple):
    """What a replica has been sent.

    Attributes:
        tokens: Those of the requests in it.
        keys: How many of those requests have each key. Their pages are cached, or soon will be.
        past: The tokens that it computed for requests that ended lately. It spreads traffic too light to queue.
    """

    tokens: int = 0
    keys: HashTrieMap[bytes, int] = HashTrieMap()
    past: int = 0

    def changed(self, stay: Stay, by: int) -> Load:
        keys = self.keys
        for key in stay.keys:
            keys = keys.insert(key, count) if (count := keys.get(key, 0) + by) else keys.remove(key)
        return Load(self.tokens + by * stay.tokens, keys, self.past)


class Routes(NamedTuple):
    """What the router remembers, which follows the requests in hand. Of those that ended, it asks the caches.

    Attributes:
        stays: By the request's id.
        turn: The replica that wins the next tie.
    """

    loads: tuple[Load, ...]
    stays: HashTrieMap[int, Stay] = HashTrieMap()
    turn: int = 0

    @staticmethod
    def empty(config: ResolvedConfig) -> Routes:
        return Routes((Load(),) * config.data_parallel_size)


def route(
    config: ResolvedConfig, routes: Routes, states: Sequence[SchedulerState], request: Request
) -> tuple[Routes, int]:
    """The replica for a request, which counts as load there until `leave`."""
    new = RequestState(request, request.prompt, states[0].cache.new_table(config, request), limit=0, rank=0)
    stay, count = _stay(config, new), len(states)
    turn, chosen = routes.turn, _home(states, new.table.context_key)
    if chosen is None and request.parent is not None:
        chosen = _parents_home(config, states, new)
    if chosen is None:
        chosen = min(
            ((turn + step) % count for step in range(count)),
            key=lambda at: (_full(config, states[at]), _cost(config, states[at], routes.loads[at], new, stay.keys)),
        )
        turn = (chosen + 1) % count
    loads = tuple(load.changed(stay, 1) if at == chosen else load for at, load in enumerate(routes.loads))
    return Routes(loads, routes.stays.insert(request.id, stay), turn), chosen


def leave(config: ResolvedConfig, routes: Routes, replica: int, ended: RequestState) -> Routes:
    """A request that was routed has ended."""
    loads = list(routes.loads)
    loads[replica] = loads[replica].changed(routes.stays[ended.id], -1)
    if ended.history.admitted_at is not None:
        span = _MEMORY * len(loads)
        loads = [load._replace(past=load.past * (span - 1) // span) for load in loads]
        computed = max(ended.scored - ended.history.cached_tokens, 0) + ended.request.source_length
        loads[replica] = loads[replica]._replace(past=loads[replica].past + computed)
    return Routes(tuple(loads), routes.stays.remove(ended.id), routes.turn)


def _stay(config: ResolvedConfig, new: RequestState) -> Stay:
    request = new.request
    keys: tuple[bytes, ...] = ()
    # A prompt that is too long will be refused, and is not worth reading.
    if config.routing == "affinity" and len(new.tokens) <= config.max_length:
        tokens = new.table.salted(new.tokens)
        keys = (*new.table.keys, *new.table.hash_pages(tokens, len(tokens), config.page_size)[1])
    decodes = request.samples and request.role is not Role.PREFILL
    output = min(request.params.max_tokens or _LIKELY_OUTPUT, _LIKELY_OUTPUT) if decodes else 1
    return Stay(len(new.tokens) + request.source_length + output, keys)


def _home(states: Sequence[SchedulerState], context_key: str | None) -> int | None:
    """The replica that has a turn of the conversation, or keeps its pages. There is never more than one."""
    if context_key is None:
        return None
    homes = (at for at, state in enumerate(states) if context_key in state.turns or state.cache.keeps(context_key))
    return next(homes, None)


def _parents_home(config: ResolvedConfig, states: Sequence[SchedulerState], fork: RequestState) -> int | None:
    """The replica on which a fork's parent runs, or else the one that has cached most of the fork, if any has some."""
    for at, state in enumerate(states):
        if fork.request.parent in state.slot_of:
            return at
    cached = [KVCacheCoordinator(config, state.cache).seen(fork.lookup) for state in states]
    return cached.index(max(cached)) if any(cached) else None


def _full(config: ResolvedConfig, state: SchedulerState) -> bool:
    return config.max_waiting is not None and len(state.waiting) >= config.max_waiting


def _cost(config: ResolvedConfig, state: SchedulerState, load: Load, new: RequestState, keys: tuple[bytes, ...]) -> int:
    if config.routing != "affinity":
        return load.tokens if config.routing == "least_loaded" else 0
    prefix = 0
    if shared := sum(1 for _ in itertools.takewhile(load.keys.__contains__, keys)):
        # The root stands for the source that an encoder reads.
        prefix = new.request.source_length + min((shared - 1) * config.page_size, new.lookup.usable)
    if keys:
        prefix = max(prefix, KVCacheCoordinator(config, state.cache).seen(new.lookup))
    return load.tokens + load.past - _PREFIX_WORTH * prefix
