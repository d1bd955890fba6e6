"""Packs a plan's spans into the step's one array of words."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Int

from mirjax.config import ResolvedConfig
from mirjax.runtime.batch import RECORD, Batch, Rows
from mirjax.runtime.images import feature_tokens, position_shifts
from mirjax.sampling import OPTIONS, needs_slot, options_row
from mirjax.scheduler import RequestState, Spans
from mirjax.types.request import Request

_FIRST_KEY, _READ_ONLY, _SOURCE = map(Rows._fields.index, ("first_key", "read_only", "source"))


class InputBatch:
    """One replica's requests by slot, in the device's layout, so that packing a step is a few gathers.

    A slot is packed again only when the scheduler has replaced its record: at admission, and when its pages change.

    Attributes:
        has_rules, has_hooks: By slot: its request needs a variant of the step with bans, or with steering and capture.
        has_details: Its request returns more than tokens and their log-probabilities.
        has_history: Its request needs its tokens and its bias in a slot on the device.
    """

    def __init__(self, config: ResolvedConfig) -> None:
        slots = config.max_num_seqs
        self._config = config
        self._known: list[RequestState | None] = [None] * slots
        self._records = np.zeros((slots, RECORD.itemsize // 4), np.int32)
        self._tables = [np.zeros((slots, config.width(pool)), np.int32) for pool in config.pools if pool.has_table]
        self._shifts = np.zeros(slots, np.int32)
        self.has_rules, self.has_hooks, self.has_details, self.has_history = np.zeros((4, slots), np.bool_)

    def update(self, spans: Spans) -> None:
        """Brings the spans' slots up to date."""
        known = self._known
        for slot, record in zip(spans.slots.tolist(), spans.rows.records, strict=True):
            if (before := known[slot]) is not record:
                known[slot] = None  # In case the new record is refused halfway.
                if before is None or before.request is not record.request:
                    self._set_request(slot, record.request)
                    before = None
                self._set_tables(slot, record, before)
                known[slot] = record

    def pack(self, shapes: Batch, spans: Spans, drafts: Mapping[int, Sequence[int]]) -> Int[np.ndarray, " words"]:
        """After `update`. `drafts` go by row. The array is new each time, since a CPU device reads it in place."""
        words = np.zeros(shapes.words.shape, np.int32)
        tokens, records, shifts, tables = shapes.sections.of(words)
        slots, rows, count = spans.slots, spans.rows, len(spans)
        ends = spans.lengths.cumsum()
        offsets, follows = ends - spans.lengths, spans.starts >= rows.num_tokens

        records[:count] = self._records[slots]
        columns = offsets, spans.lengths, spans.starts + spans.lengths, spans.samples, slots, follows
        records.T[: len(columns) + 1, :count] = (*columns, rows.num_computed_tokens)
        # Rows of padding start after the last token, and have none.
        padding = np.arange(len(records) - count) + (ends[-1] if count else 0)
        records[count:, 0] = np.minimum(padding, len(tokens) - 1)
        for packed, table in zip(tables, self._tables, strict=True):
            table.take(slots, 0, packed[:count], "clip")

        # Most rows feed back the token that they last sampled. The others are chunks of prefill.
        feeds_back = spans.starts >= np.maximum(rows.num_tokens - 1, rows.prompt_length)
        tokens[offsets] = np.where(feeds_back & ~follows, rows.last_token, 0)
        if len(shifts):
            shifts[:, : spans.lengths.sum()] = self._shifts[slots].repeat(spans.lengths)
        for row in np.flatnonzero(~feeds_back).tolist():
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
        self.has_rules[slot] = params.has_rules
        self.has_hooks[slot] = request.steering is not None or bool(request.recorded)
        self.has_details[slot] = request.returns_details
        self.has_history[slot] = needs_slot(request) or config.logits_processor is not None

    def _set_tables(self, slot: int, record: RequestState, before: RequestState | None) -> None:
        pools, table = self._config.pools, record.table
        self._records[slot, _FIRST_KEY], self._records[slot, _READ_ONLY] = table.windows.first_key, table.read_only
        old = [None] * len(pools) if before is None else before.table.pages_by_pool(pools)
        for pool, packed, pages, old_pages in zip(pools, self._tables, table.pages_by_pool(pools), old, strict=False):
            if pages is old_pages:
                continue
            row = packed[slot]
            row[: len(pages)] = pages
            if old_pages is None or len(old_pages) > len(pages):
                row[len(pages) :] = 0
            if row[: len(pages)].view(np.uint32).max(initial=0) >= pool.pages:
                # The device would clamp the entry, or reach into the next layer's pages, with no error.
                raise IndexError(f"a block table names a page outside the pool of {pool.pages}")
