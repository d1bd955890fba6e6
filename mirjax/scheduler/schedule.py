"""`schedule` decides what the next step computes.

Prefill, decode and resuming are one case: a running request has tokens that are not yet computed, and it gets some of
the step's token budget.
"""

from collections.abc import Sequence

import numpy as np

from mirjax.config import ResolvedConfig
from mirjax.scheduler.admission import admit_waiting
from mirjax.scheduler.budget import Shares, split_budget
from mirjax.scheduler.disagg import expire_leases
from mirjax.scheduler.edit import Edit
from mirjax.scheduler.plan import NO_SPANS, Plan, Spans
from mirjax.scheduler.preemption import grow_running
from mirjax.scheduler.slots import Ints
from mirjax.scheduler.state import SchedulerState
from mirjax.types.errors import ErrorCode
from mirjax.types.request import Outcome


def schedule(config: ResolvedConfig, state: SchedulerState, now: float) -> tuple[SchedulerState, Plan]:
    """Plans a step. The plan before it need not be committed yet, but plans run and are committed in order."""
    (planned,) = schedule_together(config, [state], now)
    return planned


def schedule_together(
    config: ResolvedConfig, states: Sequence[SchedulerState], now: float
) -> list[tuple[SchedulerState, Plan]]:
    """`schedule` for data-parallel replicas. They run in one program, so all take the slowest one's pace."""
    chosen = [_choose(config, state, now) for state in states]
    paces = [_pace(edit, shares) for edit, shares in chosen if shares.count] or [(1, 0)]
    trips, drafts = map(min, zip(*paces, strict=True))
    planned = []
    for edit, shares in chosen:
        spans = NO_SPANS
        if shares.count:
            spans = _make_spans(edit, shares, trips, drafts)
            _advance(edit, spans, len(shares.prefills))
        moves = edit.cache.drain_moves()
        planned.append((edit.state(), Plan(spans, moves, tuple(edit.events), trips)))
    return planned


def _choose(config: ResolvedConfig, state: SchedulerState, now: float) -> tuple[Edit, Shares]:
    """Decides which requests run, and how many tokens of each."""
    edit = Edit(config, state)
    _expire_deadlines(edit, now)
    expire_leases(edit, now)
    grow_running(edit)
    admit_waiting(edit, now)
    _pass_checkpoints(edit)
    if any(victim.in_flight for victim in edit.victims):
        # Its pages are still in use. Plan no span, and preempt once that plan is committed.
        return Edit(config, state), Shares(state.order[:0], [])
    return edit, split_budget(edit)


def _expire_deadlines(edit: Edit, now: float) -> None:
    for (deadline, _), request_id in edit.deadlines.items():
        if deadline > now:
            break
        state = edit.get(request_id)
        message = f"the request timed out {deadline - state.request.arrival:.3g} s after it arrived; raise timeout_s"
        edit.finish(state, Outcome.failure(ErrorCode.TIMED_OUT, message))


def _pass_checkpoints(edit: Edit) -> None:
    """A request whose step in flight ends at its horizon would sit this one out, unless the cache plans ahead too."""
    table = edit.slots
    for slot in edit.where((table.num_scheduled_tokens == table.horizon) & (table.horizon < table.room)).tolist():
        position = table.num_scheduled_tokens.item(slot)
        if table.running[slot] and table.in_flight[slot] and position < table.length[slot] < table.limit[slot]:
            edit.store_table(slot, edit.cache.plan_ahead(table.records[slot].table, position))


def _pace(edit: Edit, shares: Shares) -> tuple[int, int]:
    """The step's most forward passes, and its most draft tokens for a request. Only pure decode has several."""
    config, slots = edit.config, edit.slots
    if shares.prefills or np.count_nonzero(slots.returns_activations[shares.decodes]):
        return 1, 0
    # Fewer drafts as the batch fills, since the device then has no idle arithmetic to spend on them.
    drafts = max(min(config.most_drafts, config.check_tokens // shares.count - 1), 0)
    if np.count_nonzero(slots.constrained[shares.decodes]):
        return 1, drafts  # A grammar needs the host between one pass and the next.
    return config.decode_steps, drafts


def _make_spans(edit: Edit, shares: Shares, trips: int, most_drafts: int) -> Spans:
    decodes, count = len(shares.decodes), shares.count
    slots, lengths, samples, drafts = columns = np.zeros((4, count), np.int64)
    slots[:decodes], columns[1:3], encodes = shares.decodes, 1, {}
    for row, (state, length, encoded) in enumerate(shares.prefills, decodes):
        slots[row], lengths[row] = state.slot, length
        samples[row] = state.request.samples and length == state.uncomputed
        if encoded:
            encodes[row] = encoded
    if most_drafts:
        # A draft follows tokens that the host knows.
        may_draft = (edit.slots.num_pending_tokens == 0) & (edit.slots.num_tokens >= edit.slots.draft_resume_at)
        drafts[:] = most_drafts * may_draft[slots]
    if trips > 1 or most_drafts:
        samples[:] = _look_ahead(edit, slots, np.maximum(drafts + 1, trips))
        np.minimum(drafts, samples - 1, out=drafts)
    rows, decoding = edit.slots.take(slots), np.arange(count) < decodes
    columns.setflags(write=False)
    decoding.setflags(write=False)
    slots, lengths, samples, drafts = columns
    return Spans(slots, rows, rows.num_scheduled_tokens, lengths, samples, drafts, decoding, encodes)


def _look_ahead(edit: Edit, slots: Ints, wanted: Ints) -> Ints:
    """How many of the `wanted` samples each decode has pages for. They are a luxury: nothing is preempted for them."""
    table = edit.slots
    lengths = table.length[slots]
    ends = np.minimum(lengths + wanted, table.limit[slots]) - 1
    short = ends > table.room[slots]
    if not edit.try_grow(slots[short].tolist(), ends[short].tolist()):
        for slot, end in zip(slots[short].tolist(), ends[short].tolist(), strict=True):
            edit.try_grow([slot], [end])
    return np.minimum(ends, table.horizon[slots]) - lengths + 1


def _advance(edit: Edit, spans: Spans, prefills: int) -> None:
    """Counts each span as if it had run, so that the next step can be planned before this one is committed."""
    edit.count(steps=1)
    table, slots = edit.slots, spans.slots
    table.num_scheduled_tokens[slots] = spans.starts + spans.lengths + np.maximum(spans.samples - 1, 0)
    table.num_pending_tokens[slots] += spans.samples
    table.in_flight[slots] += 1
    table.last_step[slots] = edit.counters.steps
    table.checking_drafts[slots] = spans.drafts > 0
    if prefills:
        beside_a_prefill = spans.decoding | (prefills > 1)
        table.shared_steps[slots] += beside_a_prefill
        table.shared_tokens[slots] += spans.lengths * beside_a_prefill
