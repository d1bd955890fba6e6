"""The benchmark's worker process, which alone starts JAX, and the messages that it sends to the command."""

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
    """Announces work that is estimated to take `seconds`."""

    work: str
    by: str
    seconds: float


class Skipped(NamedTuple):
    """Reports work that did not run."""

    work: str
    by: str
    reason: str


class Finished(NamedTuple):
    """Reports that all work of this kind has run."""

    kind: str


class DeviceLost(NamedTuple):
    """A worker's last message, if the device has stopped responding."""

    cause: str


class Worker:
    """What a stage uses to run and report work. Work starts only if it should end by the `deadline`."""

    def __init__(self, options: Options, deadline: float, send: Send) -> None:
        self.options, self.deadline, self.send = options, deadline, send
        self.setup = Setup.here(options.config, options.samples)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def begin(self, work: str, by: str, seconds: float) -> bool:
        """Announces the work and returns True, or reports that there is no time for it."""
        if seconds > self.seconds_left:
            self.send(Skipped(work, by, "out of time"))
            return False
        self.send(Began(work, by, seconds))
        return True

    def attempt(self, work: Callable[[], Outcome]) -> Outcome:
        """Like `trial.attempt`, but ends the worker if a failure kills the device, as an illegal address does."""
        outcome = attempt(work)
        if not outcome.ok and (problem := self_check.probe(self.setup.device)):
            raise _DeviceLostError(outcome.problem or problem.partition("\n")[0])
        return outcome

    def attempt_row(self, row: Row, work: Callable[[], Outcome]) -> Outcome:
        """Attempts the work, and sends the row with its outcome."""
        outcome = self.attempt(work)
        self.send(row._replace(outcome=outcome))
        return outcome


def serve(stage: Callable[[Worker], object], options: Options, deadline: float, send: Send) -> None:
    """Runs a stage in this process. Its output, its warnings and any `MirjaxError` are sent to the command."""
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
    """Ends a worker. It is not an `Exception`, so that no `attempt` around the failed work catches it."""


class _Lines(io.StringIO):
    """A text stream that sends each complete line as a message."""

    def __init__(self, send: Send) -> None:
        super().__init__()
        self._send, self._partial = send, ""

    def write(self, text: str) -> int:
        *lines, self._partial = (self._partial + text).split("\n")
        for line in lines:
            self._send(line)
        return len(text)
