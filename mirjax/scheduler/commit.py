"""`commit` takes in what a step gave, `recover` that it threw, and `restart` that the caches were given up."""

from collections.abc import Sequence

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.kinds import empty_cache
from mirjax.scheduler.budget import FAILURES_BEFORE_ISOLATION
from mirjax.scheduler.lifecycle import Edit
from mirjax.scheduler.plan import Event, Plan, Result, Span
from mirjax.scheduler.state import Phase, RequestState, SchedulerState, new_table
from mirjax.scheduler.step_limit import lowered
from mirjax.types.errors import ErrorCode
from mirjax.types.request import Outcome, Role, frozen_ints


def commit(
    config: ResolvedConfig, state: SchedulerState, plan: Plan, results: Sequence[Result]
) -> tuple[SchedulerState, tuple[Event, ...]]:
    """Appends each span's tokens, publishes the pages that it wrote, and ends the requests that are done."""
    edit = Edit(config, state)
    computed = generated = 0
    ended = Phase.ENDED
    for span, result in zip(plan.spans, results, strict=True):
        request, sampled = edit.requests[span.state.request.id], len(result.tokens)
        computed += span.length + (sampled - 1 if sampled > result.drafted else result.drafted)
        if span.encodes:
            edit.count(encodings=len(span.encodes), encoded_rows=sum(each.encoding.rows for each in span.encodes))
        if request.phase is ended:
            edit.retire(request._replace(in_flight=request.in_flight - 1))
        elif span.start != request.table.written:
            # It was planned on tokens that the step before did not give.
            _rewind(edit, request._replace(in_flight=0, pending=0, planned=request.table.written))
        else:
            generated += commit_span(edit, request, span, result)
    edit.count(computed_tokens=computed, generated_tokens=generated)
    return edit.result()


def recover(
    config: ResolvedConfig, state: SchedulerState, plan: Plan, cause: str, step_limit: int | None = None
) -> tuple[SchedulerState, tuple[Event, ...]]:
    """The state after `plan` threw, and took the caches and any later plan with it.

    Every request keeps its tokens and waits to be recomputed. One fails only if it keeps failing, at last alone.
    With a `step_limit`, the step was too large: later ones have at most so many tokens, and no request is blamed.
    """
    edit = Edit(config, state)
    edit.count(failed_steps=1)
    blamed = {span.state.id for span in plan.spans}
    if step_limit is not None:
        edit.step_limit, blamed = lowered(state.step_limit, step_limit, state.counters.steps), set()
    _lose_caches(edit, state.cache.fingerprint, cause, blamed)
    return edit.result()


def restart(
    config: ResolvedConfig, state: SchedulerState, fingerprint: bytes | None = None
) -> tuple[SchedulerState, tuple[Event, ...]]:
    """The state with empty caches, between steps. Every request keeps its tokens, and waits to be recomputed.

    With a `fingerprint`, the weights are new. A request that has no output yet then reads its prompt anew.
    """
    edit = Edit(config, state)
    _lose_caches(edit, fingerprint or state.cache.fingerprint, "the engine dropped its caches", blamed=set())
    edit.step_limit = None
    edit.count(weights_version=fingerprint is not None)
    for request in edit.state().requests.values():
        unread = fingerprint is not None and len(request.tokens) == len(request.request.prompt)
        table = new_table(edit.cache, request.request)
        edit.store(request._replace(table=table, scored=0 if unread else request.scored))
    return edit.result()


def _lose_caches(edit: Edit, fingerprint: bytes, cause: str, blamed: set[int]) -> None:
    edit.cache = empty_cache(edit.config, fingerprint)
    for request_id in edit.running + edit.holding:
        request = edit.requests[request_id]
        table = new_table(edit.cache, request.request)
        request = request._replace(table=table, in_flight=0, failures=request.failures + (request_id in blamed))
        if request.phase is Phase.ENDED:
            edit.retire(request)
        elif request.phase is Phase.REMOTE:
            edit.count(failed_handovers=1)
            edit.finish(request, Outcome.failure(ErrorCode.DEVICE_FAILURE, f"its pages were lost: {cause}"))
        elif request.phase is Phase.RECEIVING:
            edit.count(failed_handovers=1)
            edit.requeue(edit.enter(request, Phase.RUNNING))
        elif request.failures > FAILURES_BEFORE_ISOLATION:
            message = f"the device step failed {request.failures} times with this request, at last alone: {cause}"
            edit.finish(request, Outcome.failure(ErrorCode.DEVICE_FAILURE, message))
            edit.step_limit = None  # Smaller steps were no cure, so the others need not run in them.
        else:
            edit.requeue(request)


def commit_span(edit: Edit, state: RequestState, span: Span, result: Result) -> int:
    """Returns the number of tokens that the request took."""
    new, outcome = _judge(edit, state, span, result)
    tokens = frozen_ints(state.tokens, new, dtype=state.tokens.dtype) if new else state.tokens
    if outcome is not None and outcome.code is ErrorCode.NOT_FINITE:
        edit.cache, table = edit.cache.retract(state.table, tokens, trusted=state.history.cached_tokens)
    else:
        written = len(tokens) - 1 if span.samples else span.start + span.length
        # A decode leaves its partial page for later: listing it anew at every token would double a step's cost.
        edit.cache, table = edit.cache.publish(state.table, tokens, written, tail=not span.state.decoding)

    in_flight, pending, planned = state.in_flight - 1, state.pending - span.samples, state.planned
    if len(new) < span.samples:
        # Any later plan is void, and until it is committed the request must look as if it had nothing to run.
        pending, planned = 0, len(tokens) if in_flight else table.written
    elif planned < table.written:
        planned = table.written
    if result.drafted or state.drafting.checking:
        accepted = max(len(new) - 1, 0) if result.drafted else 0
        edit.count(drafts=result.drafted, accepted_drafts=accepted)
        state = state._replace(drafting=state.drafting.after(result.drafted, accepted, len(tokens)))
    state = state._replace(
        tokens=tokens,
        table=table,
        in_flight=in_flight,
        pending=pending,
        planned=planned,
        scored=state.scored if state.scored > table.written else table.written,
        failures=0 if new else state.failures,
    )
    if outcome is not None and outcome.code is None and state.request.role is Role.PREFILL:
        edit.enter(state, Phase.REMOTE)
    elif outcome is not None:
        edit.finish(state, outcome, new)
    elif span.samples and not new and not in_flight:
        _rewind(edit, state)
    else:
        edit.store(state)
        if new:
            edit.report(state, new)
    return len(new)


def _rewind(edit: Edit, state: RequestState) -> None:
    """A step ran past the request's committed tokens. If that cannot be undone, it starts again from the cache."""
    if edit.cache.rewinds:
        edit.store(state)
    else:
        edit.preempt(state, wanted=())


def _judge(edit: Edit, state: RequestState, span: Span, result: Result) -> tuple[tuple[int, ...], Outcome | None]:
    """The tokens that count, and the final status if they are the last."""
    new, stopped = result.tokens[: span.samples], False
    for token in state.request.stop_tokens:
        if token in new:
            new, stopped = new[: new.index(token) + 1], True
    if stopped:
        return new, Outcome("stop")
    length = len(state.tokens) + len(new)
    if result.failure is not None:
        return new, result.failure
    if result.stopped:
        return new, Outcome("stop")
    if not result.finite:
        fix = "try dtype='bfloat16' or 'float32'" if edit.config.dtype == "float16" else "check the weights"
        fix += ", and what logits_processor returns" * (edit.config.logits_processor is not None)
        message = f"the model gave values that are not finite (NaN or infinity) in {edit.config.dtype}; {fix}"
        return new, Outcome.failure(ErrorCode.NOT_FINITE, message)
    if not state.request.samples and span.start + span.length == length:
        return new, Outcome("stop")
    if length >= state.limit:
        return new, Outcome("length")
    if length > edit.max_tokens:
        message = f"the prompt and its output outgrew the pool at {length} tokens; raise num_pages or lower max_tokens"
        return new, Outcome.failure(ErrorCode.TOO_LARGE_FOR_POOL, message)
    return new, None
