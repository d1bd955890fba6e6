"""A request is prefilled on one engine and decoded on another.

The decode side admits it first, so that its room is reserved, and it is `RECEIVING`. The prefill side computes the
prompt, samples a token, and keeps it `REMOTE` until it is cancelled, with an outcome that says if it was pulled.
Whatever goes wrong, the decode side's table is a sound start for computing the prompt itself. A deadline,
a lease or a failed step may end `RECEIVING` while news is on its way, so news for any other phase changes nothing.
"""

import math

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.table import Windows
from mirjax.scheduler.commit import commit_span
from mirjax.scheduler.lifecycle import Edit
from mirjax.scheduler.plan import Event, Result, Span
from mirjax.scheduler.state import Phase, RequestState, SchedulerState
from mirjax.types.errors import ErrorCode
from mirjax.types.request import Outcome


def receive(
    config: ResolvedConfig, state: SchedulerState, request_id: int, theirs: Windows, result: Result
) -> tuple[SchedulerState, tuple[Event, ...]]:
    """The pages that a `RECEIVING` request lacked are filled, from a table with `theirs` whose span gave `result`."""
    if not _is_receiving(state, request_id):
        return state, ()
    edit = Edit(config, state)
    request = edit.enter(edit.requests[request_id], Phase.RUNNING)
    edit.cache, table = edit.cache.receive(request.table, request.tokens, theirs)
    # From here on, it is as if the prompt's last position had just been run here.
    samples = int(request.request.samples)
    request = request._replace(table=table, planned=table.written, pending=samples, in_flight=1)
    generated = commit_span(edit, request, Span(request, table.written - 1, 1, samples), result)
    edit.count(handovers=1, generated_tokens=generated)
    return edit.result()


def recompute(
    config: ResolvedConfig, state: SchedulerState, request_id: int
) -> tuple[SchedulerState, tuple[Event, ...]]:
    """A `RECEIVING` request will get nothing, so it is prefilled here."""
    if not _is_receiving(state, request_id):
        return state, ()
    edit = Edit(config, state)
    _give_up(edit, edit.requests[request_id])
    return edit.result()


def expire_leases(edit: Edit, now: float) -> None:
    for state in edit.each_handing_over():
        if state.lease is None:  # `commit` has no clock.
            edit.store(state._replace(lease=now + edit.config.peer_timeout_s))
        elif state.lease <= now:
            _give_up(edit, state)


def waits_until(state: SchedulerState) -> float | None:
    """If hand-overs are under way, the time by which `schedule` must run again though nothing else has happened."""
    leases = [own.lease for request_id in state.running if (own := state.requests[request_id]).handing_over]
    if not leases:
        return None
    deadline = state.deadlines.first()[0][0] if state.deadlines else math.inf
    return min(deadline, *(-math.inf if lease is None else lease for lease in leases))


def _is_receiving(state: SchedulerState, request_id: int) -> bool:
    return request_id in state.requests and state.requests[request_id].phase is Phase.RECEIVING


def _give_up(edit: Edit, state: RequestState) -> None:
    edit.count(failed_handovers=1)
    if state.phase is Phase.RECEIVING:
        edit.enter(state, Phase.RUNNING)
    else:
        message = f"its pages were not pulled within {edit.config.peer_timeout_s:g} s; raise peer_timeout_s"
        edit.finish(state, Outcome.failure(ErrorCode.TIMED_OUT, message))
