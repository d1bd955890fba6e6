"""The scheduler for an engine's replicas: a state for each, and a router in front. Every function is pure.

Each takes a config and `Replicas`, and returns the next `Replicas` and the events. One replica needs no router.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mirjax import scheduler
from mirjax.config import ResolvedConfig
from mirjax.kv_cache.table import Windows
from mirjax.scheduler.budget import smaller_step
from mirjax.scheduler.intake import CANCELLED
from mirjax.scheduler.plan import Event, Plan, Result
from mirjax.scheduler.routing import Routes, leave, route
from mirjax.scheduler.schedule import schedule_together
from mirjax.scheduler.state import Counters, RequestState, SchedulerState, initial_state
from mirjax.types.request import Outcome, Request


class Replicas(NamedTuple):
    """A request lives in one of the `states` from its arrival to its end."""

    states: tuple[SchedulerState, ...]
    routes: Routes

    @staticmethod
    def initial(config: ResolvedConfig, fingerprint: bytes = b"") -> "Replicas":
        return Replicas((initial_state(config, fingerprint),) * config.data_parallel_size, Routes.empty(config))

    @property
    def busy(self) -> bool:
        return any(state.requests for state in self.states)

    @property
    def counters(self) -> tuple[Counters, ...]:
        return tuple(state.counters for state in self.states)

    @property
    def fingerprint(self) -> bytes:
        return self.states[0].cache.fingerprint

    @property
    def waits_until(self) -> float | None:
        """As `scheduler.waits_until`, for the earliest."""
        return min((at for at in map(scheduler.waits_until, self.states) if at is not None), default=None)

    def find(self, request_id: int) -> tuple[int, RequestState] | None:
        """The request's replica, and its state there."""
        held = ((index, state.requests.get(request_id)) for index, state in enumerate(self.states))
        return next(((index, own) for index, own in held if own is not None), None)


Next = tuple[Replicas, tuple[Event, ...]]


def submit(config: ResolvedConfig, replicas: Replicas, request: Request, refusal: Outcome | None = None) -> Next:
    index = 0
    if replicas.states[1:]:
        routes, index = route(config, replicas.routes, replicas.states, request)
        replicas = replicas._replace(routes=routes)
    return _updated(config, replicas, {index: scheduler.submit(config, replicas.states[index], request, refusal)})


def submit_all(
    config: ResolvedConfig, replicas: Replicas, requests: Sequence[Request], refusals: Sequence[Outcome | None]
) -> Next:
    events: list[Event] = []
    for request, refusal in zip(requests, refusals, strict=True):
        replicas, ended = submit(config, replicas, request, refusal)
        events += ended
    return replicas, tuple(events)


def cancel(
    config: ResolvedConfig, replicas: Replicas, ids: Sequence[int] | None = None, outcome: Outcome = CANCELLED
) -> Next:
    changes = (scheduler.cancel(config, state, ids, outcome) for state in replicas.states)
    return _updated(config, replicas, dict(enumerate(changes)))


def schedule(config: ResolvedConfig, replicas: Replicas, now: float) -> tuple[Replicas, tuple[Plan, ...]]:
    """It gives a plan for each replica in place of the events, which the plans hold."""
    planned = schedule_together(config, replicas.states, now)
    replicas, _ = _updated(config, replicas, {n: (state, plan.events) for n, (state, plan) in enumerate(planned)})
    return replicas, tuple(plan for _, plan in planned)


def commit(
    config: ResolvedConfig, replicas: Replicas, plans: Sequence[Plan], results: Sequence[Sequence[Result]]
) -> Next:
    changes = (scheduler.commit(config, *own) for own in zip(replicas.states, plans, results, strict=True))
    return _updated(config, replicas, dict(enumerate(changes)))


def recover(
    config: ResolvedConfig, replicas: Replicas, plans: Sequence[Plan], cause: str, out_of_memory: bool = False
) -> Next:
    """The replicas share one program, so a failure takes the caches of all."""
    limit = smaller_step(config, replicas.states, plans) if out_of_memory else None
    changes = (scheduler.recover(config, *pair, cause, limit) for pair in zip(replicas.states, plans, strict=True))
    return _updated(config, replicas, dict(enumerate(changes)))


def restart(config: ResolvedConfig, replicas: Replicas, fingerprint: bytes | None = None) -> Next:
    changes = (scheduler.restart(config, state, fingerprint) for state in replicas.states)
    return _updated(config, replicas, dict(enumerate(changes)))


def receive(config: ResolvedConfig, replicas: Replicas, request_id: int, theirs: Windows, result: Result) -> Next:
    return _on_replica_of(config, replicas, scheduler.receive, request_id, theirs, result)


def recompute(config: ResolvedConfig, replicas: Replicas, request_id: int) -> Next:
    return _on_replica_of(config, replicas, scheduler.recompute, request_id)


def change_caches(
    config: ResolvedConfig, replicas: Replicas, method: str, *arguments: Any
) -> tuple[Replicas, tuple[Plan, ...]]:
    """Calls a method of each `Cache` that gives the next one. The plans have only the moves that follow from that."""
    changed = [getattr(state.cache, method)(*arguments).drain_moves() for state in replicas.states]
    pairs = zip(replicas.states, changed, strict=True)
    states = tuple(dataclasses.replace(state, cache=cache) for state, (cache, _) in pairs)
    return replicas._replace(states=states), tuple(Plan(moves=moves) for _, moves in changed)


def forget(config: ResolvedConfig, replicas: Replicas, failed: int) -> Next:
    """Keeps only the counters, with so many more requests `failed`. It trusts nothing else, and tells no request."""
    empty, counters = Replicas.initial(config, replicas.fingerprint), list(replicas.counters)
    counters[0] = counters[0]._replace(failed=counters[0].failed + failed)
    return empty._replace(states=tuple(dataclasses.replace(empty.states[0], counters=own) for own in counters)), ()


def _on_replica_of(config: ResolvedConfig, replicas: Replicas, change: Any, request_id: int, *arguments: Any) -> Next:
    found = replicas.find(request_id)
    if found is None:
        return replicas, ()
    return _updated(config, replicas, {found[0]: change(config, replicas.states[found[0]], request_id, *arguments)})


def _updated(
    config: ResolvedConfig, replicas: Replicas, changes: Mapping[int, tuple[SchedulerState, Sequence[Event]]]
) -> Next:
    states, routes, events = list(replicas.states), replicas.routes, list[Event]()
    for index, (state, own) in changes.items():
        states[index] = state
        events += own
        for event in own if states[1:] else ():
            if event.state.outcome is not None:
                routes = leave(config, routes, index, event.state)
    return Replicas(tuple(states), routes), tuple(events)
