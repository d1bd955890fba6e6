"""The scheduler's half of disaggregated prefill, in which one engine prefills a request and another decodes it.

The decode side admits the request first, so that its pages are reserved, and it is `RECEIVING`. The prefill side
computes the prompt, samples a token, and keeps it `REMOTE` until it is cancelled, with an outcome that says if its
pages were pulled. Whatever goes wrong, the decode side can compute the prompt itself from the table that it has.

A deadline, a lease or a failed step may end `RECEIVING` while a message is on its way. So `receive` and `recompute`
leave a request in any other phase as it is.
"""

import dataclasses
import math

import numpy as np

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.block_table import Windows
from mirjax.scheduler.commit import apply_results
from mirjax.scheduler.edit import Edit
from mirjax.scheduler.plan import Events, Result, Results, Span, Spans
from mirjax.scheduler.requests import Phase, RequestState
from mirjax.scheduler.state import SchedulerState
from mirjax.types.errors import ErrorCode
from mirjax.types.request import Outcome


def receive(
    config: ResolvedConfig, state: SchedulerState, request_id: int, theirs: Windows, result: Result
) -> tuple[SchedulerState, Events]:
    """The pages that a `RECEIVING` request lacked are filled, from a table with `theirs` whose span gave `result`."""
    if not _is_receiving(state, request_id):
        return state, Events()
    edit = Edit(config, state, adds_tokens=True)
    edit.count(handovers=1)
    request = edit.enter(edit.get(request_id), Phase.RUNNING)
    table, length = edit.cache.receive(request.table, request.tokens, theirs), len(request.tokens)
    # From here on, it is as if the prompt's last position had just been run here.
    samples = int(request.request.samples)
    request = request._replace(table=table, num_scheduled_tokens=length, num_pending_tokens=samples, in_flight=1)
    last_chunk = Spans.of([Span(edit.store(request), length - 1, 1, samples)])
    last_chunk = dataclasses.replace(last_chunk, decoding=np.array([False]))
    apply_results(edit, last_chunk, Results.of([result]), valid=np.array([True]))
    return edit.result()


def recompute(config: ResolvedConfig, state: SchedulerState, request_id: int) -> tuple[SchedulerState, Events]:
    """A `RECEIVING` request will get nothing, so it is prefilled here."""
    if not _is_receiving(state, request_id):
        return state, Events()
    edit = Edit(config, state)
    _give_up(edit, edit.get(request_id))
    return edit.result()


def expire_leases(edit: Edit, now: float) -> None:
    for state in edit.handing_over():
        if state.lease is None:  # `commit` has no clock.
            edit.store(state._replace(lease=now + edit.config.peer_timeout_s))
        elif state.lease <= now:
            _give_up(edit, state)


def waits_until(state: SchedulerState) -> float | None:
    """If requests wait for another engine, the time by which `schedule` must run again though nothing else happens."""
    leases = [record.lease for record in state.slots.records if record is not None and record.handing_over]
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
