"""Running requests get the pages for their next token. When the pool is full, others are preempted for that."""

import collections
from collections.abc import Iterable

from mirjax.kv_cache.coordinator import Need
from mirjax.scheduler.edit import Edit
from mirjax.scheduler.requests import RequestState


class Victims:
    """Requests with ids past `after`, in the order that they lose pages: waiters that hold some, then the running.

    It serves while nothing is admitted. The running are put in order once, or each victim would cost a whole batch.
    """

    def __init__(self, edit: Edit, *, after: int = -1) -> None:
        self._edit, self._after = edit, after
        self._line: collections.deque[RequestState] = collections.deque()

    def first(self, need: Need, *, but: int = -1) -> RequestState | None:
        """The next to preempt for `need`. `but` is a waiter to spare."""
        edit, after, line = self._edit, self._after, self._line
        if edit.cache.waiters_help(need):
            waiters = _in_order(edit, (edit.waiting[request_id] for request_id in edit.holding if request_id > after))
            if waiters := [state for state in waiters if state.id != but]:
                return waiters[0]
        while line and line[0].id not in edit.slot_of:
            if line.popleft().starved:
                line.clear()  # Without it, the policy may have its say again.
        if not line and edit.config.preemption != "off":
            line += _in_order(edit, edit.read_where(edit.slots.running & (edit.slots.request_id > after)))
        return edit.get(line[0].id) if line else None


def grow_running(edit: Edit) -> None:
    """Any one request fits the pool, so the last victim in line is never reached, and one request always advances."""
    table, length = edit.slots, edit.slots.length
    # Past either limit, the plan in flight is the request's last.
    short = edit.where(table.running & (table.room < length) & (length < table.limit) & (length <= edit.max_tokens))
    if edit.try_grow(short.tolist(), length[short].tolist()):
        return
    # The pages of a request that has ended come back with the next commit, so it is better to sit this step out.
    may_preempt, victims = not table.ended.any(), Victims(edit)
    for slot, tokens in zip(short.tolist(), length[short].tolist(), strict=True):
        if (record := table.records[slot]) is None:
            continue  # It was preempted for one before it.
        need = edit.cache.need_to_grow([record.table], [tokens])
        if edit.cache.fits(need) or (may_preempt and _make_room(edit, record.id, need, victims)):
            edit.try_grow([slot], [tokens])


def _make_room(edit: Edit, request_id: int, need: Need, victims: Victims) -> bool:
    """Preempts until `need` fits. Returns False if the request itself is next in line."""
    while not edit.cache.fits(need):
        victim = victims.first(need)
        assert victim is not None, "with no preemption, admission allocates all that a request needs"
        if victim.id == request_id:
            if not edit.handing_over():  # Soon those are gone, or are victims like any others.
                edit.preempt(victim)
            return False
        edit.preempt(victim, need)
    return True


def _in_order(edit: Edit, requests: Iterable[RequestState]) -> list[RequestState]:
    newest_first = sorted(requests, key=lambda state: state.id, reverse=True)
    if any(state.starved for state in newest_first):
        # The policy that starved a request would also evict it first, and it would starve again.
        return newest_first
    chosen = {state.id: place for place, state in enumerate(edit.policy.order_victims(newest_first))}
    return sorted(newest_first, key=lambda state: chosen.get(state.id, len(chosen)))
