"""Every change to an engine's state is one of these commands. Each is plain data, and its `apply` is pure.

So a run is recorded by listing its commands, and hosts that agree on the commands agree on every plan.
"""

import dataclasses
from collections.abc import Callable, Sequence

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.block_table import Windows
from mirjax.kv_cache.coordinator import KVCacheCoordinator
from mirjax.scheduler.budget import smaller_step
from mirjax.scheduler.commit import commit
from mirjax.scheduler.disagg import receive, recompute
from mirjax.scheduler.intake import CANCELLED, cancel, submit
from mirjax.scheduler.plan import Event, Events, Plan, Result, Results
from mirjax.scheduler.recovery import recover, restart, reweight
from mirjax.scheduler.replicas import Replicas, Transition
from mirjax.scheduler.routing import route
from mirjax.scheduler.schedule import schedule_together
from mirjax.scheduler.state import SchedulerState
from mirjax.types.request import Outcome, Request


@dataclasses.dataclass(frozen=True)
class Submit:
    """Routes and queues requests. One that has a refusal, in the list of the same length, ends at once with that."""

    requests: Sequence[Request]
    refusals: Sequence[Outcome | None] = ()

    def apply(self, config: ResolvedConfig, replicas: Replicas) -> Transition:
        milestones: list[Event] = []
        for request, refusal in zip(self.requests, self.refusals or [None] * len(self.requests), strict=True):
            index = 0
            if len(replicas.states) > 1:
                routes, index = route(config, replicas.routes, replicas.states, request)
                replicas = replicas._replace(routes=routes)
            replicas, events, _ = replicas.updated(
                config, {index: submit(config, replicas.states[index], request, refusal)}
            )
            milestones += events.milestones
        return Transition(replicas, Events(tuple(milestones)))


@dataclasses.dataclass(frozen=True)
class Cancel:
    """Ends these requests, or with None all."""

    ids: Sequence[int] | None = None
    outcome: Outcome = CANCELLED

    def apply(self, config: ResolvedConfig, replicas: Replicas) -> Transition:
        return _on_each(config, replicas, lambda _, state: cancel(config, state, self.ids, self.outcome))


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Plans a step on every replica."""

    now: float

    def apply(self, config: ResolvedConfig, replicas: Replicas) -> Transition:
        planned = schedule_together(config, replicas.states, self.now)
        changes = {index: (state, Events(plan.events)) for index, (state, plan) in enumerate(planned)}
        replicas, events, _ = replicas.updated(config, changes)
        return Transition(replicas, events, tuple(plan for _, plan in planned))


@dataclasses.dataclass(frozen=True)
class Commit:
    """Takes in what each replica's plan gave."""

    plans: Sequence[Plan]
    results: Sequence[Results]

    def apply(self, config: ResolvedConfig, replicas: Replicas) -> Transition:
        return _on_each(config, replicas, lambda at, state: commit(config, state, self.plans[at], self.results[at]))


@dataclasses.dataclass(frozen=True)
class Recover:
    """The step of these plans threw, or with none some other work. The replicas all lose their KV cache."""

    plans: Sequence[Plan]
    cause: str
    out_of_memory: bool = False

    def apply(self, config: ResolvedConfig, replicas: Replicas) -> Transition:
        plans = self.plans or (Plan(),) * len(replicas.states)
        limit = smaller_step(config, replicas.states, plans) if self.out_of_memory else None
        return _on_each(config, replicas, lambda at, state: recover(config, state, plans[at], self.cause, limit))


@dataclasses.dataclass(frozen=True)
class Restart:
    """Empties the KV cache, as for a sleep. With a `fingerprint`, the weights are new."""

    fingerprint: bytes | None = None

    def apply(self, config: ResolvedConfig, replicas: Replicas) -> Transition:
        return _on_each(config, replicas, lambda _, state: restart(config, state, self.fingerprint))


@dataclasses.dataclass(frozen=True)
class Reweight:
    """The weights are new, and running requests keep their KV cache."""

    fingerprint: bytes

    def apply(self, config: ResolvedConfig, replicas: Replicas) -> Transition:
        return _on_each(config, replicas, lambda _, state: reweight(config, state, self.fingerprint))


@dataclasses.dataclass(frozen=True)
class Reset:
    """Keeps only the counters, with so many more requests `failed`. It trusts nothing else, and tells no request."""

    failed: int = 0

    def apply(self, config: ResolvedConfig, replicas: Replicas) -> Transition:
        empty, counters = Replicas.initial(config, replicas.fingerprint), list(replicas.counters)
        counters[0] = counters[0]._replace(failed=counters[0].failed + self.failed)
        states = tuple(dataclasses.replace(empty.states[0], counters=totals) for totals in counters)
        return Transition(empty._replace(states=states))


@dataclasses.dataclass(frozen=True)
class Receive:
    """A prefill engine has filled a request's pages. See `scheduler.receive`."""

    request_id: int
    theirs: Windows
    result: Result

    def apply(self, config: ResolvedConfig, replicas: Replicas) -> Transition:
        arguments = self.request_id, self.theirs, self.result
        return _on_each(config, replicas, lambda _, state: receive(config, state, *arguments))


@dataclasses.dataclass(frozen=True)
class Recompute:
    """No prefill engine will fill a request's pages, so it is prefilled here."""

    request_id: int

    def apply(self, config: ResolvedConfig, replicas: Replicas) -> Transition:
        return _on_each(config, replicas, lambda _, state: recompute(config, state, self.request_id))


@dataclasses.dataclass(frozen=True)
class OffloadCache:
    """Moves cached pages to the host."""

    def apply(self, config: ResolvedConfig, replicas: Replicas) -> Transition:
        return _on_each_cache(config, replicas, KVCacheCoordinator.offload)


@dataclasses.dataclass(frozen=True)
class ClearCache:
    """Forgets every cached prefix and conversation."""

    def apply(self, config: ResolvedConfig, replicas: Replicas) -> Transition:
        return _on_each_cache(config, replicas, KVCacheCoordinator.clear)


@dataclasses.dataclass(frozen=True)
class ReleaseConversation:
    """Stops keeping one conversation's pages, or with None those of all."""

    context_key: str | None = None

    def apply(self, config: ResolvedConfig, replicas: Replicas) -> Transition:
        return _on_each_cache(config, replicas, lambda cache: cache.release_conversation(self.context_key))


CacheCommand = OffloadCache | ClearCache | ReleaseConversation
Command = (
    Submit | Cancel | Schedule | Commit | Recover | Restart | Reweight | Reset | Receive | Recompute | CacheCommand
)


def _on_each(
    config: ResolvedConfig, replicas: Replicas, change: Callable[[int, SchedulerState], tuple[SchedulerState, Events]]
) -> Transition:
    return replicas.updated(config, {index: change(index, state) for index, state in enumerate(replicas.states)})


def _on_each_cache(
    config: ResolvedConfig, replicas: Replicas, change: Callable[[KVCacheCoordinator], None]
) -> Transition:
    """The plans have only the page moves that follow from the change."""
    states, plans = [], []
    for state in replicas.states:
        change(cache := KVCacheCoordinator(config, state.cache))
        plans.append(Plan(moves=cache.drain_moves()))
        states.append(dataclasses.replace(state, cache=cache.state()))
    return Transition(replicas._replace(states=tuple(states)), plans=tuple(plans))
