"""Who may change the engine's state, and who may use its devices."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from mirjax.engine.interrupts import interrupts_deferred
from mirjax.jax_scope import engine_scope, require_unforked


class Locks:
    """One lock guards the state, and is free while the device runs. So `submit` and `cancel` never wait for a step.

    `settle` runs at the end of every edit, still inside it.
    """

    def __init__(self, settle: Callable[[], None]) -> None:
        self.changed, self.editing, self._settle = threading.Condition(), False, settle
        self._line: list[object] = []

    @property
    def taken(self) -> bool:
        return bool(self._line)

    @contextlib.contextmanager
    def edit(self) -> Iterator[None]:
        require_unforked()
        with interrupts_deferred(), self.changed:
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
        with engine_scope(), interrupts_deferred():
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
