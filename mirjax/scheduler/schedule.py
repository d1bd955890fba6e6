"""`schedule`: decides what the next step computes.

Prefill, decode and resuming are one case: a running request has tokens that are not yet computed, and it gets
some of the step's budget.
"""

from collections.abc import Sequence

from mirjax.config import ResolvedConfig
from mirjax.scheduler.admission import admit_waiting
from mirjax.scheduler.budget import Share, split_budget
from mirjax.scheduler.disagg import expire_leases
from mirjax.scheduler.drafting import drafts_each
from mirjax.scheduler.lifecycle import Edit
from mirjax.scheduler.plan import Plan, Span
from mirjax.scheduler.preemption import grow_running
from mirjax.scheduler.state import RequestState, SchedulerState
from mirjax.types.errors import ErrorCode
from mirjax.types.request import Outcome


def schedule(config: ResolvedConfig, state: SchedulerState, now: float) -> tuple[SchedulerState, Plan]:
    """Plans a step. The plan before it need not be committed yet, but plans run and are committed in order."""
    (planned,) = schedule_together(config, [state], now)
    return planned


def schedule_together(
    config: ResolvedConfig, states: Sequence[SchedulerState], now: float
) -> list[tuple[SchedulerState, Plan]]:
    """`schedule` for replicas that run in one program, and so at the pace that suits all."""
    chosen = [_choose(config, state, now) for state in states]
    paces = [_pace(config, shares) for _, shares in chosen if shares] or [(1, 0)]
    trips, drafts = map(min, zip(*paces, strict=True))
    planned = []
    for edit, shares in chosen:
        spans = _place(edit, shares, trips, drafts)
        edit.cache, moves = edit.cache.drain_moves()
        planned.append((edit.state(), Plan(spans, moves, tuple(edit.events), trips)))
    return planned


def _choose(config: ResolvedConfig, state: SchedulerState, now: float) -> tuple[Edit, list[Share]]:
    edit = Edit(config, state)
    edit.requests.read(state.running)
    _expire(edit, now)
    expire_leases(edit, now)
    grow_running(edit)
    admit_waiting(edit, now)
    if any(victim.in_flight for victim in edit.victims):
        # Its pages are still in use. Plan no span, and preempt once that plan is committed.
        return Edit(config, state), []
    return edit, split_budget(edit)


def _expire(edit: Edit, now: float) -> None:
    for (deadline, _), request_id in edit.deadlines.items():
        if deadline > now:
            break
        state = edit.requests[request_id]
        message = f"the request timed out {deadline - state.request.arrival:.3g} s after it arrived; raise timeout_s"
        edit.finish(state, Outcome.failure(ErrorCode.TIMED_OUT, message))


def _pace(config: ResolvedConfig, shares: list[Share]) -> tuple[int, int]:
    """A step's trips, and the drafts for each request. A grammar needs the host between one trip and the next."""
    most = config.decode_steps, drafts_each(config, len(shares))
    if most == (1, 0) or not all(share.decodes and not share.state.request.watched for share in shares):
        return 1, 0
    return (1, most[1]) if any(share.state.request.params.constrained for share in shares) else most


def _place(edit: Edit, shares: list[Share], trips: int, most_drafts: int) -> tuple[Span, ...]:
    """Turns shares into spans, and advances each request as if its span had run."""
    prefills = len([share for share in shares if not share.decodes])
    edit.count(steps=bool(shares))
    spans, step = [], edit.counters.steps
    for state, length, encodes, decodes in shares:
        samples = 1 if state.request.samples and (decodes or length == state.uncomputed) else 0
        # A draft follows tokens that the host knows.
        drafts = most_drafts if most_drafts and not state.pending and state.length >= state.drafting.resume_at else 0
        if trips > 1 or drafts:
            state, samples = _look_ahead(edit, state, trips if trips > drafts else drafts + 1)
            drafts = drafts and min(drafts, samples - 1)
        spans.append(Span(state, state.planned, length, samples, encodes, drafts))
        if drafts:
            state = state._replace(drafting=state.drafting._replace(checking=True))
        history = state.history
        if prefills > (not decodes):
            history = history._replace(
                shared_steps=history.shared_steps + 1, shared_tokens=history.shared_tokens + length
            )
        edit.store(
            state._replace(
                planned=state.planned + length + (samples - 1 if samples else 0),
                pending=state.pending + samples,
                in_flight=state.in_flight + 1,
                last_step=step,
                history=history,
            )
        )
    return tuple(spans)


def _look_ahead(edit: Edit, state: RequestState, samples: int) -> tuple[RequestState, int]:
    """Finds slots for up to `samples` tokens in one step. They are a luxury: nothing is preempted for them."""
    cache, length = edit.cache, state.length
    end = min(length + samples, state.limit) - 1
    if end > cache.room(state.table) and cache.fits(cache.need(state.table, end)):
        state = edit.grow(state, end)
    return state, min(end, edit.cache.horizon(state.table)) - length + 1
