"""The scheduler's answer when the KV cache is lost: `recover` after a step that threw, and `restart` on purpose.

Every request keeps its tokens, and waits to be recomputed.
"""

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.coordinator import KVCacheCoordinator, KVCacheState
from mirjax.scheduler.budget import FAILURES_BEFORE_ISOLATION
from mirjax.scheduler.edit import Edit
from mirjax.scheduler.plan import Events, Plan
from mirjax.scheduler.requests import Phase
from mirjax.scheduler.state import SchedulerState, StepLimit
from mirjax.types.errors import ErrorCode
from mirjax.types.request import Outcome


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

    With a `fingerprint`, the weights are new. A request that has no output yet then scores its prompt anew.
    """
    edit, empty = Edit(config, state), KVCacheState.empty(config, fingerprint or state.cache.fingerprint)
    _lose_cache(edit, state, empty, "the engine dropped its caches", blamed=set())
    edit.step_limit = None
    edit.count(weights_version=fingerprint is not None)
    for waiter in edit.waiting.values():
        scores_anew = fingerprint is not None and len(waiter.tokens) == len(waiter.request.prompt)
        table = empty.new_table(config, waiter.request)
        edit.store(waiter._replace(table=table, scored=0 if scores_anew else waiter.scored))
    return edit.result()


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
