"""`Edit` builds the next `SchedulerState`. It moves requests between phases, and keeps queues and pages in step."""

import copy
import functools

import numpy as np

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.block_table import BlockTable
from mirjax.kv_cache.coordinator import KVCacheCoordinator, Need
from mirjax.persistent import SortedMap
from mirjax.scheduler.plan import Decoded, Event, Events
from mirjax.scheduler.policies import policy_of
from mirjax.scheduler.requests import Phase, RequestState
from mirjax.scheduler.slots import Flags, Ints, SlotTable
from mirjax.scheduler.state import SchedulerState
from mirjax.types.request import Outcome, frozen_ints


class Edit:
    """The working copy of a state within one pure function. It has the attributes of `SchedulerState`.

    `slots` and `cache` are copied when they are first used. Every other attribute is immutable, and is only rebound.
    Only an edit that `adds_tokens` may write the slots' recent tokens.

    Attributes:
        victims: The running requests that this edit has preempted.
    """

    def __init__(self, config: ResolvedConfig, state: SchedulerState, *, adds_tokens: bool = False) -> None:
        self.config, self.policy, self.max_tokens = config, policy_of(config), state.cache.max_tokens
        self.events: list[Event] = []
        self.victims: tuple[RequestState, ...] = ()
        self._slots, self._cache, self._adds_tokens = state.slots, state.cache, adds_tokens
        self.slot_of, self.order, self.waiting = state.slot_of, state.order, state.waiting
        self.queue, self.arrivals, self.deadlines = state.queue, state.arrivals, state.deadlines
        self.holding, self.preempted, self.turns = state.holding, state.preempted, state.turns
        self.passed_over, self.counters, self.step_limit = state.passed_over, state.counters, state.step_limit

    @functools.cached_property
    def slots(self) -> SlotTable:
        return self._slots.copy(with_tokens=self._adds_tokens)

    @functools.cached_property
    def cache(self) -> KVCacheCoordinator:
        return KVCacheCoordinator(self.config, self._cache)

    def state(self) -> SchedulerState:
        """The new state. The edit's arrays are read-only from here on."""
        return SchedulerState(
            self.cache.state() if "cache" in vars(self) else self._cache,
            self.slots.freeze() if "slots" in vars(self) else self._slots,
            *(self.slot_of, self.order, self.waiting, self.queue, self.arrivals, self.holding, self.preempted),
            *(self.deadlines, self.turns, self.passed_over, self.counters, self.step_limit),
        )

    def result(self, decoded: tuple[Ints, Ints] | None = None) -> tuple[SchedulerState, Events]:
        """The new state and its events. `decoded` has the slots of the decodes that go on, and their token counts."""
        state = self.state()
        return state, Events(tuple(self.events), (Decoded(state.slots, *decoded),) if decoded else ())

    def trial(self) -> "Edit":
        """A copy that can be thrown away, or given to `adopt`."""
        other = copy.copy(self)
        other.slots, other.cache = self.slots.copy(), KVCacheCoordinator(self.config, self.cache.state())
        other.events = self.events.copy()
        return other

    def adopt(self, trial: "Edit") -> None:
        vars(self).update(vars(trial))

    def count(self, **increments: int) -> None:
        totals = {name: getattr(self.counters, name) + more for name, more in increments.items()}
        self.counters = self.counters._replace(**totals)

    # Reading and writing requests.

    def __contains__(self, request_id: int) -> bool:
        return request_id in self.slot_of or request_id in self.waiting

    def get(self, request_id: int) -> RequestState:
        slot = self.slot_of.get(request_id)
        return self.waiting[request_id] if slot is None else self.slots.read(slot)

    def where(self, flags: Flags) -> Ints:
        """The occupied slots whose flag is set, in the order of admission."""
        return self.order[flags[self.order]]

    def read_where(self, flags: Flags) -> list[RequestState]:
        return list(map(self.slots.read, self.where(flags).tolist()))

    def handing_over(self) -> list[RequestState]:
        """The requests that hold a slot while another engine fills or pulls their pages."""
        return self.read_where(~(self.slots.running | self.slots.ended))

    def store(self, state: RequestState) -> RequestState:
        """Replaces a request that stays in its slot, or stays without one."""
        if state.slot < 0:
            self.waiting = self.waiting.insert(state.id, state)
        else:
            self.slots.write(state.slot, state)
            self.store_record(state)
        return state

    def store_record(self, record: RequestState) -> None:
        """Gives a slot its current tokens and block table, and leaves its counters alone."""
        slots, slot, table, size = self.slots, record.slot, record.table, self.config.page_size
        slots.write_record(slot, record)
        slots.room[slot], slots.horizon[slot] = self.cache.bounds(table)
        # Every kind of cache acts only at page boundaries: it caches a page, slides a window or takes a checkpoint.
        slots.next_event[slot] = min((table.num_computed_tokens // size + 1) * size, record.limit - 1, self.max_tokens)

    def store_table(self, slot: int, table: BlockTable) -> None:
        """Gives a running request more pages, or a further horizon."""
        slots = self.slots
        slots.records[slot] = slots.records[slot]._replace(table=table)  # type: ignore[index]
        slots.room[slot], slots.horizon[slot] = self.cache.bounds(table)

    def try_grow(self, slots: list[int], tokens: list[int]) -> bool:
        """Gives these running requests the pages for so many positions each, or returns False if not all fit."""
        if not slots:
            return True
        tables = [self.slots.records[slot].table for slot in slots]
        if not self.cache.fits(self.cache.need_to_grow(tables, tokens)):
            return False
        for slot, grown in zip(slots, self.cache.grow(tables, tokens), strict=True):
            self.store_table(slot, grown)
        return True

    # Moving requests between phases.

    def arrive(self, state: RequestState) -> None:
        """Queues a new request, or blocks it behind its conversation's earlier turns."""
        if state.request.deadline is not None:
            self.deadlines = self.deadlines.insert((state.request.deadline, state.id), state.id)
        if (key := state.table.context_key) is not None:
            self.turns = self.turns.insert(key, self.turns.get(key, SortedMap()).insert(state.id, state.id))
            if len(self.turns[key]) > 1:
                self.store(state._replace(phase=Phase.BLOCKED))
                return
        self._enqueue(state)

    def start(self, state: RequestState) -> RequestState:
        """Gives the first free slot to a waiting request whose pages are allocated."""
        self._dequeue(state)
        slot = self.slots.records.index(None)
        self.waiting, self.slot_of = self.waiting.remove(state.id), self.slot_of.insert(state.id, slot)
        self.order = frozen_ints(self.order, [slot], dtype=np.int64)
        scheduled, step = state.table.num_computed_tokens, self.counters.steps
        return self.store(
            state._replace(phase=Phase.RUNNING, slot=slot, num_scheduled_tokens=scheduled, last_step=step)
        )

    def enter(self, state: RequestState, phase: Phase, lease: float | None = None) -> RequestState:
        """Moves a request that has a slot into disaggregated prefill or out of it, and reports that."""
        state = self.store(state._replace(phase=phase, lease=lease, last_step=self.counters.steps))
        self.events.append(Event(state))
        return state

    def preempt(self, state: RequestState, wanted: Need | None = None) -> None:
        """Takes a request's slot and its pages. Partial preemption takes only the pages that `wanted` lacks."""
        if state.phase is Phase.RUNNING:
            self.victims += (state,)
            self.count(preemptions=1)
            state = state._replace(history=state.history._replace(preemptions=state.history.preemptions + 1))
        if self.config.preemption == "partial":
            table = self.cache.shrink(state.table, state.tokens, wanted)
        else:
            table = self.cache.release(state.table, state.tokens)
        self.requeue(state._replace(table=table))

    def requeue(self, state: RequestState) -> None:
        """Puts a request that has run back in the queue, with what its table holds of the current weights."""
        self._dequeue(state)
        self._vacate(state)
        if state.history.stale:
            # What is left of its pages is from older weights, and its table has no keys to find newer ones by.
            self.cache.release(state.table, state.tokens)
            history = state.history.recomputed(state.output_length)
            state = state._replace(table=self.cache.new_table(state.request), history=history)
        unscheduled = {"num_scheduled_tokens": 0, "num_pending_tokens": 0, "in_flight": 0, "checking_drafts": False}
        self._enqueue(state._replace(phase=Phase.PREEMPTED, slot=-1, lease=None, **unscheduled))  # type: ignore[arg-type]

    def finish(self, state: RequestState, outcome: Outcome, tokens: tuple[int, ...] = ()) -> None:
        """Gives a request its final status, and reports it with its last `tokens`."""
        self._dequeue(state)
        if state.request.deadline is not None:
            self.deadlines = self.deadlines.remove((state.request.deadline, state.id))
        self.retire(self.report_end(state, outcome, tokens))

    def report_end(self, state: RequestState, outcome: Outcome, tokens: tuple[int, ...] = ()) -> RequestState:
        history = state.history._replace(weights_version=self.counters.weights_version)
        state = state._replace(phase=Phase.ENDED, outcome=outcome, history=history)
        self.count(completed=outcome.code is None, failed=outcome.code is not None)
        self.events.append(Event(state, tokens))
        return state

    def retire(self, state: RequestState) -> None:
        """Removes an ended request and frees its pages, unless a plan in flight still uses them."""
        if state.in_flight:
            self.store(state)
            return
        self.cache.release(state.table, state.tokens)
        self.waiting = self.waiting.discard(state.id)
        self._vacate(state)
        if (key := state.table.context_key) is not None:
            turns = self.turns[key].remove(state.id)
            self.turns = self.turns.insert(key, turns) if turns else self.turns.remove(key)
            if turns and (following := self.get(turns.first()[0])).phase is Phase.BLOCKED:
                self._enqueue(following._replace(phase=Phase.WAITING))

    def _vacate(self, state: RequestState) -> None:
        if state.slot >= 0:
            self.slots.clear(state.slot)
            self.slot_of = self.slot_of.remove(state.id)
            self.order = frozen_ints(self.order[self.order != state.slot], dtype=np.int64)

    def _enqueue(self, state: RequestState) -> None:
        self.store(state)
        self.queue = self.queue.insert((state.rank, state.id), state.id)
        self.arrivals = self.arrivals.insert(state.id, state.id)
        self.preempted += state.phase is Phase.PREEMPTED
        if len(state.table.pages):
            self.holding += (state.id,)

    def _dequeue(self, state: RequestState) -> None:
        if state.phase in (Phase.WAITING, Phase.PREEMPTED):
            self.queue = self.queue.remove((state.rank, state.id))
            self.arrivals = self.arrivals.remove(state.id)
            self.preempted -= state.phase is Phase.PREEMPTED
            self.holding = tuple(other for other in self.holding if other != state.id)
