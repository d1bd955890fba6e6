"""Hands work to the devices in order, without making the engine wait for it."""

import atexit
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from mirjax.jax_scope import is_forked
from mirjax.runtime.background import run_in_thread

Result = TypeVar("Result")
_THREAD = "mirjax-dispatch"


class Dispatcher:
    """Runs jobs one after another: on the caller's thread, or if `threaded`, each on a thread that ends with it.

    A CPU and a TPU return from a program's call at once. On a GPU the call returns only after the program's last host
    sync, so without a thread the host could not plan the next step meanwhile.
    """

    def __init__(self, *, threaded: bool) -> None:
        self.threaded = threaded
        self._last: futures.Future[Any] | None = None
        _dispatchers.add(self)

    def submit(self, job: Callable[[], Result]) -> Callable[[], Result]:
        """Returns a function that waits for the job, and gives its result or raises its error."""
        if not self.threaded:
            result = job()
            return lambda: result
        earlier = self._last

        def after_earlier() -> Result:
            if earlier is not None:
                futures.wait([earlier])
            return job()

        self._last = run_in_thread(after_earlier, _THREAD, daemon=True)
        return self._last.result

    def drain(self) -> None:
        """Waits for every job. Its error is left to whoever asks for its result."""
        # The garbage collector may close an engine on any thread, and a job must not wait for itself.
        if (last := self._last) is not None and threading.current_thread().name != _THREAD:
            futures.wait([last])
            self._last = None


_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


@atexit.register
def _drain_all() -> None:
    """A process that ends while a thread is inside XLA aborts.

    The threads are daemons, or Python would wait for one after another before it let an engine's loop be stopped.
    """
    if is_forked():
        return
    for dispatcher in list(_dispatchers):
        dispatcher.drain()
