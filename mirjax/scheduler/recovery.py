"""The scheduler's answer when the KV cache is lost or outdated. Every request keeps its tokens.

After `recover` from a step that threw, and after a `restart`, all wait to be recomputed. After `reweight`, those that
were generating go on.
"""

import dataclasses

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.coordinator import KVCacheCoordinator, KVCacheState
from mirjax.scheduler.budget import FAILURES_BEFORE_ISOLATION
from mirjax.scheduler.edit import Edit
from mirjax.scheduler.plan import Events, Plan
from mirjax.scheduler.requests import History, Phase, RequestState
from mirjax.scheduler.state import SchedulerState, StepLimit
from mirjax.types.errors import ErrorCode
from mirjax.types.request import Outcome, Role


def recover(
    config: ResolvedConfig, state: SchedulerState, plan: Plan, cause: str, step_limit: int | None = None
) -> tuple[SchedulerState, Events]:
    """The state after `plan` threw, and took the KV cache and any later plan with it.

    A request fails only if it keeps failing, at last alone. With a `step_limit`, the step was too large: later ones
    have at most so many tokens, and no request is blamed.
    """
    edit = Edit(config, state)
    edit.count(failed_steps=1)
    blamed = set(plan.spans.rows.request_id.tolist())
    if step_limit is not None:
        edit.step_limit, blamed = StepLimit.lowered(state.step_limit, step_limit, state.counters.steps), set()
    _lose_cache(edit, state, KVCacheState.empty(config, state.cache.fingerprint), cause, blamed)
    return edit.result()


def restart(
    config: ResolvedConfig, state: SchedulerState, fingerprint: bytes | None = None
) -> tuple[SchedulerState, Events]:
    """The state with an empty KV cache, between steps.

    With a `fingerprint`, the weights are new. A request that has no output yet then reads its prompt anew.
    """
    edit, empty = Edit(config, state), KVCacheState.empty(config, fingerprint or state.cache.fingerprint)
    _lose_cache(edit, state, empty, "the engine dropped its caches", blamed=set())
    edit.step_limit = None
    if fingerprint is not None:
        _start_on_new_weights(edit)
    else:
        for waiter in edit.waiting.values():
            edit.store(waiter._replace(table=edit.cache.new_table(waiter.request)))
    return edit.result()


def reweight(config: ResolvedConfig, state: SchedulerState, fingerprint: bytes) -> tuple[SchedulerState, Events]:
    """The state for new weights, between steps. Running requests keep their K and V, which no other will ever read."""
    edit = Edit(config, dataclasses.replace(state, cache=state.cache._replace(fingerprint=fingerprint)))
    for request_id in state.running + state.holding:
        old = edit.get(request_id)
        stale = old._replace(table=old.table.unshared(), history=old.history._replace(stale=True))
        if old.phase is Phase.PREEMPTED or (old.phase is Phase.RUNNING and _needs_one_version(old)):
            edit.requeue(stale)
        else:
            edit.store(stale._replace(history=_updated(stale)))
    edit.cache.clear()
    _start_on_new_weights(edit)
    return edit.result()


def _needs_one_version(state: RequestState) -> bool:
    """A score or an embedding of mixed weights would be of no use. Another engine would cache a prefill's pages."""
    request = state.request
    return request.role is Role.PREFILL or (request.reading is not None and not state.output_length)


def _start_on_new_weights(edit: Edit) -> None:
    """Gives the waiting requests, which hold no pages, the new weights' keys."""
    edit.count(weights_version=1)
    for waiter in edit.waiting.values():
        history = _updated(waiter).recomputed(waiter.output_length)
        scored = waiter.scored if waiter.output_length else 0
        edit.store(waiter._replace(table=edit.cache.new_table(waiter.request), history=history, scored=scored))


def _updated(state: RequestState) -> History:
    return state.history._replace(stale=True, updated_at=(*state.history.updated_at, state.output_length))


def _lose_cache(edit: Edit, before: SchedulerState, empty: KVCacheState, cause: str, blamed: set[int]) -> None:
    edit.cache = KVCacheCoordinator(edit.config, empty)
    for request_id in before.running + before.holding:
        state = edit.get(request_id)
        if state.phase is Phase.RECEIVING:
            edit.count(failed_handovers=1)
            state = edit.enter(state, Phase.RUNNING)
        table, failures = empty.new_table(edit.config, state.request), state.failures + (request_id in blamed)
        state = state._replace(table=table, in_flight=0, failures=failures)
        if state.phase is Phase.ENDED:
            edit.retire(state)
        elif state.phase is Phase.REMOTE:
            edit.count(failed_handovers=1)
            edit.finish(state, Outcome.failure(ErrorCode.DEVICE_FAILURE, f"its pages were lost: {cause}"))
        elif failures > FAILURES_BEFORE_ISOLATION:
            message = f"the device step failed {failures} times with this request, at last alone: {cause}"
            edit.finish(state, Outcome.failure(ErrorCode.DEVICE_FAILURE, message))
            edit.step_limit = None  # Smaller steps were no cure, so the others need not run in them.
        else:
            edit.requeue(state)
