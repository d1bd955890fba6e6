"""A caller's hold on a submitted prompt, for threads and for asyncio."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any, NamedTuple, Protocol

from mirjax.engine.loop import Loop
from mirjax.engine.request_output import Feed, RequestOutputState
from mirjax.frontend import Frontend, Input
from mirjax.types.checks import integer
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.outputs import Completion, Piece
from mirjax.types.params import SamplingParams


class Submission(NamedTuple):
    """What was asked: a prompt, the seed of its samples, and its place in the call that gave it."""

    source: Input
    seed: int
    prompt_index: int


class Owner(Protocol):
    """What a handle needs of its engine."""

    loop: Loop
    frontend: Frontend

    def fork(
        self, parent: "Handle", sample: int, count: int, at: int | None, params: SamplingParams | None
    ) -> list["Handle"]: ...


class Handle:
    """Wait with `result()` or `await`; read pieces with `for` or `async for`. Waiting makes the engine run."""

    def __init__(self, owner: Owner, submission: Submission, *, keep_pieces: bool = True) -> None:
        source, seed, index = self.submission = submission
        self._owner, self._loop, self._frontend = owner, owner.loop, owner.frontend
        self._feed = Feed(source.params.n, keep_pieces=keep_pieces)
        self.samples = [
            RequestOutputState(source, owner.frontend.detokenizer(source), seed, (index, sample), self._feed)
            for sample in range(source.params.n)
        ]
        for sample in self.samples:
            sample.handle = self

    @property
    def ids(self) -> list[int]:
        """Each sample's key in `llm.state.requests`."""
        return [sample.id for sample in self.samples]

    def done(self) -> bool:
        return self._feed.done()

    def cancel(self) -> None:
        """Ends every sample that has not ended. Each keeps the tokens that it has."""
        self._loop.core.cancel(self.ids)

    def fork(
        self, n: int = 1, at: int | None = None, params: SamplingParams | None = None, *, sample: int | None = None
    ) -> list["Handle"]:
        """Submits `n` requests that go on after `at` tokens of this one's output, which may be running or finished.

        They share its KV cache, and their completions and `max_tokens` include those tokens. With this request's seed,
        the first has this request's noise. Otherwise all are independent.

        Args:
            at: By default, all the tokens so far.
            params: Those of the children. By default they are this request's.
            sample: Which sample to fork, if there are several.
        """
        if sample is None and len(self.samples) > 1:
            raise InvalidArgumentError(f"this request has {len(self.samples)} samples; say which to fork with sample=")
        if not isinstance(params, SamplingParams | None):
            raise InvalidArgumentError(f"params must be a SamplingParams, but is {params!r:.80}")
        if params is not None and params.n > 1:
            raise InvalidArgumentError(f"each child has one sample, but params.n is {params.n}; give that as fork's n")
        number = integer("sample", sample or 0, 0, len(self.samples) - 1)
        return self._owner.fork(self, number, integer("n", n, 1), None if at is None else integer("at", at, 0), params)

    def result(self, timeout: float | None = None) -> Any:
        """The `Completion`, or with `n` above 1 a list of them. After a `TimeoutError` the request is still alive."""
        completions = self.completions(timeout)
        return completions if len(completions) > 1 else completions[0]

    def completions(self, timeout: float | None = None) -> list[Completion]:
        """One for each sample, in order."""
        if not self._loop.run_until(self.done, timeout):
            raise TimeoutError(f"the request has not ended after {timeout} s; wait again, or cancel it")
        return [self._parsed(self._feed.completions[index]) for index in range(len(self.samples))]

    def failures(self) -> list[Completion]:
        """The samples that have so far ended with an error. It does not wait."""
        return [completion for completion in list(self._feed.completions.values()) if completion.error is not None]

    async def ended(self) -> None:
        """Waits as `await` does, but leaves `completions`, which parses a chat's reply, for another thread to call."""
        await self._until(self.done)

    def __iter__(self) -> Iterator[Piece]:
        """Every piece from the first. To stop reading does not cancel."""
        piece = self._reader()
        for index in itertools.count():
            self._loop.run_until(functools.partial(self._feed.has, index), ahead=False)
            if index == len(self._feed.marks):
                return
            yield piece(*self._feed.marks[index])

    def __await__(self) -> Generator[Any, None, Any]:
        yield from self._until(self.done).__await__()
        return self.result()

    async def __aiter__(self) -> AsyncIterator[Piece]:
        piece = self._reader()
        for index in itertools.count():
            await self._until(functools.partial(self._feed.has, index))
            if index == len(self._feed.marks):
                return
            yield piece(*self._feed.marks[index])

    def _reader(self) -> Callable[[int, int, int, Completion | None], Piece]:
        """Makes a piece of each mark, in order. Each reader decodes its own text, so no step waits for that."""
        if not self.done():
            with self._loop.core.locks.edit():
                for sample in self.samples:
                    sample.needs_every_step = True
                self._loop.core.output_processor.flush(self.ids)
        texts = [self._frontend.detokenizer(self.submission.source) for _ in self.samples]
        parsers = [self._frontend.reply_parser(self.submission.source) for _ in self.samples]

        def read(sample: int, start: int, stop: int, end: Completion | None) -> Piece:
            piece, parser = self.samples[sample].piece(start, stop, end, texts[sample]), parsers[sample]
            return piece if parser is None else parser.piece(piece)

        return read

    def _parsed(self, completion: Completion) -> Completion:
        parser = self._frontend.reply_parser(self.submission.source)
        return completion if parser is None else parser.whole(completion)

    async def _until(self, done: Callable[[], bool]) -> None:
        """Steps run on the background loop, so the event loop stays free. A cancelled task cancels the request."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            if done():
                with contextlib.suppress(RuntimeError):  # The event loop may have closed.
                    loop.call_soon_threadsafe(changed.set)

        self._feed.listeners.append(wake)
        try:
            while not done():
                self._loop.run_in_background()
                await changed.wait()
                changed.clear()
        except asyncio.CancelledError:
            self.cancel()
            raise
        finally:
            self._feed.listeners.remove(wake)
