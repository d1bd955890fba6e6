"""One sample's output while it grows: tokens, log-probabilities and text."""

import copy
import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mirjax.frontend import Detokenizer, Input
from mirjax.runtime.output import Output, Readout, Top
from mirjax.scheduler import Event, Result
from mirjax.scheduler.state import History
from mirjax.types.encoding import with_names
from mirjax.types.errors import ErrorCode
from mirjax.types.outputs import Completion, Piece, Timings
from mirjax.types.request import Outcome, Request

logger = logging.getLogger("mirjax")


class Progress(NamedTuple):
    """All that a sample has come to, between two steps. Its text and its place in a grammar follow from its tokens.

    Snapshots store it by these names.
    """

    id: int
    arrival: float
    first_token_at: float | None
    tokens: list[int]
    logprobs: list[float]
    top: list[Top]
    readouts: list[Readout]
    logits: list[np.ndarray]
    states: list[tuple[int, np.ndarray]]
    completion: Completion | None


# One piece of a sample: its index, where its tokens start and stop, and the completion if they are the last.
# Python's collector stops tracking a plain tuple of numbers, and a handle keeps one for every step.
Mark = tuple[int, int, int, Completion | None]


class RequestOutputState:
    """The device's output passes through `accept` on its way to `commit`, and comes back to `report` as an event.

    A step makes text only to look for stop strings. Otherwise that is left to the end, and to whoever reads pieces.

    Attributes:
        handle: Keeps the caller's handle alive until the sample ends, so that the engine can give it out again.
    """

    def __init__(
        self, source: Input, text: Detokenizer, seed: int, index: tuple[int, int], deliver: Callable[[Mark], None]
    ) -> None:
        self.id, self.refusal = -1, source.refusal
        self.matcher = None if source.constraint is None else source.constraint.start()
        self._source, self._text, self._seed, self._deliver = source, text, seed, deliver
        self._prompt_index, self._sample_index = index
        self._stop_tokens = frozenset(source.stop_tokens)
        self._reads_each = self.matcher is not None or bool(source.params.stop)
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._top: list[Top] = []
        self._readouts: list[Readout] = []
        self._logits: list[np.ndarray] = []
        self._states: list[tuple[int, np.ndarray]] = []
        self._arrival = 0.0
        self._first_token_at: float | None = None
        self._completion: Completion | None = None
        self.handle: Any = None

    @property
    def readout(self) -> Readout:
        return Readout.joined(self._source.reading, self._readouts)

    def progress(self) -> Progress:
        """A copy, but for arrays that nothing changes."""
        made = [*self._tokens], [*self._logprobs], [*map(dict, self._top)], [*self._readouts], [*self._logits]
        ended = copy.deepcopy(self._completion)
        return Progress(self.id, self._arrival, self._first_token_at, *made, [*self._states], ended)

    def resume(self, progress: Progress) -> None:
        """For a new answer, which takes the progress as its own. All of that becomes its first piece."""
        self.id, self._arrival, self._first_token_at = progress.id, progress.arrival, progress.first_token_at
        self._readouts, self._logits, self._states = progress.readouts, progress.logits, progress.states
        if (ended := progress.completion) is not None:
            self._tokens, self._logprobs, self._completion = progress.tokens, progress.logprobs, ended
            self.handle = None
            self._deliver((self._sample_index, 0, len(self._tokens), ended))
        elif progress.tokens:
            self.accept(Output(progress.tokens, progress.logprobs, top=progress.top))
            self._report(progress.tokens, None, History(), self._arrival)

    def request(self, request_id: int, now: float) -> Request:
        prompt, self._arrival = self._source.prompt, now
        digest = hashlib.sha256(f"{self._seed:x} {self._sample_index}".encode()).digest()
        return Request(
            request_id,
            with_names((), ()) if self.refusal else with_names(self._source.sequence, self._source.encodings),
            self._source.params,
            self._source.stop_tokens,
            key=(int.from_bytes(digest[:4]), int.from_bytes(digest[4:8])),
            arrival=now,
            deadline=None if prompt.timeout_s is None else now + prompt.timeout_s,
            priority=prompt.priority,
            context_key=prompt.context_key,
            encodings=self._source.encodings,
            causal=self._source.causal,
            reading=self._source.reading,
            samples=self._source.samples,
            steering=self._source.steering,
            recorded=self._source.recorded,
        )

    def accept(self, output: Output) -> Result:
        """Cuts the output after the first token that stops it."""
        tokens, stopped, failure = tuple(output.tokens), False, None
        if self._reads_each or not self._stop_tokens.isdisjoint(tokens):
            tokens, stopped, failure = self._cut(tokens)
        self._logprobs += output.logprobs[: len(tokens)]
        if output.top:
            self._top += output.top[: len(tokens)]
        # After an update of the weights, a prompt may be read again from its start.
        if (readout := output.readout) is not None:
            self._readouts = [*(each for each in self._readouts if each.first < readout.first), readout]
        if output.states is not None:
            while self._states and self._states[-1][0] >= output.states[0]:
                self._states.pop()
            self._states.append(output.states)
        if output.logits is not None:
            self._logits.append(output.logits)
        return Result(tokens, output.finite, stopped, output.drafted, failure)

    def report(self, event: Event, now: float) -> None:
        state, tokens = event
        if tokens or state.outcome is not None:
            self._report(tokens, state.outcome, state.history, now)

    def piece(self, start: int, stop: int, completion: Completion | None, text: Detokenizer) -> Piece:
        """On the reader's thread, whose own `text` has had every earlier piece of this sample."""
        tokens, logprobs = self._tokens[start:stop], self._logprobs[start:stop]
        if completion is not None:
            return Piece(completion.text[text.taken :], tokens, logprobs, self._sample_index, completion)
        for token in tokens:
            text.add(token, may_stop=False)
        return Piece(text.take(), tokens, logprobs, self._sample_index, None)

    def abandon(self, outcome: Outcome, now: float) -> None:
        """Ends it with no word from the scheduler."""
        if self._completion is None:
            self._report([], outcome, History(), now)

    def _cut(self, tokens: tuple[int, ...]) -> tuple[tuple[int, ...], bool, Outcome | None]:
        """The tokens that count, whether a stop string or the grammar ends with them, and the grammar's failure."""
        count, stopped, matcher, params = 0, False, self.matcher, self._source.params
        for token in tokens:
            if matcher is not None and matcher.error:
                break
            count += 1
            if token in self._stop_tokens:
                if params.stop:
                    self._text.add_end(token)
                break
            may_stop = len(self._logprobs) + count > params.min_tokens
            stopped = bool(params.stop) and self._text.add(token, may_stop=may_stop)
            if stopped := stopped or (matcher is not None and matcher.add(token)):
                break
        failure = Outcome.failure(ErrorCode.INVALID_PARAMS, matcher.error) if matcher and matcher.error else None
        return tokens[:count], stopped, failure

    def _report(self, tokens: Sequence[int], outcome: Outcome | None, history: History, now: float) -> None:
        start = len(self._tokens)
        self._tokens += tokens
        if self._first_token_at is None and tokens:
            self._first_token_at = now
        if outcome is not None:
            self._completion, self.handle = self._complete(outcome, history, now), None
        self._deliver((self._sample_index, start, len(self._tokens), self._completion))

    def _complete(self, outcome: Outcome, history: History, now: float) -> Completion:
        if outcome.code not in (None, ErrorCode.CANCELLED):
            logger.warning("prompt %d failed: %s", self._prompt_index, outcome.message)
        count, params = len(self._tokens), self._source.params
        if count and not params.stop:
            self._text.add_last(self._tokens[: count - (self._tokens[-1] in self._stop_tokens)])
        scores = self.readout if params.prompt_logprobs else None
        admitted, first = (
            at if at is None else at - self._arrival for at in (history.admitted_at, self._first_token_at)
        )
        return Completion(
            text=self._text.output,
            token_ids=[*self._tokens],
            logprobs=self._logprobs[:count],
            finish_reason=outcome.finish_reason,
            error=outcome.message,
            error_code=outcome.code,
            prompt_token_ids=list(self._source.token_ids),
            prompt_logprobs=None if scores is None else [None, *scores.logprobs],
            top_logprobs=self._top[:count] if params.top_logprobs else None,
            prompt_top_logprobs=[None, *scores.top] if scores is not None and params.top_logprobs else None,
            prompt_index=self._prompt_index,
            sample_index=self._sample_index,
            logits=np.stack(self._logits[:count]) if self._logits and count else None,
            hidden_states=self._hidden_states(count),
            weights_version=history.weights_version,
            cached_tokens=history.cached_tokens,
            cache_source=history.cache_source,
            preemptions=history.preemptions,
            shared_steps=history.shared_steps,
            shared_tokens=history.shared_tokens,
            timings=Timings(admitted, first, now - self._arrival),
        )

    def _hidden_states(self, count: int) -> dict[int, np.ndarray] | None:
        """By the numbers that the request gave."""
        if not self._states:
            return None
        states, asked = np.concatenate([own for _, own in self._states], 1), self._source.params.hidden_states
        names: Any = self._source.recorded if asked is True else asked
        return dict(zip(names, states[:, : len(self._source.sequence) + max(count - 1, 0)], strict=True))
