"""Runs the whole benchmark within a time limit: the cold start and the engines, their verification, and the kernels.

This process never starts JAX. Each stage runs in a child that has the device to itself. So transformers fits in memory
too, and a kernel that crashes or hangs loses no earlier row.
"""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mirjax.tools.bench import processes, transformers_peer
from mirjax.tools.bench.engine import EngineRun, run_engines
from mirjax.tools.bench.kernels import run_kernels
from mirjax.tools.bench.reference import verify_engines
from mirjax.tools.bench.report import Report, Row
from mirjax.tools.bench.setup import ENGINES, KERNELS, Options
from mirjax.tools.bench.trial import Outcome
from mirjax.tools.bench.tuner import tune
from mirjax.tools.bench.worker import Began, Device, DeviceLost, Finished, Skipped, Worker, serve
from mirjax.types.errors import MirjaxError
from mirjax.version import __version__

# Shares of the time limit: for this process to start and end, for verifying each engine, and for each kernel.
_MARGIN, _VERIFY_SHARE, _KERNEL_SHARE = 0.03, 0.035, 0.03
# transformers gets at most this share of the limit, and of the time left, so that a reference can still run after it.
_PEER_SHARE, _PEER_SHARE_OF_REST = 0.25, 0.7
# Work counts as hung once it has taken both this multiple of its estimate and this share of the limit.
_HUNG_FACTOR, _HUNG_SHARE = 4, 0.25


def run_suite(options: Options, report: Report) -> bool:
    """Runs the benchmark. Returns True if something of mirjax's ran and nothing of it failed."""
    started, seconds, kinds = time.monotonic(), options.seconds, set(options.kinds)
    end = started + (1 - _MARGIN) * seconds
    verify_s = _VERIFY_SHARE * seconds * len(kinds.intersection(ENGINES))
    kernels_s = _KERNEL_SHARE * seconds * len(kinds.intersection(KERNELS))
    supervisor = _Supervisor(options, report)
    if kinds.difference(KERNELS):
        planned_s = (1 - _MARGIN) * seconds - verify_s - kernels_s
        supervisor.run(functools.partial(run_engines, seconds=planned_s), end - verify_s)
    unverified = supervisor.runs
    if supervisor.runs:
        peer_s = min(_PEER_SHARE * seconds, _PEER_SHARE_OF_REST * (end - time.monotonic()))
        unverified = transformers_peer.compare(supervisor.runs, supervisor.platform, options.samples, peer_s, report)
    if supervisor.ending is None and (unverified or kinds.intersection(KERNELS)):
        supervisor.run(functools.partial(_verify_and_run_kernels, runs=unverified), end)
    checked = {row.work for row in report.rows if row.ours}
    if unchecked := [run.kind for run in supervisor.runs if run.check not in checked]:
        report.note(f"\nNo judge ran for {', '.join(unchecked)}, so those times may be of wrong answers.")
    unfinished = [kind for kind in options.kinds if kind not in supervisor.finished or kind in unchecked]
    report.end(time.monotonic() - started, unfinished, supervisor.ending)
    return any(row.ours for row in report.rows) and not report.failures


def tune_for_suite(options: Options, report: Report) -> bool:
    """Tunes attention for the head shapes that the benchmark uses. Returns False if some back end failed."""
    supervisor = _Supervisor(options, report, heading=False)
    supervisor.run(_tune, math.inf)
    return "tune" in supervisor.finished


def _verify_and_run_kernels(worker: Worker, runs: Sequence[EngineRun]) -> None:
    verify_engines(worker, runs)
    run_kernels(worker)


def _tune(worker: Worker) -> None:
    worker.send(Began("tuning", "", worker.options.seconds))
    if tune(worker.setup, [worker.setup.sizes.heads], worker.options.seconds):
        worker.send(Finished("tune"))


class _Supervisor:
    """Runs worker processes and reports their messages. `ending` says why the run cannot go on, if it cannot."""

    def __init__(self, options: Options, report: Report, *, heading: bool = True) -> None:
        self._options, self._report, self._heading = options, report, heading
        self._current, self._hung_at, self._end = Began("", "", 0), math.inf, math.inf
        self.platform, self.runs, self.finished = "", list[EngineRun](), set[str]()
        self.ending: str | None = None

    @property
    def deadline(self) -> float:
        return min(self._hung_at, self._end)

    def run(self, stage: Callable[[Worker], object], end: float) -> None:
        """Runs a stage in a new worker, which is killed if it hangs or is still running at the time `end`."""
        self._end = end
        self.receive(Began("starting JAX", "", 30))
        try:
            processes.run_worker(functools.partial(serve, stage, self._options, end), self, self._report.log)
        except processes.ChildError as error:
            self._stop("crashed", str(error))
        except TimeoutError:
            if self._hung_at < end:
                self._stop("hung", f"it gave no answer in {self._hang_timeout_s:.0f} s")
            else:
                self._report.skip(self._current.work, self._current.by, "stopped at the time limit")

    def receive(self, message: Any) -> None:
        match message:
            case Device(platform, kind, settings):
                if self._heading and not self.platform:
                    title = f"Measured on {kind}, with mirjax {__version__} and jax {jax.__version__}: {settings}"
                    self._report.begin(title, kind)
                self.platform = platform
            case Began():
                self._current = message
                self._hung_at = time.monotonic() + self._hang_timeout_s
            case Row():
                self._report.add(message)
            case Skipped():
                self._report.skip(*message)
            case Finished(kind):
                self.finished.add(kind)
            case EngineRun():
                self.runs.append(message)
            case DeviceLost(cause):
                self._stop("left the device dead", cause)
            case MirjaxError():
                raise message
            case _:
                self._report.note(message)

    @property
    def _hang_timeout_s(self) -> float:
        return max(_HUNG_FACTOR * self._current.seconds, _HUNG_SHARE * self._options.seconds)

    def _stop(self, what: str, cause: str) -> None:
        work, by, _ = self._current
        self._report.add(Row(work, by, Outcome(problem=cause)))
        self.ending = f"The run ended early, since {work}{f' by {by}' if by else ''} {what}."
