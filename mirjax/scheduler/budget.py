"""Splits a step's budget among the running requests. An encoder's rows count as tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.table import Encoded
from mirjax.scheduler.lifecycle import Edit
from mirjax.scheduler.plan import Plan
from mirjax.scheduler.state import RequestState, SchedulerState

# A request that has been in this many failed steps runs alone, so that the next failure is its own.
FAILURES_BEFORE_ISOLATION = 2


class Share(NamedTuple):
    """The tokens that a request computes, and what the encoder must do for them. `decodes` is `state.decoding`."""

    state: RequestState
    length: int
    encodes: tuple[Encoded, ...] = ()
    decodes: bool = False

    @property
    def cost(self) -> int:
        return self.length + sum(each.encoding.rows for each in self.encodes)


def split_budget(edit: Edit) -> list[Share]:
    budget, cache = edit.config.max_num_batched_tokens, edit.cache
    decodes, prefills = _ready(edit)
    # Only what cannot be cut may pass the step limit.
    limit = _limit(edit.config, edit)
    for_decode, for_prefill = edit.policy.split_budget(limit, len(decodes), sum(s.work for s in prefills))

    shares = decodes[: max(min(for_decode, limit), 0)]
    left, for_prefill = budget - len(shares), min(for_prefill, limit - len(shares))
    # Whatever the policy says, a step with something to run runs something.
    for_prefill = for_prefill if shares else max(for_prefill, 1)
    for state in prefills:
        if (room := min(for_prefill, left)) <= 0:
            break
        most = min(state.uncomputed, cache.horizon(state.table) - state.planned)
        if edit.config.enable_chunked_prefill and state.request.causal:
            share = _chunk(state, most, room, first=state is prefills[0])
        else:
            # Only a resumed request can be longer than a whole step, and that one is still cut.
            share = _share(state, min(most, budget))
        # An encoding is whole, and may be larger than any step. So the first in line may overdraw for one.
        if not 0 < (share.length if state is prefills[0] else share.cost) <= left:
            break
        shares.append(share)
        left, for_prefill = left - share.cost, for_prefill - share.cost
    return shares or decodes[:1]


def smaller_step(config: ResolvedConfig, states: Sequence[SchedulerState], plans: Sequence[Plan]) -> int | None:
    """The most tokens in a step after the replicas' `plans` ran out of memory. None if the largest cannot be cut."""
    shares = [[Share(span.state, span.length, span.encodes) for span in plan.spans] for plan in plans]
    costs = [sum(share.cost for share in plan) for plan in shares]
    replica = costs.index(max(costs))
    tokens = min(costs[replica], _limit(config, states[replica]))
    if tokens <= 1:
        return None
    (state, length, encodes, _), *others = shares[replica]
    can_be_cut = config.enable_chunked_prefill and state.request.causal and length > 1 and not encodes
    return tokens // 2 if others or can_be_cut else None


def _limit(config: ResolvedConfig, state: SchedulerState | Edit) -> int:
    budget = config.max_num_batched_tokens
    return budget if state.step_limit is None else min(state.step_limit.at(state.counters.steps), budget)


def _ready(edit: Edit) -> tuple[list[Share], list[RequestState]]:
    """A share for each request that could decode now, and the requests that could prefill."""
    room, horizon = edit.cache.room, edit.cache.horizon
    decodes: list[Share] = []
    prefills: list[RequestState] = []
    for state in edit.each_running():
        table, planned, length = state.table, state.planned, state.length
        if planned < length < state.limit and length <= room(table) and planned < horizon(table):
            if state.drafting.checking:
                continue
            if alone := state.failures >= FAILURES_BEFORE_ISOLATION:
                decodes, prefills = [], []
            if state.decoding:
                decodes.append(Share(state, 1, (), True))
            else:
                prefills.append(state)
            if alone:
                break
    return decodes, prefills


def _share(state: RequestState, length: int) -> Share:
    if not state.table.encoded:
        return Share(state, length)
    start, unencoded = state.planned, state.table.unencoded(state.planned)
    return Share(state, length, tuple(each for each in unencoded if each.encoding.is_read(start, start + length)))


def _chunk(state: RequestState, most: int, room: int, *, first: bool) -> Share:
    """The longest chunk that costs at most `room`. The `first` goes on through one encoding, even if that is more."""
    length, spent = min(most, room), 0
    for each in _share(state, length).encodes:
        readers = each.encoding.readers
        if (before := max(readers.start - state.planned, 0)) >= length:
            break
        if before + spent + each.encoding.rows < room:
            spent += each.encoding.rows
            length = min(length, room - spent)
        else:
            return _share(state, min(length, readers.stop - state.planned) if first and not spent else before)
    return _share(state, length)
