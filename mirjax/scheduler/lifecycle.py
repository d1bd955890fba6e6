"""The moves of a request from phase to phase, which keep the state's queues and pages in agreement."""

import copy

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.interface import Need
from mirjax.persistent import Draft, SortedMap
from mirjax.scheduler.plan import Event
from mirjax.scheduler.policies import policy_of
from mirjax.scheduler.state import HANDING_OVER, Phase, RequestState, SchedulerState
from mirjax.types.request import Outcome


class Edit:
    """The next state, while one pure function builds it.

    `requests` and `events` are its own. The other attributes are only rebound, and every value in them is immutable.
    So starting an edit copies nothing.
    """

    def __init__(self, config: ResolvedConfig, state: SchedulerState) -> None:
        self.config, self.policy, self.max_tokens = config, policy_of(config), state.cache.max_tokens
        self.events: list[Event] = []
        self.victims: tuple[RequestState, ...] = ()
        self.cache, self.requests, self.running = state.cache, Draft(state.requests), state.running
        self.queue, self.arrivals, self.deadlines = state.queue, state.arrivals, state.deadlines
        self.holding, self.preempted, self.turns = state.holding, state.preempted, state.turns
        self.passed_over, self.counters = state.passed_over, state.counters
        self.step_limit = state.step_limit
        self._free_slots: tuple[int, ...] = ()  # Found when one is first needed, and again after one is given back.

    def state(self) -> SchedulerState:
        fields = {name: getattr(self, name) for name in SchedulerState.__dataclass_fields__}
        fields["requests"] = self.requests.finished()
        return SchedulerState(**fields)

    def result(self) -> tuple[SchedulerState, tuple[Event, ...]]:
        return self.state(), tuple(self.events)

    def trial(self) -> "Edit":
        """A copy that can be thrown away."""
        other = copy.copy(self)
        other.requests, other.events = self.requests.copy(), self.events.copy()
        return other

    def report(self, state: RequestState, tokens: tuple[int, ...]) -> None:
        self.events.append(Event(state, tokens))

    def each_running(self) -> list[RequestState]:
        """Those that hold a slot, and have neither ended nor entered a hand-over."""
        requests, running = self.requests, Phase.RUNNING
        return [state for request_id in self.running if (state := requests[request_id]).phase is running]

    def each_handing_over(self) -> list[RequestState]:
        requests = self.requests
        return [state for request_id in self.running if (state := requests[request_id]).phase in HANDING_OVER]

    def store(self, state: RequestState) -> RequestState:
        self.requests[state.request.id] = state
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
        free = self._free_slots or self._find_free_slots()
        slot, self._free_slots = free[0], free[1:]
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
        self._vacate(state)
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
        self.requests.remove(state.id)
        self._vacate(state)
        if (key := state.table.context_key) is not None:
            turns = self.turns[key].remove(state.id)
            self.turns = self.turns.insert(key, turns) if turns else self.turns.remove(key)
            if turns and (following := self.requests[turns.first()[0]]).phase is Phase.BLOCKED:
                self._enqueue(following._replace(phase=Phase.WAITING))

    def _find_free_slots(self) -> tuple[int, ...]:
        taken = {self.requests[request_id].slot for request_id in self.running}
        return tuple(sorted(set(range(self.config.max_num_seqs)) - taken))

    def _vacate(self, state: RequestState) -> None:
        if state.slot >= 0:
            at = self.running.index(state.id)
            self.running, self._free_slots = self.running[:at] + self.running[at + 1 :], ()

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
