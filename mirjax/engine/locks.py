"""Who may change the engine's state, and who may use its devices."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from mirjax.jax_scope import engine_scope, require_unforked


class Locks:
    """One lock guards the state, and is free while the device runs. So `submit` and `cancel` never wait for a step.

    Attributes:
        changed: That lock, as a condition that is notified after every edit.
        editing: An edit is under way. `settle` runs at its end, still inside it.
    """

    def __init__(self, settle: Callable[[], None]) -> None:
        self.changed, self.editing, self._settle = threading.Condition(), False, settle
        self._line: list[object] = []

    @property
    def taken(self) -> bool:
        """Whether a thread uses the devices, or waits to."""
        return bool(self._line)

    @contextlib.contextmanager
    def edit(self) -> Iterator[None]:
        """The right to change the state."""
        require_unforked()
        with _InterruptsDeferred(), self.changed:
            self.editing = True
            try:
                yield
            finally:
                self._settle()
                self.editing = False
                self.changed.notify_all()

    @contextlib.contextmanager
    def use_devices(self) -> Iterator[None]:
        """The sole use of the devices, in the order of asking."""
        with engine_scope(), _InterruptsDeferred():
            ticket = object()
            try:
                with self.changed:
                    self._line.append(ticket)
                    self.changed.wait_for(lambda: self._line[0] is ticket)
                yield
            finally:
                with self.changed:
                    self._line = [other for other in self._line if other is not ticket]
                    self.changed.notify_all()


class _InterruptsDeferred:
    """Delivers a Ctrl-C after the block. In a step it would lose the donated KV cache, or a request's last event."""

    # Only the main thread gets signals. Its inner blocks leave them to the outermost.
    _active = False

    def __enter__(self) -> None:
        self._handler: Any = None
        if _InterruptsDeferred._active or threading.current_thread() is not threading.main_thread():
            return
        if callable(handler := signal.getsignal(signal.SIGINT)):
            self._handler, self._caught = handler, list[FrameType | None]()
            signal.signal(signal.SIGINT, self._hold)
            _InterruptsDeferred._active = True

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            _InterruptsDeferred._active = False
            signal.signal(signal.SIGINT, self._handler)
            if self._caught:
                self._handler(signal.SIGINT, self._caught[0])

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self._caught:  # A second one goes through, as the step may hang.
            self._handler(number, self._caught.pop())
        self._caught.append(frame)
