"""Requests come in, and are taken back."""

from collections.abc import Iterable

from mirjax.config import ResolvedConfig
from mirjax.errors import ErrorCode
from mirjax.request import Outcome, Request
from mirjax.scheduler.lifecycle import Edit
from mirjax.scheduler.plan import Event
from mirjax.scheduler.state import Phase, RequestState, SchedulerState

CANCELLED = Outcome.failure(ErrorCode.CANCELLED, "the request was cancelled")


def submit(
    config: ResolvedConfig, state: SchedulerState, request: Request, refusal: Outcome | None = None
) -> tuple[SchedulerState, tuple[Event, ...]]:
    """Queues a request. One that can never run, or that the caller has a `refusal` for, ends at once."""
    edit = Edit(config, state)
    most = len(request.prompt) + (request.params.max_tokens or config.max_model_len)
    table = state.cache.new_table(request.context_key)
    new = RequestState(request, request.prompt, table, min(most, config.max_length), edit.policy.rank(request))
    if refusal := refusal or _refusal(config, state, len(request.prompt)):
        edit.report_end(new, refusal)
    else:
        edit.arrive(new)
    return edit.state(), edit.events


def cancel(
    config: ResolvedConfig,
    state: SchedulerState,
    ids: Iterable[int] | None = None,
    outcome: Outcome = CANCELLED,
) -> tuple[SchedulerState, tuple[Event, ...]]:
    """Ends these requests, or all, in whatever phase they are. Those that have ended keep their status."""
    edit = Edit(config, state)
    for request_id in sorted(state.requests.keys()) if ids is None else ids:
        request = edit.requests.get(request_id)
        if request is not None and request.phase is not Phase.ENDED:
            edit.finish(request, outcome)
    return edit.state(), edit.events


def _refusal(config: ResolvedConfig, state: SchedulerState, length: int) -> Outcome | None:
    if length == 0:
        return Outcome.failure(ErrorCode.INVALID_PROMPT, "the prompt is empty; give at least one token")
    if length >= config.max_length:
        return Outcome.failure(
            ErrorCode.TOO_LONG_FOR_MODEL,
            f"the prompt has {length} tokens, which leaves no room for output in a context of "
            f"{config.max_model_len}; shorten it, raise max_model_len if the model allows, or set "
            "context_overflow='slide'",
        )
    if length > state.cache.max_tokens:
        return Outcome.failure(
            ErrorCode.TOO_LARGE_FOR_POOL,
            f"the prompt needs {-(-length // config.page_size)} pages, but the pool has "
            f"{state.cache.max_tokens // config.page_size}; "
            "raise num_pages or shorten the prompt",
        )
    if not config.enable_chunked_prefill and length > config.max_num_batched_tokens:
        return Outcome.failure(
            ErrorCode.TOO_LONG_FOR_STEP,
            f"the prompt has {length} tokens, but a step takes {config.max_num_batched_tokens} and chunked prefill "
            "is off; raise max_num_batched_tokens or set enable_chunked_prefill",
        )
    if config.max_waiting is not None and len(state.requests) - len(state.running) >= config.max_waiting:
        return Outcome.failure(
            ErrorCode.QUEUE_FULL,
            f"the queue is full with {config.max_waiting} requests; submit later or raise max_waiting",
        )
    return None
