"""Fills a timeline from the changes to one engine's scheduler, whether its clock is real or virtual."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from mirjax.config import ResolvedConfig
from mirjax.scheduler import Event, Phase, Plan, RequestState, SchedulerState
from mirjax.scheduler.commands import Command, Commit, Recover, Reset, Submit
from mirjax.scheduler.replicas import Replicas, Transition
from mirjax.timeline.records import Ending, Lane, PageUse, Pool, Records, StepTime, Stretch
from mirjax.types.request import Role


class Recorder:
    """Observes a scheduler. A command costs time in proportion to the requests it may affect, not to the queue."""

    def __init__(
        self, records: Records, config: ResolvedConfig, first: Replicas, clock: Callable[[], float], engine: str = ""
    ) -> None:
        self._records, self._engine, self._clock, self._origin = records, engine, clock, clock()
        lanes = [Lane(engine, replica) for replica in range(len(first.states))]
        self._tracks = [_Track(records, lane, config, first.states[lane.replica], self._origin) for lane in lanes]
        self._pending: list[tuple[Plan, StepTime]] = []

    def observe(self, command: Command, transition: Transition) -> None:
        """Records the effect of a command that has just been applied."""
        (after, events, plans), at = transition, self._clock() - self._origin
        new = [request.id for request in command.requests] if isinstance(command, Submit) else []
        for index, (track, state) in enumerate(zip(self._tracks, after.states, strict=True)):
            track.update(at, state, new, plans[index] if plans else Plan(), events.milestones)
        if any(plan.spans for plan in plans):
            prefill = sum(int(plan.spans.lengths[~plan.spans.decoding].sum()) for plan in plans)
            decode = sum(int(plan.spans.samples[plan.spans.decoding].sum()) for plan in plans)
            self._pending.append((plans[0], StepTime(self._engine, at, at, prefill, decode)))
        ran = command.plans if isinstance(command, Commit | Recover) else ()
        if ran and self._pending and ran[0] is self._pending[0][0]:
            self._records.steps.append(self._pending.pop(0)[1]._replace(end_s=at))
        if isinstance(command, Commit):
            # A step that was planned ahead begins now.
            self._pending = [(plan, step._replace(start_s=at)) for plan, step in self._pending]
        elif isinstance(command, Recover | Reset):
            self._pending = []

    def close(self, now: float) -> None:
        """Ends the timeline, cutting off the requests that are still in flight."""
        for track in self._tracks:
            track.close(now - self._origin)
        self._records.duration_s = max(self._records.duration_s, now - self._origin)


class _Track:
    """Tracks one replica: each request's current phase, and when that began."""

    def __init__(self, records: Records, lane: Lane, config: ResolvedConfig, state: SchedulerState, now: float) -> None:
        self._records, self._lane, self._state, self._origin = records, lane, state, now
        self._open = {key: (state.requests[key].activity, 0.0) for key in sorted(state.requests)}
        self._pools = [Pool(lane, pool.name, pool.pages, pool.host_pages) for pool in config.pools]
        records.pages |= {pool: [] for pool in self._pools}
        self._count_pages(0.0)

    def update(self, at: float, state: SchedulerState, new: list[int], plan: Plan, events: Sequence[Event]) -> None:
        before, self._state = self._state, state
        ended = [event.state for event in events if event.state.outcome is not None and event.state.id in self._open]
        self._records.endings += [self._ending(at, request_state) for request_state in ended]
        # A plan advances its requests as if it had run, so only its spans say what they are doing.
        doing = {span.state.id: span.state for span in plan.spans}
        left = [*ended, *(before.requests[key] for key in before.running if key not in state.requests)]
        moved = (
            *before.running,
            *state.running,
            *(request_state.id for request_state in ended),
            *_next_turns(state, left),
            *new,
        )
        self._move(at, moved, doing)
        if len(self._open) != len(state.requests):
            self._move(at, sorted({*self._open, *state.requests}), doing)
        self._count_pages(at)

    def close(self, at: float) -> None:
        for key in list(self._open):
            self._leave(at, key)

    def _move(self, at: float, keys: Iterable[int], doing: dict[int, RequestState]) -> None:
        for key in dict.fromkeys(keys):
            state = doing.get(key) or self._state.requests.get(key)
            if state is None:
                if key in self._open:
                    self._leave(at, key)
            elif key not in self._open:
                # A simulated engine sees an arrival only after its step. A prefill side is asked later still.
                arrival = at if state.request.role is Role.PREFILL else state.request.arrival - self._origin
                self._open[key] = state.activity, min(max(arrival, 0.0), at)
            elif (phase := state.activity) != self._open[key][0] and not (phase == "decode" and _prefilling(state)):
                self._leave(at, key)
                self._open[key] = phase, at

    def _leave(self, at: float, key: int) -> None:
        phase, since = self._open.pop(key)
        if at > since and phase != Phase.ENDED:
            self._records.stretches.append(Stretch(self._lane, key, phase, since, at))

    def _ending(self, at: float, state: RequestState) -> Ending:
        assert state.outcome is not None
        prompt = len(state.request.prompt)
        tokens = prompt, state.history.cached_tokens, len(state.tokens) - prompt
        return Ending(self._lane, state.id, at, state.outcome.finish_reason, *tokens)

    def _count_pages(self, at: float) -> None:
        for pool, pool_state in zip(self._pools, self._state.cache.pools, strict=True):
            uses, counts = (
                self._records.pages[pool],
                (len(pool_state.ref_counts), len(pool_state.evictable), len(pool_state.host_evictable)),
            )
            if not uses or uses[-1][1:] != counts:
                uses.append(PageUse(at, *counts))


def _prefilling(state: RequestState) -> bool:
    """Whether the request's last prefill chunk is planned, but not yet committed."""
    return bool(state.in_flight) and state.table.num_computed_tokens < max(
        len(state.tokens) - 1, len(state.request.prompt)
    )


def _next_turns(state: SchedulerState, left: Iterable[RequestState]) -> Iterator[int]:
    """The next turn of each conversation that a request in `left` belonged to, which may now be unblocked."""
    for departed in left:
        if (key := departed.table.context_key) is not None and key in state.turns:
            yield state.turns[key].first()[0]
