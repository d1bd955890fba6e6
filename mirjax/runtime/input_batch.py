"""Packs a plan's spans into the step's one array of words."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.block_table import BlockTable
from mirjax.runtime.batch import RECORD, Batch, Rows
from mirjax.runtime.images import feature_tokens, position_shifts
from mirjax.sampling import OPTIONS, needs_slot, options_row
from mirjax.scheduler import RequestState, Spans
from mirjax.scheduler.slots import true_rows
from mirjax.types.request import Request

_FIRST_KEY, _READ_ONLY, _SOURCE, _LORA = map(Rows._fields.index, ("first_key", "read_only", "source", "lora"))


class Flagged(NamedTuple):
    """The rows of a step whose requests need more than the ordinary program gives.

    Attributes:
        rules, hooks, lora: They need a variant of the step with bans, hooks or adapters.
        details: They return more than tokens and their log-probabilities.
        history: They need their tokens and their bias in a slot on the device.
        routes: They return their routed experts.
    """

    rules: Sequence[int] = ()
    hooks: Sequence[int] = ()
    details: Sequence[int] = ()
    history: Sequence[int] = ()
    lora: Sequence[int] = ()
    routes: Sequence[int] = ()


_NONE_FLAGGED = Flagged()


class InputBatch:
    """One replica's requests by slot, in the device's layout, so that packing a step is a few gathers.

    A slot is packed again only when the scheduler has replaced its record: at admission, and when its pages change.
    """

    def __init__(self, config: ResolvedConfig) -> None:
        slots = config.max_num_seqs
        self._config = config
        self._known: list[RequestState | None] = [None] * slots
        self._records = np.zeros((slots, RECORD.itemsize // 4), np.int32)
        self._tables = [np.zeros((slots, config.width(pool)), np.int32) for pool in config.pools if pool.has_table]
        self._shifts = np.zeros(slots, np.int32)
        self._flags = np.zeros((len(Flagged._fields), slots), np.bool_)
        self._unchecked: list[int] = []

    def update(self, spans: Spans) -> Flagged:
        """Brings the spans' slots up to date, and says which rows need more."""
        known, slots, records = self._known, spans.slots.tolist(), spans.rows.records
        changed = map(operator.is_not, records, map(known.__getitem__, slots))
        for slot, record in itertools.compress(zip(slots, records, strict=True), changed):
            before, known[slot] = known[slot], None  # In case the new record is refused halfway.
            if before is None or before.request is not record.request:
                self._set_request(slot, record.request)
                self._set_table(slot, record.table)
            elif not record.table.has_pages_of(before.table):
                self._set_table(slot, record.table)
            known[slot] = record
        if self._unchecked:
            self._check_tables()
        flags, rows = self._flags.take(spans.slots, 1).nonzero()
        if not len(rows):
            return _NONE_FLAGGED
        return Flagged._make(rows[flags == flag].tolist() for flag in range(len(Flagged._fields)))

    def pack(
        self, shapes: Batch, spans: Spans, drafts: Mapping[int, Sequence[int]], lora_slots: Mapping[int, int] = {}
    ) -> Int[np.ndarray, " words"]:
        """After `update`. The mappings go by row. The array is new each time, since a CPU device reads it in place."""
        words = np.zeros(shapes.words.shape, np.int32)
        tokens, records, shifts, tables = shapes.sections.of(words)
        slots, rows, count = spans.slots, spans.rows, len(spans)
        ends = spans.lengths.cumsum()
        offsets, follows = ends - spans.lengths, spans.starts >= rows.num_tokens

        self._records.take(slots, 0, records[:count], "clip")
        columns = offsets, spans.lengths, spans.starts + spans.lengths, spans.samples, slots, follows
        records.T[: len(columns) + 1, :count] = (*columns, rows.num_computed_tokens)
        if lora_slots:
            records[list(lora_slots), _LORA] = np.fromiter(lora_slots.values(), np.int32) + 1
        if count < len(records):
            # Rows of padding start after the last token, and have none.
            padding = np.arange(len(records) - count) + (ends[-1] if count else 0)
            records[count:, 0] = np.minimum(padding, len(tokens) - 1)
        for packed, table in zip(tables, self._tables, strict=True):
            table.take(slots, 0, packed[:count], "clip")

        # Most rows feed back the token that they last sampled. The others are chunks of prefill.
        feeds_back = spans.starts >= np.maximum(rows.num_tokens - 1, rows.prompt_length)
        tokens[offsets] = rows.last_token * (feeds_back & ~follows)
        if len(shifts):
            shifts[:, : spans.lengths.sum()] = self._shifts[slots].repeat(spans.lengths)
        for row in true_rows(~feeds_back):
            span, place = spans.span(row), slice(offsets[row], ends[row])
            tokens[place] = feature_tokens(span, self._config.page_size)
            if len(shifts):
                shifts[:, place] = position_shifts(span)
        for row, guesses in drafts.items():
            tokens[offsets[row] + 1 : ends[row]] = guesses
        return words

    def _set_request(self, slot: int, request: Request) -> None:
        params, config = request.params, self._config
        self._records[slot, _SOURCE] = request.source_length
        options = np.array([options_row(request, config.max_model_len)], OPTIONS)
        self._records[slot, len(Rows._fields) :] = options.view(np.int32)
        # After its images, a request's rotary positions all lie this far from their own.
        self._shifts[slot] = sum(max(image.grid) - image.length for image in request.encodings if image.grid)
        self._flags[:, slot] = (
            params.has_rules,
            request.uses_hooks,
            request.returns_details,
            needs_slot(request) or config.logits_processor is not None,
            request.lora is not None,
            params.return_routed_experts and config.routes is not None,
        )

    def _set_table(self, slot: int, table: BlockTable) -> None:
        self._records[slot, _FIRST_KEY], self._records[slot, _READ_ONLY] = table.windows.first_key, table.read_only
        for packed, pages in zip(self._tables, table.pages_by_pool(self._config.pools), strict=False):
            packed[slot, : len(pages)], packed[slot, len(pages) :] = pages, 0
        self._unchecked.append(slot)

    def _check_tables(self) -> None:
        """The device would clamp an entry past its pool, or reach into the next layer's pages, with no error."""
        for packed, pool in zip(self._tables, self._config.pools, strict=False):
            if np.count_nonzero(packed[self._unchecked].view(np.uint32) >= pool.pages):
                self._known, self._unchecked = [None] * len(self._known), []
                raise IndexError(f"a block table names a page outside the pool of {pool.pages}")
        self._unchecked = []
