"""`schedule`: decides what the next step computes.

Prefill, decode and resuming are one case: a running request has tokens that are not yet computed, and it gets
some of the step's budget.
"""

from mirjax.config import ResolvedConfig
from mirjax.errors import ErrorCode
from mirjax.request import Outcome
from mirjax.scheduler.admission import admit_waiting
from mirjax.scheduler.lifecycle import Edit
from mirjax.scheduler.plan import Plan, Span
from mirjax.scheduler.preemption import grow_running
from mirjax.scheduler.state import RequestState, SchedulerState

# A request that has been in this many failed steps runs alone, so that the next failure is its own.
FAILURES_BEFORE_ISOLATION = 2


def schedule(config: ResolvedConfig, state: SchedulerState, now: float) -> tuple[SchedulerState, Plan]:
    """Plans a step. The plan before it need not be committed yet, but plans run and are committed in order."""
    edit = Edit(config, state)
    _expire(edit, now)
    grow_running(edit)
    admit_waiting(edit, now)
    if any(victim.in_flight for victim in edit.victims):
        # Its pages are still in use. Plan nothing, and preempt once that plan is committed.
        return state, Plan()
    spans = _place(edit, _split_budget(edit))
    edit.cache, moves = edit.cache.drain_moves()
    return edit.state(), Plan(spans, moves, edit.events)


def _expire(edit: Edit, now: float) -> None:
    for (deadline, _), request_id in edit.deadlines.items():
        if deadline > now:
            break
        state = edit.requests[request_id]
        message = f"the request timed out {deadline - state.request.arrival:.3g} s after it arrived; raise timeout_s"
        edit.finish(state, Outcome.failure(ErrorCode.TIMED_OUT, message))


def _split_budget(edit: Edit) -> list[tuple[RequestState, int]]:
    """How many tokens each running request computes."""
    budget, cache = edit.config.max_num_batched_tokens, edit.cache
    ready = [s for s in edit.each_running() if s.planned < s.length < s.limit and s.length <= cache.room(s.table)]
    ready = [s for s in ready if s.planned < cache.horizon(s.table)]
    ready = [s for s in ready if s.failures >= FAILURES_BEFORE_ISOLATION][:1] or ready
    decodes, prefills = [s for s in ready if s.decoding], [s for s in ready if not s.decoding]
    for_decode, for_prefill = edit.policy.split_budget(budget, len(decodes), sum(s.uncomputed for s in prefills))

    shares = [(state, 1) for state in decodes[: max(min(for_decode, budget), 0)]]
    left = budget - len(shares)
    # Whatever the policy says, a step with something to run runs something.
    for_prefill = for_prefill if shares else max(for_prefill, 1)
    for state in prefills:
        length = min(state.uncomputed, for_prefill, left)
        if length > 0 and not edit.config.enable_chunked_prefill:
            # Only a resumed request can be longer than a whole step, and that one is still cut.
            length = min(state.uncomputed, budget)
        length = min(length, cache.horizon(state.table) - state.planned)
        if not 0 < length <= left:
            break
        shares.append((state, length))
        left, for_prefill = left - length, for_prefill - length
    return shares or [(state, 1) for state in decodes[:1]]


def _place(edit: Edit, shares: list[tuple[RequestState, int]]) -> tuple[Span, ...]:
    """Turns shares into spans, and advances each request as if its span had run."""
    prefills = sum(not state.decoding for state, _ in shares)
    one_trip = prefills or any(state.request.params.return_logits for state, _ in shares)
    trips = 1 if one_trip else edit.config.decode_steps
    edit.count(steps=bool(shares))
    spans = []
    for state, length in shares:
        samples = int(length == state.uncomputed)
        if samples and trips > 1:
            state, samples = _look_ahead(edit, state, min(trips, state.limit - state.length))
        history = state.history
        if prefills > (not state.decoding):
            history = history._replace(
                shared_steps=history.shared_steps + 1, shared_tokens=history.shared_tokens + length
            )
        spans.append(Span(state, state.planned, length, samples))
        edit.store(
            state._replace(
                planned=state.planned + length + max(samples - 1, 0),
                pending=state.pending + samples,
                in_flight=state.in_flight + 1,
                last_step=edit.counters.steps,
                history=history,
            )
        )
    return tuple(spans)


def _look_ahead(edit: Edit, state: RequestState, samples: int) -> tuple[RequestState, int]:
    """Finds slots for up to `samples` tokens in one step. They are a luxury: nothing is preempted for them."""
    end = state.length + samples - 1
    if end > edit.cache.room(state.table) and edit.cache.fits(edit.cache.need(state.table, end)):
        state = edit.grow(state, end)
    return state, min(end, edit.cache.horizon(state.table)) - state.length + 1
