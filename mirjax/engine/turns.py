"""Who may change the engine's state, and who may use its devices."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from mirjax.engine.interrupts import interrupts_deferred


class Turns:
    """One lock guards the state, and is free while the device runs. So `submit` and `cancel` never wait for a step.

    `settle` runs at the end of every edit, still inside it.
    """

    def __init__(self, settle: Callable[[], None]) -> None:
        self.changed, self.editing, self._settle = threading.Condition(), False, settle
        self._given = self._over = 0

    @property
    def taken(self) -> bool:
        return self._over < self._given

    @contextlib.contextmanager
    def edit(self) -> Iterator[None]:
        with interrupts_deferred(), self.changed:
            self.editing = True
            try:
                yield
            finally:
                self._settle()
                self.editing = False
                self.changed.notify_all()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """The sole use of the devices, in the order of asking."""
        with interrupts_deferred():
            with self.changed:
                turn, self._given = self._given, self._given + 1
                self.changed.wait_for(lambda: self._over == turn)
            try:
                yield
            finally:
                with self.changed:
                    self._over += 1
                    self.changed.notify_all()
