"""One sample's output while it grows: tokens, log-probabilities and text."""

import copy
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mirjax.engine.activations import activations_of
from mirjax.frontend import Detokenizer, Input
from mirjax.runtime.output import Activations, Output, Readout, Top
from mirjax.scheduler import Event, History, Result
from mirjax.types.encoding import with_names
from mirjax.types.errors import ErrorCode
from mirjax.types.outputs import Completion, Piece, Timings
from mirjax.types.request import Outcome, Request, Role

logger = logging.getLogger("mirjax")


class Progress(NamedTuple):
    """All that a sample has come to, between two steps. Its text and its place in a grammar follow from its tokens.

    Snapshots store it by these names. In a fork, `versions` has its parent's `prompt_version`, and then the version of
    each inherited token.
    """

    id: int
    arrival: float
    first_token_at: float | None
    tokens: list[int]
    logprobs: list[float]
    top: list[Top]
    readouts: list[Readout]
    logits: list[np.ndarray]
    states: list[Activations]
    completion: Completion | None
    experts: Sequence[tuple[int, np.ndarray]] = ()
    versions: Sequence[int] = ()


def noise_key(name: str) -> tuple[int, int]:
    """The random key that a name stands for. The sampler folds it with each position."""
    digest = hashlib.sha256(name.encode()).digest()
    return int.from_bytes(digest[:4]), int.from_bytes(digest[4:8])


# One piece of a sample: its index, where its tokens start and stop, and the completion if they are the last.
# Python's collector stops tracking a plain tuple of numbers, and a handle keeps one for every step.
Mark = tuple[int, int, int, Completion | None]


class Feed:
    """What has come so far for a prompt's samples. The engine writes to it, and any thread reads."""

    def __init__(self, samples: int, *, keep_pieces: bool) -> None:
        self.marks: list[Mark] = []
        self.completions: dict[int, Completion] = {}
        self.listeners: list[Callable[[], None]] = []
        self._samples, self._keep_pieces = samples, keep_pieces

    def deliver(self, marks: Iterable[Mark]) -> None:
        """Takes pieces that a sample's output goes on after."""
        if self._keep_pieces:
            self.marks += marks
            self._wake()

    def complete(self, sample: int, start: int, completion: Completion) -> None:
        """Takes a sample's last piece, which has its tokens from `start`."""
        if self._keep_pieces:
            self.marks.append((sample, start, len(completion.token_ids), completion))
        self.completions[sample] = completion
        self._wake()

    def done(self) -> bool:
        return len(self.completions) == self._samples

    def has(self, index: int) -> bool:
        """Whether the piece at `index` is there, or never will be."""
        return index < len(self.marks) or self.done()

    def _wake(self) -> None:
        for listener in self.listeners.copy():
            listener()


class RequestOutputState:
    """The `Client` of one sample of a user's prompt.

    A step detokenizes only to look for stop strings. Otherwise that is left to the end, and to whoever reads pieces.

    Attributes:
        role: `DECODE` if another engine may prefill it.
        ending: How it ends, if it is a fork whose inherited tokens leave nothing to generate.
        handle: Keeps the caller's handle alive until the sample ends, so that the engine can give it out again.
    """

    def __init__(
        self,
        source: Input,
        text: Detokenizer,
        seed: int,
        index: tuple[int, int],
        feed: Feed,
    ) -> None:
        params = source.params
        self.id, self.refusal, self.role = -1, source.refusal, Role.WHOLE
        self.matcher = None if source.constraint is None else source.constraint.start()
        self._checks_tokens = self.matcher is not None or bool(params.stop)
        self.needs_every_step = self._checks_tokens or source.request.returns_details
        self.ending: Outcome | None = None
        self.handle: object = None
        self._source, self._text, self._seed, self._feed = source, text, seed, feed
        self._prompt_index, self._sample_index = index
        self._stop_tokens = frozenset(source.request.stop_tokens)
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._top: list[Top] = []
        self._readouts: list[Readout] = []
        self._logits: list[np.ndarray] = []
        self._states: list[Activations] = []
        self._versions: Sequence[int] = ()
        self._experts: list[tuple[int, np.ndarray]] = []
        # Where the last published piece ends among the tokens, and then where each later one does.
        self._piece_ends = [0]
        self._arrival = 0.0
        self._first_token_at: float | None = None
        self._completion: Completion | None = None

    @property
    def readout(self) -> Readout:
        return Readout.joined(self._source.request.reading, self._readouts)

    @property
    def key(self) -> tuple[int, int]:
        """That of its noise. A fork's input has its own."""
        request = self._source.request
        return request.key if any(request.key) else noise_key(f"{self._seed:x} {self._sample_index}")

    @property
    def output_length(self) -> int:
        return len(self._tokens)

    def progress(self) -> Progress:
        """A copy, but for arrays that nothing changes."""
        made = [*self._tokens], [*self._logprobs], [*map(dict, self._top)], [*self._readouts], [*self._logits]
        later = [*self._states], copy.deepcopy(self._completion), [*self._experts], self._versions
        return Progress(self.id, self._arrival, self._first_token_at, *made, *later)

    def until(self, count: int, history: History) -> Progress:
        """The progress of a fork that inherits `count` tokens. `history` is read only if this has not ended."""
        if (ended := self._completion) is None:
            versions = self._all_versions(history)
        else:
            versions = [ended.prompt_version, *ended.token_versions]
        made = self._tokens[:count], self._logprobs[:count], self._top[:count], [*self._readouts], self._logits[:count]
        return Progress(
            self.id, 0, None, *made, [*self._states], None, [*self._experts], versions[: count and count + 1]
        )

    def resume(self, progress: Progress) -> None:
        """For a new state, which takes the progress as its own. All of that becomes its first piece."""
        self.id, self._arrival, self._first_token_at = progress.id, progress.arrival, progress.first_token_at
        self._readouts, self._logits, self._states = progress.readouts, progress.logits, progress.states
        self._experts, self._versions = list(progress.experts), progress.versions
        if (ended := progress.completion) is not None:
            self._tokens, self._logprobs, self._completion = progress.tokens, progress.logprobs, ended
            self._top, self.handle = progress.top, None
            self._feed.complete(self._sample_index, 0, ended)
        elif progress.tokens:
            outcome = self.accept(Output(progress.tokens, progress.logprobs, top=progress.top)).outcome
            self.publish()
            if self._tokens[-1] in self._stop_tokens:
                outcome = outcome or Outcome("stop")
            request = self._source.request
            self.ending = outcome or (Outcome("length") if request.max_new_tokens == 0 else None)
            if self.ending and (self.ending.code or request.reported or not request.returns_by_position):
                self.refusal = self.ending

    def request(self, now: float) -> Request:
        source, self._arrival = self._source, now
        # With an ending, it runs only for what it returns of its positions, and its last token has none.
        inherited = self._tokens[:-1] if self.ending else self._tokens[: source.request.inherited]
        samples = source.request.samples and not self.ending
        return source.request._replace(
            id=self.id,
            prompt=with_names((), ())
            if self.refusal
            else with_names(source.sequence + inherited, source.request.encodings),
            samples=samples,
            key=self.key,
            arrival=now,
            deadline=None if source.prompt.timeout_s is None else now + source.prompt.timeout_s,
            priority=source.prompt.priority,
            context_key=source.prompt.context_key,
            role=self.role if samples else Role.WHOLE,
        )

    def accept(self, output: Output) -> Result:
        """Cuts the output after the first token that stops it."""
        tokens, stopped, failure = tuple(output.tokens), False, None
        if self._checks_tokens or not self._stop_tokens.isdisjoint(tokens):
            tokens, stopped, failure = self._cut(tokens)
        if count := len(tokens):
            self.extend(list(tokens), list(output.logprobs[:count]), [count])
            self._top += output.top[:count]
        # After an update of the weights, a prompt may be read again from its start.
        if (readout := output.readout) is not None:
            self._readouts = [*(earlier for earlier in self._readouts if earlier.first < readout.first), readout]
        if output.states is not None:
            while self._states and self._states[-1][0] >= output.states[0]:
                self._states.pop()
            self._states.append(output.states)
        if output.experts is not None:
            self._experts.append(output.experts)
        if output.logits is not None:
            self._logits.append(output.logits)
        return Result(tokens, output.finite, stopped, output.drafted, failure)

    def extend(self, tokens: list[int], logprobs: list[float], step_ends: list[int]) -> None:
        self._piece_ends += map(len(self._tokens).__add__, step_ends)
        self._tokens += tokens
        self._logprobs += logprobs

    def publish(self) -> None:
        if len(ends := self._piece_ends) > 1:
            self._piece_ends = ends[-1:]
            self._feed.deliver(zip(itertools.repeat(self._sample_index), ends, ends[1:], itertools.repeat(None)))

    def report(self, event: Event, now: float) -> None:
        state, tokens = event
        if self._first_token_at is None and tokens:
            self._first_token_at = now
        if state.outcome is None:
            self.publish()
            return
        if tokens:
            # The scheduler has the last word on how many of the last step's tokens count. They go with the completion.
            count = len(state.tokens) - state.request.prompt_length
            del self._tokens[count:]
            self._piece_ends[1:] = [end for end in self._piece_ends[1:] if end <= count - len(tokens)]
        self._end(state.outcome if state.outcome.code else self.ending or state.outcome, state.history, now)

    def abandon(self, outcome: Outcome, now: float) -> None:
        if self._completion is None:
            self._end(outcome, History(), now)

    def piece(self, start: int, stop: int, completion: Completion | None, text: Detokenizer) -> Piece:
        """On the reader's thread, whose own `text` has had every earlier piece of this sample."""
        tokens, logprobs = self._tokens[start:stop], self._logprobs[start:stop]
        top = self._top[start:stop] if self._source.params.top_logprobs else None
        if completion is not None:
            return Piece(completion.text[text.taken :], tokens, logprobs, self._sample_index, completion, top)
        for token in tokens:
            text.add(token, may_stop=False)
        return Piece(text.take(), tokens, logprobs, self._sample_index, None, top)

    def _cut(self, tokens: tuple[int, ...]) -> tuple[tuple[int, ...], bool, Outcome | None]:
        """The tokens that count, whether a stop string or the grammar ends with them, and the grammar's failure."""
        count, stopped, matcher, params = 0, False, self.matcher, self._source.params
        for token in tokens:
            if matcher is not None and matcher.error:
                break
            count += 1
            if token in self._stop_tokens:
                if params.stop:
                    (self._text.add if params.include_stop_str_in_output else self._text.add_end)(token)
                break
            may_stop = len(self._tokens) + count > params.min_tokens
            stopped = bool(params.stop) and self._text.add(token, may_stop=may_stop)
            if stopped := stopped or (matcher is not None and matcher.add(token)):
                break
        failure = Outcome.failure(ErrorCode.INVALID_PARAMS, matcher.error) if matcher and matcher.error else None
        return tokens[:count], stopped, failure

    def _end(self, outcome: Outcome, history: History, now: float) -> None:
        self.publish()
        self._completion, self.handle = self._complete(outcome, history, now), None
        self._feed.complete(self._sample_index, self._piece_ends[0], self._completion)

    def _complete(self, outcome: Outcome, history: History, now: float) -> Completion:
        if outcome.code not in (None, ErrorCode.CANCELLED):
            logger.warning("prompt %d failed: %s", self._prompt_index, outcome.message)
        count, params = len(self._tokens), self._source.params
        text, stop_reason = self._final_text()
        scores = self.readout if params.prompt_logprobs else None
        request, length = self._source.request, len(self._source.sequence)
        hidden_states, activations = activations_of(request, self._states, length, length + max(count - 1, 0))
        prompt_version, *token_versions = self._all_versions(history)
        recomputed_at = [request.inherited + at for at in history.recomputed_at]
        if history.admitted_at is not None and prompt_version < history.prompt_version:
            recomputed_at.insert(0, request.inherited)  # A fork, on newer weights than its parent's.
        admitted, first = (
            at if at is None else at - self._arrival for at in (history.admitted_at, self._first_token_at)
        )
        return Completion(
            text=text,
            token_ids=[*self._tokens],
            logprobs=self._logprobs[:count],
            finish_reason=outcome.finish_reason,
            stop_reason=stop_reason,
            error=outcome.message,
            error_code=outcome.code,
            prompt=self._source.prompt.text,
            prompt_token_ids=list(self._source.token_ids),
            prompt_logprobs=None if scores is None else [None, *scores.logprobs],
            top_logprobs=self._top[:count] if params.top_logprobs else None,
            prompt_top_logprobs=[None, *scores.top] if scores is not None and params.top_logprobs else None,
            prompt_index=self._prompt_index,
            sample_index=self._sample_index,
            logits=np.stack(self._logits[:count]) if self._logits and count else None,
            hidden_states=hidden_states,
            activations=activations,
            routed_experts=self._routed_experts(count),
            weights_version=history.weights_version,
            prompt_version=prompt_version,
            token_versions=token_versions,
            recomputed_at=recomputed_at,
            cached_tokens=history.cached_tokens,
            cache_source=history.cache_source,
            preemptions=history.preemptions,
            shared_steps=history.shared_steps,
            shared_tokens=history.shared_tokens,
            timings=Timings(admitted, first, now - self._arrival),
        )

    def _final_text(self) -> tuple[str, str | int | None]:
        """The whole text, and the stop string or the request's own stop token that ended it."""
        params, text, tokens = self._source.params, self._text, self._tokens
        if text.stopped_by is not None:
            return text.output + (text.stopped_by if params.include_stop_str_in_output else ""), text.stopped_by
        ending = tokens[-1:] if tokens and tokens[-1] in self._stop_tokens else []
        if tokens and not params.stop:
            text.add_last(tokens if params.include_stop_str_in_output else tokens[: len(tokens) - len(ending)])
        return text.output, next((token for token in ending if token in params.stop_token_ids), None)

    def _routed_experts(self, count: int) -> np.ndarray | None:
        """A later step's values replace an earlier one's, which may have been past its last token."""
        if not self._experts or not count:
            return None
        length = len(self._source.sequence) + count - 1
        experts = np.full((length, *self._experts[0][1].shape[1:]), -1, np.int32)
        for first, part in self._experts:
            experts[first : first + len(part)] = part[: max(length - first, 0)]
        return experts

    def _all_versions(self, history: History) -> list[int]:
        """The version of the weights that began to read the prompt, and then that of each token."""
        inherited = list(self._versions) or [history.prompt_version]
        count = len(self._tokens) + 1
        return [*inherited, *history.token_versions(max(count - len(inherited), 0))][:count]
