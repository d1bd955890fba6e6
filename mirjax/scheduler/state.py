"""All that the scheduler knows, as one immutable pytree of scalars and read-only arrays."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from rpds import HashTrieMap

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.coordinator import KVCacheState
from mirjax.persistent import SortedMap
from mirjax.scheduler.requests import RequestState
from mirjax.scheduler.slots import Ints, SlotTable
from mirjax.types import html
from mirjax.types.request import frozen_ints

_FIRST_PATIENCE = 32
_BACK_OFF = 4
# After so many doublings, any limit is past any budget.
_MOST_DOUBLINGS = 32


class Counters(NamedTuple):
    """Totals since the start. Prompts and hits count at first admission."""

    steps: int = 0
    failed_steps: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    prompt_tokens: int = 0
    preemptions: int = 0
    restored_checkpoints: int = 0
    replays: int = 0
    drafts: int = 0
    accepted_drafts: int = 0
    encodings: int = 0
    encoded_rows: int = 0
    handovers: int = 0
    failed_handovers: int = 0
    weights_version: int = 0
    completed: int = 0
    failed: int = 0
    hits: HashTrieMap[str, int] = HashTrieMap()
    hit_tokens: HashTrieMap[str, int] = HashTrieMap()


class StepLimit(NamedTuple):
    """The cap on a step after one ran out of memory: `tokens` from step `since`, doubling every `patience` steps."""

    tokens: int
    since: int
    patience: int

    def at(self, step: int) -> int:
        return self.tokens << min((step - self.since) // self.patience, _MOST_DOUBLINGS)

    @staticmethod
    def lowered(limit: StepLimit | None, tokens: int, step: int) -> StepLimit:
        """The limit after a failure. If growing brought that on, it grows more slowly, so that failures become rare."""
        doublings = _MOST_DOUBLINGS if limit is None else (step - limit.since) // limit.patience
        if limit is None or doublings >= _MOST_DOUBLINGS:
            return StepLimit(tokens, step, _FIRST_PATIENCE)
        return StepLimit(tokens, step, limit.patience * _BACK_OFF if doublings else limit.patience)


class Requests(Mapping[int, RequestState]):
    """Every request of a state, by id. That of a running one is built from its slot when it is first read."""

    def __init__(self, state: SchedulerState) -> None:
        self._waiting, self._slot_of, self._slots = state.waiting, state.slot_of, state.slots
        self._built: dict[int, RequestState] = {}

    def __getitem__(self, request_id: int) -> RequestState:
        if (slot := self._slot_of.get(request_id)) is None:
            return self._waiting[request_id]
        if slot not in self._built:
            self._built[slot] = self._slots.read(slot)
        return self._built[slot]

    def __contains__(self, request_id: object) -> bool:
        return request_id in self._slot_of or request_id in self._waiting

    def __iter__(self) -> Iterator[int]:
        return itertools.chain(self._slot_of, self._waiting)

    def __len__(self) -> int:
        return len(self._slot_of) + len(self._waiting)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SchedulerState:
    """The scheduler between two calls. Requests that have ended leave it, so its size follows the work in hand.

    Attributes:
        slots: The requests that have a slot. `slot_of` finds one by id, and `order` lists the slots by admission.
        waiting: All other requests, by id. The fields below only name them.
        queue: Those that wait for admission, by rank and id.
        arrivals: The same, by id alone.
        holding: Those in the queue that kept pages through a partial preemption.
        preempted: How many in the queue have run before.
        deadlines: The requests with a timeout, by deadline and id.
        turns: Each conversation's requests by id; all but the first are blocked.
        passed_over: The longest waiter, and the number of steps in which later arrivals ran instead.
    """

    cache: KVCacheState
    slots: SlotTable
    slot_of: HashTrieMap[int, int] = dataclasses.field(default_factory=HashTrieMap)
    order: Ints = dataclasses.field(default_factory=lambda: frozen_ints((), dtype=np.int64))
    waiting: HashTrieMap[int, RequestState] = dataclasses.field(default_factory=HashTrieMap)
    queue: SortedMap[tuple[float, int], int] = dataclasses.field(default_factory=SortedMap)
    arrivals: SortedMap[int, int] = dataclasses.field(default_factory=SortedMap)
    holding: tuple[int, ...] = ()
    preempted: int = 0
    deadlines: SortedMap[tuple[float, int], int] = dataclasses.field(default_factory=SortedMap)
    turns: HashTrieMap[str, SortedMap[int, int]] = dataclasses.field(default_factory=HashTrieMap)
    passed_over: tuple[int, int] = (-1, 0)
    counters: Counters = dataclasses.field(default_factory=Counters)
    step_limit: StepLimit | None = None

    @functools.cached_property
    def requests(self) -> Requests:
        """Every request's `RequestState`, by id."""
        return Requests(self)

    @functools.cached_property
    def running(self) -> tuple[int, ...]:
        """The ids of the requests that have a slot, in the order of admission."""
        return tuple(self.slots.request_id[self.order].tolist())

    @property
    def busy(self) -> bool:
        return bool(self.slot_of or self.waiting)

    def __repr__(self) -> str:
        return (
            f"SchedulerState(step={self.counters.steps}, running={list(self.running)}, "
            f"waiting={len(self.waiting)}, pages_available={self.cache.pools[0].available})"
        )

    def _repr_html_(self) -> str:
        pools = [
            (index, len(pool.ref_counts), len(pool.evictable), pool.free.size, len(pool.host_evictable) or None)
            for index, pool in enumerate(self.cache.pools)
        ]
        blocked = (key for _, turns in sorted(self.turns.items()) for key in itertools.islice(turns.values(), 1, None))
        shown = itertools.islice(itertools.chain(self.running, self.queue.values(), blocked), html.MOST_ROWS)
        rows = [
            (
                *(state.id, state.activity, len(state.request.prompt), len(state.tokens) - len(state.request.prompt)),
                *(state.table.num_computed_tokens, len(state.table.pages), state.history.preemptions or None),
                state.request.context_key,
            )
            for state in map(self.requests.__getitem__, shown)
        ]
        columns = "request", "phase", "prompt", "output", "computed", "pages", "preemptions", "conversation"
        steps, requests = html.counted(self.counters.steps, "step"), html.counted(len(self.requests), "request")
        return html.card(
            f"SchedulerState after {steps}: {requests}",
            html.table(columns, rows, len(self.requests)),
            html.table(("pool", "pages held", "cached", "free", "on host"), pools),
        )


def initial_state(config: ResolvedConfig, fingerprint: bytes = b"") -> SchedulerState:
    """An idle scheduler. `fingerprint` stands for the weights, and enters every prefix key."""
    # A record is brought up to date at each page boundary, which one step may pass by its lookahead.
    slots = SlotTable.empty(config.max_num_seqs, config.page_size + config.lookahead)
    return SchedulerState(KVCacheState.empty(config, fingerprint), slots.freeze())
