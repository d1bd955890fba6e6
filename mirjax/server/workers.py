"""Threads for the work that must stay off the event loop."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import anyio

from mirjax.server.backend import Backend
from mirjax.types.errors import EngineAsleepError

T = TypeVar("T")
_SLEEP_POLL_S = 0.05


class Workers:
    """A bounded number of threads for one kind of work, so that a slow kind cannot hold up another."""

    def __init__(self, count: int) -> None:
        self._limiter = anyio.CapacityLimiter(count)

    async def run(self, work: Callable[[], T]) -> T:
        """If the caller is cancelled, work that has begun keeps its place until it ends, and other work never runs."""
        cancelled = False

        def unless_cancelled() -> Any:
            return None if cancelled else work()

        task = asyncio.ensure_future(anyio.to_thread.run_sync(unless_cancelled, limiter=self._limiter))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())  # No one may be left to ask.
        try:
            return await asyncio.shield(task)
        finally:
            cancelled = True

    async def run_awake(self, backend: Backend, work: Callable[[], T]) -> T:
        """Waits while a trainer has put the engine to sleep. `work` runs again if that happens as it starts."""
        while True:
            while backend.asleep:
                await asyncio.sleep(_SLEEP_POLL_S)
            try:
                return await self.run(work)
            except EngineAsleepError:
                continue
