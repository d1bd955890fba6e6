"""The state of a whole engine: a `SchedulerState` for each data-parallel replica, and the router in front of them."""

from collections.abc import Mapping
from typing import NamedTuple

from mirjax.config import ResolvedConfig
from mirjax.scheduler.disagg import waits_until
from mirjax.scheduler.plan import Decoded, Event, Events, Plan
from mirjax.scheduler.requests import RequestState
from mirjax.scheduler.routing import Routes, leave
from mirjax.scheduler.state import Counters, SchedulerState, initial_state


class Replicas(NamedTuple):
    """A request lives in one of the `states` from its arrival to its end. One replica needs no router."""

    states: tuple[SchedulerState, ...]
    routes: Routes

    @staticmethod
    def initial(config: ResolvedConfig, fingerprint: bytes = b"") -> "Replicas":
        return Replicas((initial_state(config, fingerprint),) * config.data_parallel_size, Routes.empty(config))

    @property
    def busy(self) -> bool:
        return any(state.busy for state in self.states)

    @property
    def counters(self) -> tuple[Counters, ...]:
        return tuple(state.counters for state in self.states)

    @property
    def fingerprint(self) -> bytes:
        return self.states[0].cache.fingerprint

    @property
    def waits_until(self) -> float | None:
        """As `scheduler.waits_until`, for the earliest."""
        return min((at for at in map(waits_until, self.states) if at is not None), default=None)

    def find(self, request_id: int) -> tuple[int, RequestState] | None:
        """The request's replica, and its state there."""
        for index, state in enumerate(self.states):
            if request_id in state.requests:
                return index, state.requests[request_id]
        return None

    def updated(self, config: ResolvedConfig, changes: Mapping[int, tuple[SchedulerState, Events]]) -> "Transition":
        """With the next states of some replicas, by index. The router forgets the requests that have ended."""
        states, routes, milestones, decoded = list(self.states), self.routes, list[Event](), list[Decoded]()
        for index, (state, events) in changes.items():
            states[index] = state
            milestones += events.milestones
            decoded += events.decoded
            if len(states) > 1:
                for event in events.milestones:
                    if event.state.outcome is not None:
                        routes = leave(config, routes, index, event.state)
        return Transition(Replicas(tuple(states), routes), Events(tuple(milestones), tuple(decoded)))


class Transition(NamedTuple):
    """What a command gives: the next state, what there is to report, and any plan for each replica to run."""

    replicas: Replicas
    events: Events = Events()
    plans: tuple[Plan, ...] = ()
