"""Running requests get the pages for their next token, and others lose theirs when the pool is full."""

from collections.abc import Iterable, Iterator

from mirjax.cache.interface import Need
from mirjax.scheduler.lifecycle import Edit
from mirjax.scheduler.state import Phase, RequestState


def grow_running(edit: Edit) -> None:
    """The last victim in line is never reached, since any one request fits the pool. So one always advances."""
    room = edit.cache.room
    for short in [state for state in edit.each_running() if room(state.table) < state.length]:
        state = edit.requests[short.id]  # It may have lost its pages to one before it.
        # Past either limit, the plan in flight is the request's last.
        if state.phase is Phase.RUNNING and state.length <= min(state.limit - 1, edit.max_tokens):
            _grow(edit, state)


def victims(edit: Edit, need: Need, *, after: int = -1) -> Iterator[RequestState]:
    """Requests with ids past `after`, in the order that they lose pages: waiters that hold some, then the running."""
    if edit.cache.waiters_help(need):
        yield from _in_order(edit, (edit.requests[request_id] for request_id in edit.holding if request_id > after))
    if edit.config.preemption != "off":
        yield from _in_order(edit, (state for state in edit.each_running() if state.id > after))


def _grow(edit: Edit, state: RequestState) -> None:
    need = edit.cache.need(state.table, state.length)
    while not edit.cache.fits(need):
        if any(edit.requests[request_id].phase is Phase.ENDED for request_id in edit.running):
            return  # Its pages come back with the next commit, so sit this step out.
        victim = next(victims(edit, need))
        if victim.id == state.id:
            if edit.each_handing_over():
                return  # Soon those are gone, or are victims like any others.
            edit.preempt(victim, wanted=())
            return
        edit.preempt(victim, wanted=need)
    edit.grow(state, state.length)


def _in_order(edit: Edit, requests: Iterable[RequestState]) -> list[RequestState]:
    newest_first = sorted(requests, key=lambda state: state.id, reverse=True)
    if any(state.starved for state in newest_first):
        # The policy that starved a request would also evict it first, and it would starve again.
        return newest_first
    chosen = {state.id: place for place, state in enumerate(edit.policy.order_victims(newest_first))}
    return sorted(newest_first, key=lambda state: chosen.get(state.id, len(chosen)))
