"""`submit` checks a new request and queues it, and `cancel` ends one."""

from collections.abc import Iterable

from mirjax.config import ResolvedConfig
from mirjax.scheduler.edit import Edit
from mirjax.scheduler.plan import Events
from mirjax.scheduler.requests import Phase, RequestState
from mirjax.scheduler.state import SchedulerState
from mirjax.types.errors import ErrorCode
from mirjax.types.request import Outcome, Request, Role

CANCELLED = Outcome.failure(ErrorCode.CANCELLED, "the request was cancelled")


def submit(
    config: ResolvedConfig, state: SchedulerState, request: Request, refusal: Outcome | None = None
) -> tuple[SchedulerState, Events]:
    """Queues a request. One that can never run, or that the caller has a `refusal` for, ends at once.

    A fork is an ordinary request, which finds its parent's pages in the prefix cache.
    """
    edit = Edit(config, state)
    new_tokens = request.max_new_tokens or request.params.max_tokens or config.max_model_len
    most = min(len(request.prompt) + new_tokens, config.max_length)
    limit = most if request.samples and request.role is not Role.PREFILL else len(request.prompt) + 1
    table = state.cache.new_table(config, request)
    new = RequestState(request, request.prompt, table, limit, edit.policy.rank(request), scored=request.reported)
    if refusal := refusal or _refusal(config, state, request):
        edit.report_end(new, refusal)
    else:
        _share_pages(edit, request.parent)
        edit.arrive(new)
    return edit.result()


def cancel(
    config: ResolvedConfig,
    state: SchedulerState,
    ids: Iterable[int] | None = None,
    outcome: Outcome = CANCELLED,
) -> tuple[SchedulerState, Events]:
    """Ends these requests, or all, in whatever phase they are. Those that have ended keep their status."""
    edit = Edit(config, state)
    for request_id in sorted(state.requests) if ids is None else ids:
        if request_id in edit and (request := edit.get(request_id)).phase is not Phase.ENDED:
            edit.finish(request, outcome)
    return edit.result()


def _share_pages(edit: Edit, request_id: int | None) -> None:
    """Puts a running request's last, partial page into the prefix cache. Any other request's is there already."""
    if request_id is not None and request_id in edit and (state := edit.get(request_id)).phase is Phase.RUNNING:
        edit.cache.share(state.table, state.tokens)


def _refusal(config: ResolvedConfig, state: SchedulerState, request: Request) -> Outcome | None:
    length = len(request.prompt)
    if length == 0:
        return Outcome.failure(ErrorCode.INVALID_PROMPT, "the prompt is empty; give at least one token")
    if max(length + request.samples, request.source_length) > config.max_length:
        why = "which leaves no room for output in" if request.samples and not request.source_length else "more than"
        part = "target, with its start token," if 0 < request.source_length < length else "prompt"
        slide = ", or set context_overflow='slide'" if config.can_slide and request.causal else ""
        return Outcome.failure(
            ErrorCode.TOO_LONG_FOR_MODEL,
            f"the {part} has {max(length, request.source_length)} tokens, {why} a context of {config.max_model_len}; "
            f"shorten it, or raise max_model_len if the model allows{slide}",
        )
    if length > state.cache.max_tokens:
        return Outcome.failure(
            ErrorCode.TOO_LARGE_FOR_POOL,
            f"the prompt needs {-(-length // config.page_size)} pages, but the pool has "
            f"{state.cache.max_tokens // config.page_size}; "
            "raise num_pages or shorten the prompt",
        )
    if (pages := sum(-(-each.length // config.page_size) for each in request.encodings)) > (config.encoder_pages or 0):
        return Outcome.failure(
            ErrorCode.TOO_LARGE_FOR_POOL,
            f"the encoder's outputs for the prompt need {pages} pages, but their pool has {config.encoder_pages}; "
            f"raise encoder_pages, or {'shorten the prompt' if request.source_length else 'give smaller images'}",
        )
    if not config.enable_chunked_prefill and request.prompt_length > config.max_num_batched_tokens:
        return Outcome.failure(
            ErrorCode.TOO_LONG_FOR_STEP,
            f"the prompt has {length} tokens, but a step takes {config.max_num_batched_tokens} and chunked prefill "
            "is off; raise max_num_batched_tokens or set enable_chunked_prefill",
        )
    if not request.causal and length > config.max_num_batched_tokens:
        return Outcome.failure(
            ErrorCode.TOO_LONG_FOR_STEP,
            f"the prompt has {length} tokens, which an encoder reads at once, but a step takes "
            f"{config.max_num_batched_tokens}; raise max_num_batched_tokens",
        )
    if config.max_waiting is not None and len(state.waiting) >= config.max_waiting:
        return Outcome.failure(
            ErrorCode.QUEUE_FULL,
            f"the queue is full with {config.max_waiting} requests; submit later or raise max_waiting",
        )
    return None
