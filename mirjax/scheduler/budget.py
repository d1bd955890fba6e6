"""Splits a step's token budget among the running requests: decodes, and chunks of prefill.

An encoder's rows count as tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.block_table import Encoded
from mirjax.scheduler.edit import Edit
from mirjax.scheduler.plan import Plan
from mirjax.scheduler.requests import RequestState
from mirjax.scheduler.slots import Ints
from mirjax.scheduler.state import SchedulerState

# A request that has been in this many failed steps runs alone, so that the next failure is its own.
FAILURES_BEFORE_ISOLATION = 2


class Chunk(NamedTuple):
    """The tokens that a request prefills in a step, and what the encoder must do for them."""

    state: RequestState
    length: int
    encodes: tuple[Encoded, ...] = ()

    @property
    def cost(self) -> int:
        return self.length + sum(encoded.encoding.rows for encoded in self.encodes)


class Shares(NamedTuple):
    """Who runs in a step: the slots that decode one token each, and the chunks of prefill."""

    decodes: Ints
    prefills: list[Chunk]

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.decodes) + len(self.prefills)


def split_budget(edit: Edit) -> Shares:
    budget = edit.config.max_num_batched_tokens
    ready, prefills = _ready(edit)
    # Only what cannot be cut may pass the step limit.
    limit = _limit(edit.config, edit)
    for_decode, for_prefill = edit.policy.split_budget(limit, len(ready), sum(state.work for state in prefills))

    decodes, chunks = ready[: max(min(for_decode, limit), 0)], []
    left, for_prefill = budget - len(decodes), min(for_prefill, limit - len(decodes))
    if not len(decodes):
        for_prefill = max(for_prefill, 1)  # Whatever the policy says, a step with something to run runs something.
    for state in prefills:
        if (room := min(for_prefill, left)) <= 0:
            break
        first = state is prefills[0]
        most = min(state.uncomputed, edit.slots.horizon.item(state.slot) - state.num_scheduled_tokens)
        if edit.config.enable_chunked_prefill and state.request.causal:
            chunk = _longest_chunk(state, most, room, first=first)
        else:
            # Only a resumed request can be longer than a whole step, and that one is still cut.
            chunk = _chunk(state, min(most, budget))
        # An encoding is whole, and may be larger than any step. So the first in line may overdraw for one.
        if not 0 < (chunk.length if first else chunk.cost) <= left:
            break
        chunks.append(chunk)
        left, for_prefill = left - chunk.cost, for_prefill - chunk.cost
    return Shares(decodes if len(decodes) or chunks else ready[:1], chunks)


def smaller_step(config: ResolvedConfig, states: Sequence[SchedulerState], plans: Sequence[Plan]) -> int | None:
    """The most tokens in a step after the replicas' `plans` ran out of memory. None if the largest cannot be cut."""
    chunks = [[Chunk(span.state, span.length, span.encodes) for span in plan.spans] for plan in plans]
    costs = [sum(chunk.cost for chunk in plan) for plan in chunks]
    replica = costs.index(max(costs))
    tokens = min(costs[replica], _limit(config, states[replica]))
    if tokens <= 1:
        return None
    (state, length, encodes), *others = chunks[replica]
    can_be_cut = config.enable_chunked_prefill and state.request.causal and length > 1 and not encodes
    return tokens // 2 if others or can_be_cut else None


def _limit(config: ResolvedConfig, state: SchedulerState | Edit) -> int:
    budget = config.max_num_batched_tokens
    return budget if state.step_limit is None else min(state.step_limit.at(state.counters.steps), budget)


def _ready(edit: Edit) -> tuple[Ints, list[RequestState]]:
    """The slots that could decode now, and the requests that could prefill."""
    table = edit.slots
    scheduled, length = table.num_scheduled_tokens, table.length
    has_work = table.running & ~table.checking_drafts & (scheduled < length) & (length < table.limit)
    ready = edit.where(has_work & (length <= table.room) & (scheduled < table.horizon))
    if len(suspects := ready[table.failures[ready] >= FAILURES_BEFORE_ISOLATION]):
        ready = suspects[:1]
    decoding = table.decoding[ready]
    return ready[decoding], list(map(table.read, ready[~decoding].tolist()))


def _chunk(state: RequestState, length: int) -> Chunk:
    start = state.num_scheduled_tokens
    unencoded = state.table.unencoded(start)
    return Chunk(state, length, tuple(one for one in unencoded if one.encoding.is_read(start, start + length)))


def _longest_chunk(state: RequestState, most: int, room: int, *, first: bool) -> Chunk:
    """The longest chunk that costs at most `room`. The `first` goes on through one encoding, even if that is more."""
    length, spent, start = min(most, room), 0, state.num_scheduled_tokens
    for encoding, _, _ in _chunk(state, length).encodes:
        if (before := max(encoding.readers.start - start, 0)) >= length:
            break
        if before + spent + encoding.rows >= room:
            return _chunk(state, min(length, encoding.readers.stop - start) if first and not spent else before)
        spent += encoding.rows
        length = min(length, room - spent)
    return _chunk(state, length)
