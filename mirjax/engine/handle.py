"""A caller's hold on a submitted prompt, for threads and for asyncio."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any, NamedTuple

from mirjax.engine.loop import Loop
from mirjax.engine.request_output import Feed, RequestOutputState
from mirjax.frontend import Frontend, Input
from mirjax.types.outputs import Completion, Piece


class Submission(NamedTuple):
    """What was asked: a prompt, the seed of its samples, and its place in the call that gave it."""

    source: Input
    seed: int
    prompt_index: int


class Handle:
    """Wait with `result()` or `await`; read pieces with `for` or `async for`. Waiting makes the engine run."""

    def __init__(self, loop: Loop, frontend: Frontend, submission: Submission, *, keep_pieces: bool = True) -> None:
        source, seed, index = self.submission = submission
        self._loop, self._frontend, self._feed = loop, frontend, Feed(source.params.n, keep_pieces=keep_pieces)
        self.samples = [
            RequestOutputState(source, frontend.detokenizer(source), seed, (index, sample), self._feed)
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

    def result(self, timeout: float | None = None) -> Any:
        """The `Completion`, or with `n` above 1 a list of them. After a `TimeoutError` the request is still alive."""
        completions = self.completions(timeout)
        return completions if len(completions) > 1 else completions[0]

    def completions(self, timeout: float | None = None) -> list[Completion]:
        """One for each sample, in order."""
        if not self._loop.run_until(self.done, timeout):
            raise TimeoutError(f"the request has not ended after {timeout} s; wait again, or cancel it")
        return [self._feed.completions[index] for index in range(len(self.samples))]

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
        return lambda sample, start, stop, end: self.samples[sample].piece(start, stop, end, texts[sample])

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
