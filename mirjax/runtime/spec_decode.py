"""Speculative decoding: a `Proposer` drafts a request's next tokens, and the step verifies them in one forward pass.

The step keeps only the target model's samples, so drafts cannot change the output, and a poor one only costs time.
Drafting needs the latest tokens on the host, so steps are not planned ahead.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from mirjax.runtime.masks import Guide
from mirjax.runtime.output import Outputs, Started
from mirjax.runtime.runner import Drafts, Runner
from mirjax.scheduler import Plan, Span, Spans
from mirjax.types.request import Tokens, frozen_ints

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 8


class Proposer(Protocol):
    """A source of draft tokens. `parts` has the draft model's runner, if there is one."""

    parts: tuple[Runner, ...]

    def propose(self, plans: Sequence[Plan]) -> tuple[Sequence[Plan], Drafts]:
        """The plans to run, and up to `span.drafts` tokens for each span."""

    def observe(self, plans: Sequence[Plan], drafts: Drafts, outputs: Sequence[Outputs]) -> None:
        """Receives the step's outputs."""


class SpeculativeRunner:
    """Runs the `target` model on a proposer's drafts."""

    def __init__(self, target: Runner, proposer: Proposer) -> None:
        self.target, self.proposer = target, proposer
        self.parts: tuple[Any, ...] = (target, *proposer.parts)

    def start(self, plans: Sequence[Plan], guides: Mapping[int, Guide] = {}) -> Started:
        plans, drafts = self.proposer.propose(plans)
        outputs = self.target.run(plans, guides, drafts)
        self.proposer.observe(plans, drafts, outputs)
        return Started(lambda: outputs)


class NgramProposer:
    """Prompt lookup: takes drafts from each request's own tokens."""

    parts: tuple[Runner, ...] = ()

    def propose(self, plans: Sequence[Plan]) -> tuple[Sequence[Plan], Drafts]:
        drafts = {
            span.state.id: look_up(span.state.tokens, span.drafts)
            for plan in plans
            for span in _spans_with_drafts(plan)
        }
        if drafts:
            # If nothing matches yet, the step decodes fewer tokens, so that it looks again soon.
            plans = [plan._replace(trips=-(-plan.trips // 2)) for plan in plans]
        return plans, drafts

    def observe(self, plans: Sequence[Plan], drafts: Drafts, outputs: Sequence[Outputs]) -> None:
        """Prompt lookup has no state to update."""


def look_up(tokens: Tokens, most: int) -> list[int]:
    """Up to `most` tokens that followed the longest earlier match of the latest tokens. The latest match wins ties.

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


class DraftModelProposer:
    """A smaller model, whose KV cache uses the page numbers of the target's first pool.

    It computes every position that the target keeps, so its pages are cached, moved and freed with the target's. It
    samples with each request's options and noise, so it picks the target's token wherever the two agree enough.
    """

    def __init__(self, target: Runner, draft: Runner) -> None:
        self._target, self._draft = target, draft
        self.parts: tuple[Runner, ...] = (draft,)
        # A draft that breaks a rule is just rejected, so the rules are not worth compiling.
        draft.applies_rules = False

    def propose(self, plans: Sequence[Plan]) -> tuple[Sequence[Plan], Drafts]:
        draft_plans, drafts = list(map(self._draft_plan, plans)), dict[int, Sequence[int]]()
        for plan, outputs in zip(draft_plans, self._draft.run(draft_plans), strict=True):
            drafts.update(zip(plan.spans.rows.request_id.tolist(), (output.tokens for output in outputs), strict=True))
        return plans, drafts

    def observe(self, plans: Sequence[Plan], drafts: Drafts, outputs: Sequence[Outputs]) -> None:
        """Runs the draft model over the positions that the target has kept and it has not seen."""
        behind: list[list[Span]] = [[] for _ in plans]
        for missed, plan, given in zip(behind, plans, outputs, strict=True):
            for span, output in zip(plan.spans, given, strict=True):
                missed += self._catch_up(span, output.tokens, len(drafts.get(span.state.id, ())))
        for batches in itertools.zip_longest(*map(self._batches, behind), fillvalue=()):
            self._draft.run([Plan(Spans.of(batch)) for batch in batches])
        for replica, missed in enumerate(behind):
            for span in missed:
                self._draft.vacate(replica, span.state.slot)

    def _draft_plan(self, plan: Plan) -> Plan:
        spans = [self._for_draft_model(span)._replace(samples=span.drafts) for span in _spans_with_drafts(plan)]
        moves = tuple(move for move in plan.moves if move.pool == 0)
        return Plan(Spans.of(spans), moves, trips=self._draft.config.decode_steps)

    def _batches(self, spans: Sequence[Span]) -> Iterator[tuple[Span, ...]]:
        batch: tuple[Span, ...] = ()
        for span in spans:
            if sum(other.length for other in batch) + span.length > self._draft.config.max_num_batched_tokens:
                yield batch
                batch = ()
            batch += (span,)
        yield batch

    def _catch_up(self, span: Span, new: Sequence[int], done: int) -> list[Span]:
        """Spans for the kept positions beyond the `done` that drafting computed, each small enough for one step."""
        whole, budget = self._for_draft_model(span, new), self._draft.config.max_num_batched_tokens
        shared = span.state.table.read_only if self._draft.config.pools[0].window is None else 0
        start, stop = max(span.start + done, shared), span.start + span.length + max(len(new) - 1, 0)
        if not (span.state.request.samples or span.state.table.keys):
            return []
        return [whole._replace(start=at, length=min(budget, stop - at), samples=0) for at in range(start, stop, budget)]

    def _for_draft_model(self, span: Span, new: Sequence[int] = ()) -> Span:
        """The span with only the first pool's pages, and with no images, scores, hooks or adapter."""
        state = span.state
        request = state.request.without_hooks()._replace(encodings=(), reading=None, lora=None)
        tokens = frozen_ints(self._target.ids(state.tokens), new)
        table = state.table.first_pool_alone(self._draft.config.pools[0])
        return Span(state._replace(request=request, tokens=tokens, table=table), span.start, span.length, span.samples)


def _spans_with_drafts(plan: Plan) -> list[Span]:
    return list(map(plan.spans.span, np.flatnonzero(plan.spans.drafts).tolist()))
