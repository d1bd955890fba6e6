"""Runs an engine's steps: on whichever thread waits for a result, or on one in the background."""

import atexit
import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable

from mirjax.engine.core import Core
from mirjax.jax_scope import engine_scope, is_forked, require_unforked

logger = logging.getLogger("mirjax")


class Loop:
    """Every method is safe to call from any thread."""

    def __init__(self, core: Core) -> None:
        self.core, self._changed = core, core.locks.changed
        self._thread: threading.Thread | None = None
        self._exiting = self._put_off = False

    @property
    def running(self) -> bool:
        """Whether some thread is at work on the engine."""
        return self._thread is not None or self.core.locks.taken

    def run_until(self, done: Callable[[], bool], timeout: float | None = None, *, ahead: bool = True) -> bool:
        """Returns False if the time ran out first. `done` must hold by the time that every request has ended.

        Steps that are planned `ahead` keep the device busy, but one more may run before this returns.
        """
        if not done():
            require_unforked()
        deadline = None if timeout is None else time.monotonic() + timeout

        def lent() -> bool:
            """Another thread has put the engine to sleep, and so may wake it. This one would wait for itself."""
            return self.core.sleeper not in (None, threading.current_thread())

        if timeout and not done():
            self.run_in_background()  # A step on this thread, which may compile, could not be cut short.
        stepped, scope = False, contextlib.ExitStack()
        try:
            while True:
                with self._changed:
                    left = None if deadline is None else deadline - time.monotonic()
                    self._changed.wait_for(lambda: done() or not (self.running or lent()), left)
                    if done() or (deadline is not None and time.monotonic() >= deadline):
                        return done()
                if not stepped:
                    scope.enter_context(engine_scope())  # Once, since that costs a good part of a step's host time.
                stepped = True
                self._step(lambda: done() or lent(), ahead=ahead)
        finally:
            scope.close()
            if stepped or not self.core.clients:  # So that an engine whose requests have all ended holds no page.
                self.core.drain()

    def run_in_background(self) -> None:
        """Runs steps on a thread until no request is left. An idle engine has no thread, so it costs nothing."""
        with self.core.locks.edit():
            self._put_off = self.core.asleep
            if self._thread is None and self.core.busy:
                self._thread = threading.Thread(target=self._run, name="mirjax-loop", daemon=True)
                atexit.register(self._stop)
                self._thread.start()

    def resume(self) -> None:
        """After a sleep that kept the background from running."""
        with self._changed:
            if self._put_off:
                self.run_in_background()

    def close(self) -> None:
        if not self.core.intake.alone:
            # Another process's loop may be a step ahead, and would wait in it for this one.
            with self.core.paused("close", unless_ended=True):
                self.core.end()
        self.core.end()
        self._stop()
        self.core.free()

    def __del__(self) -> None:
        """All that can run a step refers to the loop. The rest is in cycles, and would be freed late."""
        if sys.is_finalizing() or is_forked():
            return
        for part in self.core.runner.parts:
            part.close()

    def _step(self, done: Callable[[], bool], *, ahead: bool) -> None:
        """Also waits, while all that is left depends on another engine."""
        core = self.core
        core.step(unless=done, ahead=ahead)
        with self._changed:
            if core.stalled and (until := core.replicas.waits_until) is not None:
                seconds = min(max(until - core.clock.now(), 0), threading.TIMEOUT_MAX)
                self._changed.wait_for(lambda: not core.stalled or self._exiting or done(), seconds)

    @engine_scope()
    def _run(self) -> None:
        while True:
            with self._changed:
                over = self._exiting or not self.core.busy
                if over and not self.core.pending:
                    self._thread, self._put_off = None, self.core.asleep
                    atexit.unregister(self._stop)
                    self._changed.notify_all()
                    return
            try:
                if over:
                    self.core.drain()
                else:
                    self._step(lambda: not self.core.busy, ahead=True)
            except Exception:
                logger.exception("a step raised, and every request in the engine was failed")

    def _stop(self) -> None:
        """Also at exit, since a process that ends while a thread is inside XLA aborts."""
        if is_forked():
            return
        with self._changed:
            self._exiting = True
            self._changed.notify_all()
        if (thread := self._thread) is not None:
            thread.join()
