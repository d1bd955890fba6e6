"""Runs work, such as a compilation, on short-lived background threads."""

import collections
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent import futures
from typing import TypeVar

from mirjax.jax_scope import engine_scope

Result = TypeVar("Result")


def run_in_thread(
    work: Callable[[], Result], name: str = "mirjax-compile", *, daemon: bool = False
) -> futures.Future[Result]:
    """Runs `work` on a new thread.

    An executor would refuse work once the main thread has ended, though other threads may still generate.
    """
    future: futures.Future[Result] = futures.Future()

    def run() -> None:
        try:
            with engine_scope():
                result = work()
            future.set_result(result)
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name=name, daemon=daemon).start()
    except RuntimeError:  # Python has no more threads to give.
        run()
    return future


def in_order(works: Iterable[Callable[[], Result]], most: int) -> Generator[Result, None, None]:
    """Yields results in order, running up to `most` at once. On failure or close, it waits for those that started."""
    if most == 1:
        yield from (work() for work in works)
        return
    started: collections.deque[futures.Future[Result]] = collections.deque()
    try:
        for work in works:
            started.append(run_in_thread(work))
            if len(started) == most:
                yield started[0].result()
                started.popleft()
        yield from (future.result() for future in started)
    finally:
        futures.wait(started)
