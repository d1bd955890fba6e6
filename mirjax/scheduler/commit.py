"""`commit` takes in what a step gave.

Array operations advance every request. Python then runs only for the rows that have reached an event: the end of a
chunk of prefill, a page boundary, fewer tokens than were planned, or the request's end.
"""

from collections.abc import Sequence

import numpy as np

from mirjax.config import ResolvedConfig
from mirjax.scheduler.edit import Edit
from mirjax.scheduler.plan import Event, Events, Plan, Result, Results, Spans
from mirjax.scheduler.requests import Phase, RequestState
from mirjax.scheduler.slots import Flags, Ints, true_rows
from mirjax.scheduler.state import SchedulerState
from mirjax.types.errors import ErrorCode
from mirjax.types.request import Outcome, Request, Role

_STOP, _LENGTH = Outcome("stop"), Outcome("length")
_LONGEST_DRAFT_PAUSE = 64


def commit(
    config: ResolvedConfig, state: SchedulerState, plan: Plan, results: Results | Sequence[Result]
) -> tuple[SchedulerState, Events]:
    """Appends each span's tokens, caches the pages that it filled, and ends the requests that are done."""
    spans, results = plan.spans, Results.of(results)
    if len(results.counts) != len(spans):
        raise ValueError(f"the plan has {len(spans)} spans, but there are {len(results.counts)} results; give one each")
    if not spans:
        return state, Events()
    edit = Edit(config, state, adds_tokens=True)
    fed_back = np.maximum(results.counts - 1, results.drafted)
    edit.count(computed_tokens=int((spans.lengths + fed_back).sum()))
    for encodes in spans.encodes.values():
        edit.count(encodings=len(encodes), encoded_rows=sum(encoded.encoding.rows for encoded in encodes))
    # A span is void if its request has ended, or if it was planned on tokens that the step before did not give.
    valid = edit.slots.running[spans.slots] & (spans.starts == edit.slots.num_computed_tokens[spans.slots])
    return edit.result(apply_results(edit, spans, results, valid))


def apply_results(edit: Edit, spans: Spans, results: Results, valid: Flags) -> tuple[Ints, Ints]:
    """The body of `commit`. Returns the slots and token counts of the decodes that go on. The edit has the rest."""
    table, slots = edit.slots, spans.slots
    counts, outcomes = _cut_at_stop_tokens(spans, results, np.minimum(results.counts, spans.samples) * valid)
    computed_before = table.num_computed_tokens[slots]
    _append_tokens(edit, slots, results.tokens, counts)
    _advance(edit, spans, counts, valid)
    if edit.config.most_drafts:
        _pace_drafts(edit, slots, results.drafted * valid, counts)
    for row in true_rows(~results.finite):
        outcomes.setdefault(row, _not_finite(edit.config, spans.rows.records[row].request))

    goes_on = spans.decoding & (counts > 0)
    has_event = ~goes_on | (counts < spans.samples) | (table.num_computed_tokens[slots] >= table.next_event[slots])
    if outcomes:
        has_event[list(outcomes)] = True
    for row in true_rows(has_event):
        if not valid[row]:
            _drop_span(edit, table.read(slots.item(row)))
            continue
        outcome = _update_record(edit, spans, row, outcomes.get(row), computed_before.item(row))
        if outcome is not None or not goes_on[row]:
            goes_on[row] = False
            _conclude(edit, table.read(slots.item(row)), outcome, counts.item(row), spans.samples.item(row))
    return slots[goes_on], counts[goes_on]


def _cut_at_stop_tokens(spans: Spans, results: Results, counts: Ints) -> tuple[Ints, dict[int, Outcome]]:
    """Each row's tokens up to its first stop token, and the outcomes that are known from the results alone."""
    rows, outcomes = spans.rows, dict(results.outcomes)
    tokens = results.tokens.T
    may_stop = (tokens >= rows.min_stop_token) & (tokens <= rows.max_stop_token)
    for row in set(may_stop.nonzero()[1].tolist()):
        stop_tokens = rows.records[row].request.stop_tokens
        for count, token in enumerate(results.tokens[row, : counts[row]].tolist(), 1):
            if token in stop_tokens:
                counts[row], outcomes[row] = count, _STOP
                break
    return counts, outcomes


def _append_tokens(edit: Edit, slots: Ints, tokens: np.ndarray, counts: Ints) -> None:
    """Whole rows are copied. What lies past a row's count is overwritten by its next tokens."""
    table, tokens = edit.slots, tokens[:, : edit.config.lookahead]
    recent, num_tokens = table.recent_tokens.ravel(), table.num_tokens[slots]
    ends = slots * table.recent_tokens.shape[1] + num_tokens - table.num_recorded_tokens[slots]
    recent[np.add.outer(ends, np.arange(tokens.shape[1]))] = tokens
    table.num_tokens[slots] = num_tokens + counts
    gained = counts.nonzero()[0]
    table.last_token[slots[gained]], table.failures[slots[gained]] = tokens[gained, counts[gained] - 1], 0
    edit.count(generated_tokens=int(counts.sum()))


def _advance(edit: Edit, spans: Spans, counts: Ints, valid: Flags) -> None:
    """Moves each valid span's positions from scheduled to computed."""
    table, slots = edit.slots, spans.slots
    num_tokens = table.num_tokens[slots]
    computed = np.where(spans.samples, num_tokens - 1, spans.starts + spans.lengths)
    table.num_computed_tokens[slots] = np.where(valid, computed, table.num_computed_tokens[slots])
    table.num_pending_tokens[slots] -= spans.samples * valid
    table.in_flight[slots] -= 1
    if np.count_nonzero(short := valid & (counts < spans.samples)):
        # Any later plan is void, and until it is committed the request must look as if it had nothing to run.
        table.num_pending_tokens[slots[short]] = 0
        scheduled = np.where(table.in_flight[slots] > 0, num_tokens, computed)
        table.num_scheduled_tokens[slots[short]] = scheduled[short]


def _pace_drafts(edit: Edit, slots: Ints, drafted: Ints, counts: Ints) -> None:
    """A check misses if under a third of its drafts is accepted. After two misses in a row, drafting pauses."""
    table, checked = edit.slots, drafted > 0
    table.checking_drafts[slots] = False
    slots, drafted, accepted = slots[checked], drafted[checked], np.maximum(counts[checked] - 1, 0)
    misses = np.minimum(table.draft_misses[slots] + 1, _LONGEST_DRAFT_PAUSE.bit_length()) * (3 * accepted < drafted)
    pauses = np.minimum(2 ** (misses + 1), _LONGEST_DRAFT_PAUSE) * (misses > 1)
    table.draft_misses[slots], table.draft_resume_at[slots] = misses, table.num_tokens[slots] + pauses
    edit.count(drafts=int(drafted.sum()), accepted_drafts=int(accepted.sum()))


def _update_record(edit: Edit, spans: Spans, row: int, outcome: Outcome | None, computed_before: int) -> Outcome | None:
    """Gives a request's record its new tokens, and tells the KV cache. Returns how the request ends, if it does."""
    slots, slot = edit.slots, spans.slots.item(row)
    record, tokens, computed = slots.records[slot], slots.tokens(slot), slots.num_computed_tokens.item(slot)
    outcome = outcome or _check_stop(edit, record, len(tokens), computed)
    if outcome is not None and outcome.code is ErrorCode.NOT_FINITE:
        before = record.table._replace(num_computed_tokens=computed_before)
        table = edit.cache.retract(before, tokens, trusted=record.history.cached_tokens)
    else:
        # A decode's partial page is cached only when the request ends.
        table = edit.cache.cache(record.table, tokens, computed, tail=not spans.decoding[row])
    if table.num_computed_tokens > slots.num_scheduled_tokens.item(slot):
        slots.num_scheduled_tokens[slot] = table.num_computed_tokens  # A replay has jumped ahead.
    scored = max(record.scored, computed_before, table.num_computed_tokens)
    edit.store_record(record._replace(tokens=tokens, table=table, scored=scored))
    return outcome


def _check_stop(edit: Edit, record: RequestState, length: int, computed: int) -> Outcome | None:
    """How a request with `length` tokens ends, if it has reached one of its limits."""
    if computed == length and not record.request.samples:
        return _STOP
    if length >= record.limit:
        return _LENGTH
    if length > edit.max_tokens:
        message = f"the prompt and its output outgrew the pool at {length} tokens; raise num_pages or lower max_tokens"
        return Outcome.failure(ErrorCode.TOO_LARGE_FOR_POOL, message)
    return None


def _conclude(edit: Edit, state: RequestState, outcome: Outcome | None, count: int, samples: int) -> None:
    """Ends the request, or reports the token after its prefill. It has gained `count` of its span's `samples`."""
    new = tuple(state.tokens[len(state.tokens) - count :].tolist())
    if outcome is not None and outcome.code is None and state.request.role is Role.PREFILL:
        edit.enter(state, Phase.REMOTE)
    elif outcome is not None:
        edit.finish(state, outcome, new)
    elif new:
        edit.events.append(Event(state, new))
    elif samples and not state.in_flight:
        _rewind(edit, state)


def _drop_span(edit: Edit, state: RequestState) -> None:
    if state.phase is Phase.ENDED:
        edit.retire(state)
    else:
        computed = state.table.num_computed_tokens
        _rewind(edit, state._replace(in_flight=0, num_pending_tokens=0, num_scheduled_tokens=computed))


def _rewind(edit: Edit, state: RequestState) -> None:
    """A step ran past the request's committed tokens. If that cannot be undone, it starts again from the cache."""
    if edit.cache.rewinds:
        edit.store(state)
    else:
        edit.preempt(state)


def _not_finite(config: ResolvedConfig, request: Request) -> Outcome:
    fix = "try dtype='bfloat16' or 'float32'" if config.dtype == "float16" else "check the weights"
    if request.lora is not None:
        fix += f", and whether the adapter {request.params.lora!r} has diverged"
    if any(call.edits for call in request.calls):
        fix += ", and what the hooks return"
    if config.logits_processor is not None:
        fix += ", and what logits_processor returns"
    message = f"the model gave values that are not finite (NaN or infinity) in {config.dtype}; {fix}"
    return Outcome.failure(ErrorCode.NOT_FINITE, message)
