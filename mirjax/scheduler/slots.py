"""The slot table: the running requests as columns, so that a step advances all of them with a few array operations."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from mirjax.scheduler.requests import Phase, RequestState
from mirjax.types.request import Tokens, frozen_ints

Ints = Int[np.ndarray, " rows"]
Flags = Bool[np.ndarray, " rows"]
COLUMNS: dict[str, list[str]] = {"ints": [], "flags": []}


class _Column:
    """Names one line of a table's `ints` or `flags`. It is read as a view, so writing to it changes the table."""

    def __init__(self, block: str) -> None:
        self._block, self._index = block, len(COLUMNS[block])
        COLUMNS[block].append("")

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = COLUMNS[self._block][self._index] = name

    def __get__(self, table: SlotTable, owner: type) -> np.ndarray:
        views = vars(table)  # All of the block's go there at once, and later reads find them without this call.
        views.update(zip(COLUMNS[self._block], getattr(table, self._block), strict=True))
        return views[self._name]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SlotTable:
    """A row for each slot. In a `SchedulerState` or a `Plan` its arrays are read-only; an `Edit` works on a copy.

    A request's record changes only at admission, at a page boundary, at a preemption and at its end. In between, its
    counters and latest tokens are here alone, and `read` puts the two together.

    Attributes:
        records: Each row's request, as it was when it last needed Python. None for a free slot.
        recent_tokens: By slot, the tokens that follow the record's.
        ints, flags: The columns below, in two arrays, so that one operation copies them all.
    """

    records: Sequence[Any]
    recent_tokens: Int[np.ndarray, "slots tokens"]
    ints: Int[np.ndarray, "columns rows"]
    flags: Bool[np.ndarray, "columns rows"]

    # As in `RequestState`, its `History` and its `BlockTable`.
    num_scheduled_tokens = _Column("ints")
    num_pending_tokens = _Column("ints")
    num_computed_tokens = _Column("ints")
    in_flight = _Column("ints")
    last_step = _Column("ints")
    failures = _Column("ints")
    draft_misses = _Column("ints")
    draft_resume_at = _Column("ints")
    checking_drafts = _Column("flags")
    shared_steps = _Column("ints")
    shared_tokens = _Column("ints")
    preemptions = _Column("ints")
    limit = _Column("ints")

    # The prompt and the committed output: their length, how many of them the record has, and the last.
    num_tokens = _Column("ints")
    num_recorded_tokens = _Column("ints")
    last_token = _Column("ints")

    # The positions that it has pages for, and those that plans may write before the next commit.
    room = _Column("ints")
    horizon = _Column("ints")
    # The `num_computed_tokens` at which it needs Python: its next page boundary, or its limit.
    next_event = _Column("ints")

    # Its phase. With neither flag, an occupied slot waits for another engine.
    running = _Column("flags")
    ended = _Column("flags")
    # It has an image or a source that no committed step has encoded.
    awaits_encoder = _Column("flags")

    # Facts of its request. Only a token from the least to the greatest of its stop tokens can be one.
    request_id = _Column("ints")
    prompt_length = _Column("ints")
    min_stop_token = _Column("ints")
    max_stop_token = _Column("ints")
    returns_activations = _Column("flags")
    constrained = _Column("flags")

    @staticmethod
    def empty(rows: int, recent_tokens: int) -> SlotTable:
        """A writable table of free slots, each with room for so many recent tokens."""
        ints, flags = np.zeros((len(COLUMNS["ints"]), rows), np.int64), np.zeros((len(COLUMNS["flags"]), rows), bool)
        return SlotTable([None] * rows, np.zeros((rows, recent_tokens), np.int32), ints, flags)

    def copy(self, *, with_tokens: bool = False) -> SlotTable:
        """A writable copy. Only a commit adds tokens, so all else shares `recent_tokens`."""
        recent = self.recent_tokens.copy() if with_tokens else self.recent_tokens
        return SlotTable(list(self.records), recent, self.ints.copy(), self.flags.copy())

    def take(self, slots: Ints) -> SlotTable:
        """A read-only copy of these rows."""
        records = tuple(map(self.records.__getitem__, slots.tolist()))
        return SlotTable(records, self.recent_tokens, self.ints.take(slots, 1), self.flags.take(slots, 1)).freeze()

    def freeze(self) -> SlotTable:
        """The same arrays, read-only."""
        for array in (self.recent_tokens, self.ints, self.flags):
            array.setflags(write=False)
        return SlotTable(tuple(self.records), self.recent_tokens, self.ints, self.flags)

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
        record = self.records[row]
        if count := self.num_tokens.item(row) - len(record.tokens):
            return frozen_ints(record.tokens, self.recent_tokens[record.slot, :count], dtype=record.tokens.dtype)
        return record.tokens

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
        self.request_id[row], self.prompt_length[row] = request.id, len(request.prompt)
        self.min_stop_token[row] = min(request.stop_tokens, default=0)
        self.max_stop_token[row] = max(request.stop_tokens, default=-1)
        self.returns_activations[row], self.constrained[row] = request.returns_activations, request.params.constrained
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


def true_rows(flags: Flags) -> list[int]:
    return flags.nonzero()[0].tolist()


# The fields of `RequestState` that change in every step, each of which has a column of the same name.
_COUNTERS = (
    *("num_scheduled_tokens", "num_pending_tokens", "in_flight", "last_step", "failures"),
    *("draft_misses", "draft_resume_at", "checking_drafts"),
)
_counters_of = operator.attrgetter(*_COUNTERS)
