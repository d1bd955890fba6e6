"""The moves of a request from phase to phase, which keep the state's queues and pages in agreement."""

import operator
from collections.abc import Iterator

from rpds import List

from mirjax.cache.interface import Need
from mirjax.config import ResolvedConfig
from mirjax.persistent import SortedMap
from mirjax.request import Outcome
from mirjax.scheduler.plan import Event
from mirjax.scheduler.policies import policy_of
from mirjax.scheduler.state import Phase, RequestState, SchedulerState

_STATE_FIELDS = operator.attrgetter(*SchedulerState.__dataclass_fields__)


class Edit:
    """The next state, while one pure function builds it.

    Only these attributes are rebound; every value in them is immutable. So starting an edit copies nothing,
    and a shallow copy of one is a trial that can be thrown away.
    """

    def __init__(self, config: ResolvedConfig, state: SchedulerState) -> None:
        self.config, self.policy = config, policy_of(config)
        self._latest_events: List[Event] = List()
        self.victims: tuple[RequestState, ...] = ()
        self.cache, self.requests, self.running = state.cache, state.requests, state.running
        self.queue, self.arrivals, self.deadlines = state.queue, state.arrivals, state.deadlines
        self.holding, self.preempted, self.turns = state.holding, state.preempted, state.turns
        self.passed_over, self.counters = state.passed_over, state.counters

    def state(self) -> SchedulerState:
        return SchedulerState(*_STATE_FIELDS(self))

    @property
    def events(self) -> tuple[Event, ...]:
        return tuple(self._latest_events)[::-1]

    def report(self, state: RequestState, tokens: tuple[int, ...]) -> None:
        self._latest_events = self._latest_events.push_front(Event(state, tokens))

    def each_running(self) -> Iterator[RequestState]:
        """Those that hold a slot and have not ended, each as it is when its turn comes."""
        for request_id in self.running:
            state = self.requests[request_id]
            if state.phase is Phase.RUNNING:
                yield state

    def each_handing_over(self) -> list[RequestState]:
        return [state for request_id in self.running if (state := self.requests[request_id]).handing_over]

    def store(self, state: RequestState) -> RequestState:
        self.requests = self.requests.insert(state.request.id, state)
        return state

    def count(self, **increments: int) -> None:
        totals = {name: getattr(self.counters, name) + more for name, more in increments.items()}
        self.counters = self.counters._replace(**totals)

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

    def start(self, state: RequestState) -> None:
        """Gives a slot to a waiter whose pages are allocated."""
        self._dequeue(state)
        taken = {self.requests[request_id].slot for request_id in self.running}
        slot = next(slot for slot in range(len(taken) + 1) if slot not in taken)
        self.running += (state.id,)
        self.store(
            state._replace(phase=Phase.RUNNING, slot=slot, planned=state.table.written, last_step=self.counters.steps)
        )

    def enter(self, state: RequestState, phase: Phase, lease: float | None = None) -> RequestState:
        """Moves a request that has a slot into a hand-over or out of one, and says so."""
        state = self.store(state._replace(phase=phase, lease=lease, last_step=self.counters.steps))
        self.report(state, ())
        return state

    def grow(self, state: RequestState, tokens: int) -> RequestState:
        self.cache, table = self.cache.allocate(state.table, tokens)
        return self.store(state._replace(table=table))

    def preempt(self, state: RequestState, wanted: Need) -> None:
        """Takes a request's slot, and its pages: all, or under partial preemption until `wanted` fits."""
        if state.phase is Phase.RUNNING:
            self.victims += (state,)
            self.count(preemptions=1)
            state = state._replace(history=state.history._replace(preemptions=state.history.preemptions + 1))
        if self.config.preemption == "partial":
            self.cache, table = self.cache.shrink(state.table, state.tokens, wanted)
        else:
            self.cache, table = self.cache.release(state.table, state.tokens)
        self.requeue(state._replace(table=table))

    def requeue(self, state: RequestState) -> None:
        """Puts a request that has run in the queue, with whatever its table still holds."""
        self._dequeue(state)
        self.running = tuple(other for other in self.running if other != state.id)
        state = state._replace(drafting=state.drafting._replace(checking=False), lease=None)
        self._enqueue(state._replace(phase=Phase.PREEMPTED, slot=-1, planned=0, pending=0, in_flight=0))

    def finish(self, state: RequestState, outcome: Outcome, tokens: tuple[int, ...] = ()) -> None:
        """Gives a request its final status, and its last `tokens`."""
        self._dequeue(state)
        if state.request.deadline is not None:
            self.deadlines = self.deadlines.remove((state.request.deadline, state.id))
        self.retire(self.report_end(state, outcome, tokens))

    def report_end(self, state: RequestState, outcome: Outcome, tokens: tuple[int, ...] = ()) -> RequestState:
        history = state.history._replace(weights_version=self.counters.weights_version)
        state = state._replace(phase=Phase.ENDED, outcome=outcome, history=history)
        self.count(completed=outcome.code is None, failed=outcome.code is not None)
        self.report(state, tokens)
        return state

    def retire(self, state: RequestState) -> None:
        """Removes an ended request and frees its pages, unless a plan still uses them."""
        if state.in_flight:
            self.store(state)
            return
        self.cache, _ = self.cache.release(state.table, state.tokens)
        self.requests = self.requests.remove(state.id)
        if state.slot >= 0:
            self.running = tuple(other for other in self.running if other != state.id)
        if (key := state.table.context_key) is not None:
            turns = self.turns[key].remove(state.id)
            self.turns = self.turns.insert(key, turns) if turns else self.turns.remove(key)
            if turns and (following := self.requests[turns.first()[0]]).phase is Phase.BLOCKED:
                self._enqueue(following._replace(phase=Phase.WAITING))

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
