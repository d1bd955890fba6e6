"""Guesses at a request's next tokens, from its own text or from a smaller model.

The step takes only its own samples, so nothing here can change an answer. A poor guess just costs time.
Guesses follow tokens that the host knows, so no step is planned ahead.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mirjax.kv_cache.pools import Kind
from mirjax.kv_cache.table import BlockTable
from mirjax.runtime.output import Output, Started
from mirjax.runtime.runner import Guide, Runner
from mirjax.scheduler import Plan, Span
from mirjax.types.request import Tokens, frozen_ints

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 8


def look_up(tokens: Tokens, most: int) -> list[int]:
    """What followed the longest earlier match of the latest tokens, and the latest of those that tie.

    A short match is weak evidence, and earns few drafts.
    """
    ends, length = np.arange(len(tokens) - 1), 0
    while length < _LONGEST_MATCH and length < len(tokens):
        longer = ends[ends >= length]
        if not len(longer := longer[tokens[longer - length] == tokens[-1 - length]]):
            break
        ends, length = longer, length + 1
    if length < _SHORTEST_MATCH:
        return []
    # Where the match overlaps the end, the text repeats itself.
    drafts = np.resize(tokens[ends[-1] + 1 :][:most], min(most, 2 * length - 1))
    return drafts[np.cumprod(drafts >= 0, dtype=bool)].tolist()


class LookupRunner:
    """Takes drafts from each request's own tokens."""

    def __init__(self, target: Runner) -> None:
        self.target, self.parts = target, (target,)

    def start(self, plans: Sequence[Plan], guides: Mapping[int, Guide] = {}) -> Started:
        asking = (span for plan in plans for span in plan.spans if span.drafts)
        if drafts := {span.state.id: look_up(span.state.tokens, span.drafts) for span in asking}:
            # With no match yet, look again soon.
            plans = [plan._replace(trips=-(-plan.trips // 2)) for plan in plans]
        return Started(self.target.start(plans, guides, drafts).outputs)


class DraftModelRunner:
    """The `draft` model has pages of its own under the numbers of the target's first pool.

    It runs every position that the target keeps, so its pages are cached, moved and freed with the target's. It
    samples with each request's own options and noise, so it picks the target's token wherever the two agree enough.
    """

    def __init__(self, target: Runner, draft: Runner) -> None:
        self.target, self.draft, self.parts = target, draft, (target, draft)
        draft.applies_rules = False  # A guess that breaks one is just not accepted, so they are not worth compiling.

    def start(self, plans: Sequence[Plan], guides: Mapping[int, Guide] = {}) -> Started:
        asking = list(map(self._asking, plans))
        drafts = {span.state.id: guess.tokens for span, guess in _pairs(asking, self.draft.run(asking))}
        outputs, behind = self.target.run(plans, guides, drafts), []
        for plan, own in zip(plans, outputs, strict=True):
            pairs = ((span, out.tokens, len(drafts.get(span.state.id, ()))) for span, out in _pairs([plan], [own]))
            behind.append([span for each in pairs for span in self._catch_up(*each)])
        for batches in itertools.zip_longest(*map(self._batches, behind), fillvalue=()):
            self.draft.run([Plan(batch) for batch in batches])
        for replica, spans in enumerate(behind):
            for span in spans:
                self.draft.vacate(replica, span.state.slot)
        return Started(lambda: outputs)

    def _asking(self, plan: Plan) -> Plan:
        spans = tuple(self._own(span)._replace(samples=span.drafts) for span in plan.spans if span.drafts)
        return Plan(spans, tuple(move for move in plan.moves if move.pool == 0), trips=self.draft.config.decode_steps)

    def _batches(self, spans: Sequence[Span]) -> Iterator[tuple[Span, ...]]:
        batch: tuple[Span, ...] = ()
        for span in spans:
            if sum(each.length for each in batch) + span.length > self.draft.config.max_num_batched_tokens:
                yield batch
                batch = ()
            batch += (span,)
        yield batch

    def _catch_up(self, span: Span, new: Sequence[int], done: int) -> list[Span]:
        """The positions that the target keeps, past the `done` that drafting ran, in spans that each fit a step."""
        shared = span.state.table.read_only if self.draft.config.pools[0].kind is Kind.FULL else 0
        start, stop = max(span.start + done, shared), span.start + span.length + max(len(new) - 1, 0)
        if start >= stop or not (span.state.request.samples or span.state.table.keys):
            return []
        own, budget = self._own(span, new), self.draft.config.max_num_batched_tokens
        return [own._replace(start=at, length=min(budget, stop - at), samples=0) for at in range(start, stop, budget)]

    def _own(self, span: Span, new: Sequence[int] = ()) -> Span:
        """The span as the draft model takes it: with only the first pool's pages, and no images or readings."""
        state, table = span.state, span.state.table
        pages = () if self.draft.config.pools[0].kind is Kind.FULL else table.windows.pages[:1]
        table = BlockTable(table.pages, table.written, windows=table.windows._replace(pages=pages))
        request = state.request._replace(encodings=(), reading=None, steering=None, recorded=())
        state = state._replace(request=request, tokens=frozen_ints(self.target.ids(state.tokens), new), table=table)
        return Span(state, span.start, span.length, span.samples)


def _pairs(plans: Sequence[Plan], outputs: Sequence[Sequence[Output]]) -> Iterator[tuple[Span, Output]]:
    return (pair for plan, own in zip(plans, outputs, strict=True) for pair in zip(plan.spans, own, strict=True))
