"""A worker's side of the benchmark: it alone starts JAX, and it tells the command what it does and finds."""

import contextlib
import io
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

from mirjax.tools.bench.processes import Send
from mirjax.tools.bench.report import Row
from mirjax.tools.bench.setup import Options, Setup
from mirjax.tools.bench.trial import Outcome, attempt
from mirjax.types.errors import MirjaxError
from mirjax_kernels import self_check
from mirjax_kernels.attention import tuning


class Device(NamedTuple):
    """A worker's first message. `settings` says how it will measure."""

    platform: str
    kind: str
    settings: str


class Began(NamedTuple):
    """Work that is estimated to take so many `seconds`."""

    work: str
    by: str
    seconds: float


class Skipped(NamedTuple):
    work: str
    by: str
    reason: str


class Finished(NamedTuple):
    """Nothing of this kind of work was skipped."""

    kind: str


class DeviceLost(NamedTuple):
    """A worker's last message, if the device runs nothing more."""

    cause: str


class Worker:
    """Work starts only if it is estimated to end by the `deadline`, a time of `time.monotonic`."""

    def __init__(self, options: Options, deadline: float, send: Send) -> None:
        self.options, self.deadline, self.send = options, deadline, send
        self.setup = Setup.here(options.config, options.samples)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def begin(self, work: str, by: str, seconds: float) -> bool:
        """Announces the work, or that there is no time for it."""
        if seconds > self.seconds_left:
            self.send(Skipped(work, by, "out of time"))
            return False
        self.send(Began(work, by, seconds))
        return True

    def attempt(self, work: Callable[[], Outcome]) -> Outcome:
        """As `trial.attempt`, but it ends the worker if a failure leaves the device dead, as a bad address does."""
        outcome = attempt(work)
        if not outcome.sound and (problem := self_check.probe(self.setup.device)):
            raise _DeviceLostError(outcome.problem or problem.partition("\n")[0])
        return outcome

    def attempt_row(self, row: Row, work: Callable[[], Outcome]) -> Outcome:
        """Sends the row with the work's outcome."""
        outcome = self.attempt(work)
        self.send(row._replace(outcome=outcome))
        return outcome


def serve(stage: Callable[[Worker], object], options: Options, deadline: float, send: Send) -> None:
    """Runs a stage. What it prints or warns of goes to the command too, as does an error that the user can mend."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(_Lines(send)):
        warnings.showwarning = lambda message, *_: send(f"Warning: {' '.join(str(message).split()):.600}")
        try:
            worker = Worker(options, deadline, send)
            send(_describe(worker.setup))
            stage(worker)
        except MirjaxError as error:
            send(error)
        except _DeviceLostError as error:
            send(DeviceLost(str(error)))


def _describe(setup: Setup) -> Device:
    kind = setup.device.device_kind
    tuned = sum(key.device == kind for key, _ in tuning.current().entries)
    tiles = f"{tuned} tuned entries" if tuned else "default tiles"
    return Device(setup.device.platform, kind, f"{setup.dtype}, pages of {setup.page_size}, {tiles}")


class _DeviceLostError(BaseException):
    """It is no `Exception`, so that it passes every `attempt` around the work that failed."""


class _Lines(io.StringIO):
    """Sends each line as it ends."""

    def __init__(self, send: Send) -> None:
        super().__init__()
        self._send, self._partial = send, ""

    def write(self, text: str) -> int:
        *lines, self._partial = (self._partial + text).split("\n")
        for line in lines:
            self._send(line)
        return len(text)
