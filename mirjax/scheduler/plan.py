"""What passes between the scheduler and whatever runs its steps: a `Plan` goes out, and `Results` come back.

Both are arrays with a row for each request. `Spans` and `Events` also read as sequences, for people and for tools.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from mirjax.kv_cache.block_table import Encoded
from mirjax.kv_cache.page_pool import Move
from mirjax.persistent import LazySequence
from mirjax.scheduler.requests import RequestState
from mirjax.scheduler.slots import Flags, Ints, SlotTable
from mirjax.types import html
from mirjax.types.request import Outcome


class Span(NamedTuple):
    """One request's part of a step: run positions `start` to `start + length`, then sample up to `samples` tokens.

    Each sample but the last is fed back in a further forward pass. A chunk that ends inside a prompt has none. A
    position past the request's `tokens` is the token that the plan before this one left on the device.

    Attributes:
        state: The request as it was before this plan.
        encodes: The encoder first fills these pages.
        drafts: The runtime may instead get the samples in one pass, by checking up to so many draft tokens.
    """

    state: RequestState
    start: int
    length: int
    samples: int
    encodes: tuple[Encoded, ...] = ()
    drafts: int = 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Spans(LazySequence[Span]):
    """A plan's spans as columns, with the fields of `Span`. Decodes come first.

    Attributes:
        slots: Each span's slot. `rows` has a copy of that row of the slot table, from before this plan.
        decoding: The span is one sampled token that is fed back.
        encodes: By row, for the few that have any.
    """

    slots: Ints
    rows: SlotTable
    starts: Ints
    lengths: Ints
    samples: Ints
    drafts: Ints
    decoding: Flags
    encodes: Mapping[int, tuple[Encoded, ...]]

    @staticmethod
    def of(spans: Sequence[Span]) -> Spans:
        """The columns of spans that no scheduler planned, such as a draft model's."""
        rows = SlotTable.empty(len(spans), 0)
        for row, span in enumerate(spans):
            rows.write(row, span.state)
        numbers = [(span.state.slot, span.start, span.length, span.samples, span.drafts) for span in spans]
        slots, starts, lengths, samples, drafts = np.array(numbers, np.int64).reshape(-1, 5).T
        encodes = {row: span.encodes for row, span in enumerate(spans) if span.encodes}
        return Spans(slots, rows.freeze(), starts, lengths, samples, drafts, rows.decoding, encodes)

    def __len__(self) -> int:
        return len(self.slots)

    def span(self, row: int) -> Span:
        """One span, without building the others."""
        numbers = self.starts.item(row), self.lengths.item(row), self.samples.item(row)
        return Span(self.rows.read(row), *numbers, self.encodes.get(row, ()), self.drafts.item(row))

    def _build(self) -> Iterator[Span]:
        return map(self.span, range(len(self)))


NO_SPANS = Spans.of(())


class Event(NamedTuple):
    """A request has new `tokens`, has entered or left disaggregated prefill, or has ended, which `state.outcome` tells.

    It ends exactly once.
    """

    state: RequestState
    tokens: tuple[int, ...] = ()


class Decoded(NamedTuple):
    """The decodes of a commit that go on: their `slots` in the new `table`, and how many tokens each has gained."""

    table: SlotTable
    slots: Ints
    counts: Ints


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Events(LazySequence[Event]):
    """All that a change of state has to tell.

    Attributes:
        milestones: Every event but those of `decoded`: the token after a prefill, a change of phase, and an end.
        decoded: The tokens of ordinary decodes. They become `Event`s only if the sequence is read.
    """

    milestones: tuple[Event, ...] = ()
    decoded: tuple[Decoded, ...] = ()

    def __len__(self) -> int:
        return len(self.milestones) + sum(len(decoded.slots) for decoded in self.decoded)

    def _build(self) -> Iterator[Event]:
        for table, slots, counts in self.decoded:
            for state, count in zip(map(table.read, slots.tolist()), counts.tolist(), strict=True):
                yield Event(state, tuple(state.tokens[-count:].tolist()))
        yield from self.milestones


class Plan(NamedTuple):
    """One step: first the `moves`, as if all at once, and then the `spans`.

    Attributes:
        events: Those that came of planning it, such as a timeout.
        trips: The most forward passes that any span takes.
    """

    spans: Spans = NO_SPANS
    moves: tuple[Move, ...] = ()
    events: tuple[Event, ...] = ()
    trips: int = 1

    @property
    def has_work(self) -> bool:
        return bool(self.spans or self.moves)

    def _repr_html_(self) -> str:
        spans = [
            (state.id, state.activity, start, length, samples, drafts or None, len(encodes) or None)
            for state, start, length, samples, encodes, drafts in self.spans
        ]
        ended = [
            (state.id, state.outcome.finish_reason, state.outcome.message) for state, _ in self.events if state.outcome
        ]
        sizes = (len(spans), "span"), (self.trips if spans else 0, "trip"), (len(self.moves), "page move")
        return html.card(
            "Plan: " + (", ".join(html.counted(*size) for size in sizes if size[0]) or "nothing to run"),
            html.table(("request", "phase", "from position", "tokens", "samples", "drafts", "encodings"), spans),
            html.table(("ended", "finish reason", "error"), ended),
        )


class Result(NamedTuple):
    """What one span gave.

    Attributes:
        tokens: From none to `samples` new tokens.
        finite: False if the forward pass after these tokens met NaN or infinity.
        stopped: The last of them completes a stop string or a grammar.
        drafted: The draft tokens that were checked. Those accepted are all the tokens but the last.
        failure: Why the request cannot go on after these tokens, if the host found that it cannot.
    """

    tokens: tuple[int, ...] = ()
    finite: bool = True
    stopped: bool = False
    drafted: int = 0
    failure: Outcome | None = None

    @property
    def outcome(self) -> Outcome | None:
        """How the host says that the request ends, if it does."""
        return self.failure or (Outcome("stop") if self.stopped else None)


class Results(NamedTuple):
    """A `Result` for each span of a plan, as columns. A row has its first `counts` tokens, and `outcomes` go by row."""

    tokens: Int[np.ndarray, "rows samples"]
    counts: Ints
    finite: Flags
    drafted: Ints
    outcomes: Mapping[int, Outcome]

    @staticmethod
    def of(results: Results | Sequence[Result]) -> Results:
        if isinstance(results, Results):
            return results
        counts = np.array([len(result.tokens) for result in results], np.int64)
        tokens = np.zeros((len(results), counts.max(initial=0)), np.int32)
        for row, result in enumerate(results):
            tokens[row, : len(result.tokens)] = result.tokens
        finite = np.array([result.finite for result in results], np.bool_)
        drafted = np.array([result.drafted for result in results], np.int64)
        outcomes = {row: outcome for row, result in enumerate(results) if (outcome := result.outcome)}
        return Results(tokens, counts, finite, drafted, outcomes)

    @staticmethod
    def repeating(tokens: Ints | int, spans: Spans) -> Results:
        """Every span gives all its samples, and each is its one token. This stands in for a model."""
        rows, most = len(spans), spans.samples.max(initial=0)
        repeated = np.empty((rows, most), np.int32)
        repeated.T[:] = tokens
        return Results(repeated, spans.samples, np.ones(rows, np.bool_), np.zeros(rows, np.int64), {})
