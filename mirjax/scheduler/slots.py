"""The slot table: the running requests as columns, so that a step advances all of them with a few array operations."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from mirjax.scheduler.requests import Phase, RequestState
from mirjax.types.request import Tokens, frozen_ints

Ints = Int[np.ndarray, " rows"]
Flags = Bool[np.ndarray, " rows"]


class SlotTable(NamedTuple):
    """A row for each slot. In a `SchedulerState` or a `Plan` its arrays are read-only; an `Edit` works on a copy.

    A request's record changes only at admission, at a page boundary, at a preemption and at its end. In between, its
    counters and latest tokens are here alone, and `read` puts the two together.

    Attributes:
        records: Each slot's request, as it was when it last needed Python. None for a free slot.
        recent_tokens: The tokens that follow the record's, which has `num_recorded_tokens`.
        num_scheduled_tokens, ..., checking_drafts: As in `RequestState`.
        shared_steps, shared_tokens, preemptions: As in `History`.
        num_tokens: The prompt and the committed output. `last_token` is the last of them.
        room, horizon: The positions that it has pages for, and those that plans may write before the next commit.
        next_event: The `num_computed_tokens` at which it needs Python: its next page boundary, or its limit.
        min_stop_token, max_stop_token: Only a token in this range can be one of its stop tokens.
        running, ended: Its phase is that. With neither, an occupied slot waits for another engine.
        awaits_encoder: It has an image or a source that no committed step has encoded.
        returns_activations, constrained: As in `Request` and `SamplingParams`.
    """

    records: Sequence[Any]
    recent_tokens: Int[np.ndarray, "rows tokens"]

    num_scheduled_tokens: Ints
    num_pending_tokens: Ints
    in_flight: Ints
    last_step: Ints
    failures: Ints
    draft_misses: Ints
    draft_resume_at: Ints
    shared_steps: Ints
    shared_tokens: Ints
    preemptions: Ints
    request_id: Ints
    num_tokens: Ints
    num_recorded_tokens: Ints
    num_computed_tokens: Ints
    last_token: Ints
    prompt_length: Ints
    limit: Ints
    room: Ints
    horizon: Ints
    next_event: Ints
    min_stop_token: Ints
    max_stop_token: Ints

    checking_drafts: Flags
    running: Flags
    ended: Flags
    awaits_encoder: Flags
    returns_activations: Flags
    constrained: Flags

    @staticmethod
    def empty(rows: int, recent_tokens: int) -> SlotTable:
        """A writable table of free slots, each with room for so many recent tokens."""
        ints, flags = np.zeros((_INT_COLUMNS, rows), np.int64), np.zeros((_FLAG_COLUMNS, rows), np.bool_)
        return SlotTable([None] * rows, np.zeros((rows, recent_tokens), np.int32), *ints, *flags)

    def copy(self) -> SlotTable:
        """A writable copy."""
        return SlotTable(list(self.records), *[column.copy() for column in self[1:]])

    def take(self, slots: Ints) -> SlotTable:
        """A writable copy of these rows."""
        records = list(map(self.records.__getitem__, slots.tolist()))
        return SlotTable(records, *[column[slots] for column in self[1:]])

    def freeze(self) -> SlotTable:
        """Makes the arrays read-only, in place."""
        for column in self[1:]:
            column.setflags(write=False)
        return SlotTable(tuple(self.records), *self[1:])

    @property
    def length(self) -> Ints:
        """As in `RequestState`."""
        return self.num_tokens + self.num_pending_tokens

    @property
    def decoding(self) -> Flags:
        """As in `RequestState`."""
        scheduled = self.num_scheduled_tokens
        needs_encoder = self.awaits_encoder & (self.num_computed_tokens >= scheduled)
        return (self.length - 1 == scheduled) & (scheduled >= self.prompt_length) & ~needs_encoder

    def tokens(self, row: int) -> Tokens:
        recorded = self.records[row].tokens
        count = self.num_tokens.item(row) - len(recorded)
        return frozen_ints(recorded, self.recent_tokens[row, :count], dtype=recorded.dtype) if count else recorded

    def read(self, row: int) -> RequestState:
        """The request's current state."""
        record = self.records[row]
        table, scored, history = record.table, record.scored, record.history
        if (computed := self.num_computed_tokens.item(row)) != table.num_computed_tokens:
            table, scored = table._replace(num_computed_tokens=computed), max(scored, computed)
        if (shared_steps := self.shared_steps.item(row)) != history.shared_steps:
            history = history._replace(shared_steps=shared_steps, shared_tokens=self.shared_tokens.item(row))
        counters = {name: column.item(row) for name, column in zip(_COUNTERS, _counters_of(self), strict=True)}
        return record._replace(tokens=self.tokens(row), table=table, scored=scored, history=history, **counters)

    def write(self, row: int, state: RequestState) -> None:
        """The inverse of `read`. The caller sets `room`, `horizon` and `next_event`, which follow from the KV cache."""
        request, history = state.request, state.history
        for column, value in zip(_counters_of(self), _counters_of(state), strict=True):
            column[row] = value
        self.shared_steps[row], self.shared_tokens[row] = history.shared_steps, history.shared_tokens
        self.preemptions[row], self.limit[row] = history.preemptions, state.limit
        self.num_tokens[row], self.last_token[row] = len(state.tokens), state.tokens[-1]
        self.running[row], self.ended[row] = state.phase is Phase.RUNNING, state.phase is Phase.ENDED
        if self.records[row] is None or self.records[row].request is not request:
            self.request_id[row], self.prompt_length[row] = request.id, len(request.prompt)
            self.min_stop_token[row] = min(request.stop_tokens, default=0)
            self.max_stop_token[row] = max(request.stop_tokens, default=-1)
            self.returns_activations[row] = request.returns_activations
            self.constrained[row] = request.params.constrained
        self.write_record(row, state)

    def write_record(self, row: int, record: RequestState) -> None:
        """Replaces the record with one whose tokens and block table are current. The counters stay as they are."""
        self.records[row] = record  # type: ignore[index]
        self.num_recorded_tokens[row] = len(record.tokens)
        self.num_computed_tokens[row] = record.table.num_computed_tokens
        encoded = record.table.encoded
        self.awaits_encoder[row] = bool(encoded) and not all(encoding.ready for encoding in encoded)

    def clear(self, row: int) -> None:
        """Frees a slot. Its other columns mean nothing until the next `write`."""
        self.records[row] = None  # type: ignore[index]
        self.running[row] = self.ended[row] = False


_FLAG_COLUMNS = len(SlotTable._fields) - SlotTable._fields.index("checking_drafts")
_INT_COLUMNS = len(SlotTable._fields) - 2 - _FLAG_COLUMNS
# The fields of `RequestState` that change in every step, each of which has a column of the same name.
_COUNTERS = (
    *("num_scheduled_tokens", "num_pending_tokens", "in_flight", "last_step", "failures"),
    *("draft_misses", "draft_resume_at", "checking_drafts"),
)
_counters_of = operator.attrgetter(*_COUNTERS)
