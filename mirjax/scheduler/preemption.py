"""Running requests get the pages for their next token, and others lose theirs when the pool is full."""

import collections
from collections.abc import Iterable

from mirjax.kv_cache.interface import Need
from mirjax.scheduler.lifecycle import Edit
from mirjax.scheduler.state import Phase, RequestState


class Victims:
    """Requests with ids past `after`, in the order that they lose pages: waiters that hold some, then the running.

    It serves while nothing is admitted. The running are put in order once, or each victim would cost a whole batch.
    """

    def __init__(self, edit: Edit, *, after: int = -1) -> None:
        self._edit, self._after = edit, after
        self._line: collections.deque[RequestState] = collections.deque()

    def first(self, need: Need, *, but: int = -1) -> RequestState | None:
        """`but` is a waiter to spare."""
        edit, after, line = self._edit, self._after, self._line
        if edit.cache.waiters_help(need):
            waiters = _in_order(edit, (edit.requests[request_id] for request_id in edit.holding if request_id > after))
            if waiters := [state for state in waiters if state.id != but]:
                return waiters[0]
        while line and edit.requests[line[0].id].phase is not Phase.RUNNING:
            if line.popleft().starved:
                line.clear()  # Without it, the policy may have its say again.
        if not line and edit.config.preemption != "off":
            line += _in_order(edit, (state for state in edit.each_running() if state.id > after))
        return edit.requests[line[0].id] if line else None


def grow_running(edit: Edit) -> None:
    """The last victim in line is never reached, since any one request fits the pool. So one always advances."""
    room, running = edit.cache.room, edit.each_running()
    ending = len(running) < len(edit.running) and any(edit.requests[each].phase is Phase.ENDED for each in edit.running)
    victims = Victims(edit)
    for short in [state for state in running if room(state.table) < state.length]:
        state = edit.requests[short.id]  # It may have lost its pages to one before it.
        # Past either limit, the plan in flight is the request's last.
        if state.phase is Phase.RUNNING and state.length <= min(state.limit - 1, edit.max_tokens):
            need = edit.cache.need(state.table, state.length)
            # The pages of a request that has ended come back with the next commit, so rather sit this step out.
            if edit.cache.fits(need) or (not ending and _make_room(edit, state, need, victims)):
                edit.grow(state, state.length)


def _make_room(edit: Edit, state: RequestState, need: Need, victims: Victims) -> bool:
    """False if the request itself is next in line."""
    while not edit.cache.fits(need):
        victim = victims.first(need)
        assert victim is not None, "with no preemption, admission allocates all that a request needs"
        if victim.id == state.id:
            if not edit.each_handing_over():  # Soon those are gone, or are victims like any others.
                edit.preempt(victim, wanted=())
            return False
        edit.preempt(victim, wanted=need)
    return True


def _in_order(edit: Edit, requests: Iterable[RequestState]) -> list[RequestState]:
    newest_first = sorted(requests, key=lambda state: state.id, reverse=True)
    if any(state.starved for state in newest_first):
        # The policy that starved a request would also evict it first, and it would starve again.
        return newest_first
    chosen = {state.id: place for place, state in enumerate(edit.policy.order_victims(newest_first))}
    return sorted(newest_first, key=lambda state: chosen.get(state.id, len(chosen)))
