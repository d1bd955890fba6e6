"""The benchmark's table. Each row is printed as it arrives, so a run that crashes still shows the earlier ones."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mirjax.tools.bench.trial import Cost, Outcome
from mirjax.tools.planning.peaks import Peaks, peaks_of
from mirjax_kernels.attention.tuning import Phase

_NAMES = "{:41} {:17}"
_COLUMNS = _NAMES + "{:>10}{:>8}{:>8}{:>9}{:>9}{:>9}{:>8}{:>9}  {}"
_AIMS = {"decode": ("bandwidth", 0.85), "prefill": ("FLOPs", 0.70)}


class Row(NamedTuple):
    """One line of the table.

    Attributes:
        work: What was run.
        by: The back end or the baseline that ran it.
        ours: Whether it is mirjax's, so that its failure fails the benchmark.
        peer_s: The time of JAX's attention on the same work.
        aim: The phase whose target share of the device's peak applies.
    """

    work: str
    by: str
    outcome: Outcome = Outcome()
    cost: Cost | None = None
    ours: bool = True
    peer_s: float | None = None
    aim: Phase | None = None
    remark: str = ""


class Report:
    """Prints the table. Any of `peaks` that is None is looked up. `log` takes tracebacks and compiler output."""

    def __init__(self, peaks: Peaks, log: Path) -> None:
        self.peaks, self.log = peaks, log
        self.rows: list[Row] = []
        self._log_matters = False

    @staticmethod
    @contextlib.contextmanager
    def open(peaks: Peaks) -> Iterator["Report"]:
        """A report with a temporary log, which is kept only if something failed."""
        descriptor, name = tempfile.mkstemp(prefix="mirjax-bench-", suffix=".log")
        os.close(descriptor)
        report = Report(peaks, Path(name))
        try:
            yield report
        finally:
            if report._log_matters and report.log.stat().st_size:
                report.note(f"The details are in {report.log}")
            else:
                report.log.unlink()

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.rows if row.ours and not row.outcome.ok]

    def begin(self, title: str, device_kind: str) -> None:
        known = peaks_of(device_kind)
        self.peaks = Peaks(self.peaks.bandwidth or known.bandwidth, self.peaks.flops or known.flops)
        bandwidth, flops = self.peaks
        peaks = (
            "bandwidth unknown (give --peak_gbps)" if bandwidth is None else f"{bandwidth / 1e9:g} GB/s",
            "FLOPs unknown (give --peak_tflops)" if flops is None else f"{flops / 1e12:g} TFLOP/s in 16 bits",
        )
        titles = "work", "by", "ms", "spread", "GB/s", "of peak", "TFLOP/s", "of peak", "vs JAX", "error", ""
        self.note(f"{title}\nPeaks: {', '.join(peaks)}\n\n{_COLUMNS.format(*titles).rstrip()}")

    def add(self, row: Row) -> None:
        self.rows.append(row)
        outcome, names = row.outcome, _NAMES.format(row.work, row.by)
        if outcome.problem is not None:
            self.note(f"{names}{'FAILED' if row.ours else 'cannot run'}: {outcome.problem}", see_log=True)
            with self.log.open("a") as log:
                log.write(outcome.trace)
        elif outcome.seconds or outcome.error is not None:
            self.note(_COLUMNS.format(row.work, row.by, *self._cells(row)).rstrip())
        else:
            self.note(names + row.remark)

    def skip(self, work: str, by: str, reason: str) -> None:
        self.note(_NAMES.format(work, by) + reason)

    def end(self, seconds: float, unfinished: Sequence[str], ending: str | None) -> None:
        """Prints the summary. `unfinished` are kinds of work, and `ending` says why the run ended early, if it did."""
        ran = sum(row.ours for row in self.rows)
        failed = f"{len(self.failures)} FAILED" if self.failures else "none failed"
        self.note(f"\nRan {ran} of mirjax's in {seconds:.0f} s, and {failed}." if ran else "\nNothing ran.")
        if ending is not None:
            self.note(ending)
        if unfinished:
            more_time = "" if ending else ", with a larger --minutes if need be"
            self.note(f"For the rest, run again with --only={','.join(unfinished)}{more_time}.")

    def note(self, text: str, *, see_log: bool = False) -> None:
        self._log_matters |= see_log
        print(text, flush=True)

    def _cells(self, row: Row) -> list[str]:
        outcome, verdict = row.outcome, row.remark
        error = "-" if outcome.error is None else f"{outcome.error:.1e}"
        if not outcome.ok:
            return [*["-"] * 7, error, f"WRONG: the limit is {outcome.limit:.1e}"]
        if not outcome.seconds or row.cost is None:
            return [*["-"] * 7, error, verdict]
        seconds, shares = outcome.median, self._shares(row.cost, outcome.median)
        if any(share is not None and share > 1 for share in shares.values()):
            verdict = "over the peak, so the peak or the time is wrong"
        elif row.aim is not None and (share := shares[row.aim]) is not None:
            what, aim = _AIMS[row.aim]
            verdict = f"{'meets' if share >= aim else 'misses'} the aim of {aim:.0%} of {what}"
        return [
            f"{seconds * 1e3:.3f}",
            f"{(max(outcome.seconds) - min(outcome.seconds)) / seconds:.0%}" if outcome.seconds[1:] else "-",
            f"{row.cost.bytes / seconds / 1e9:.1f}",
            _percent(shares["decode"]),
            f"{row.cost.flops / seconds / 1e12:.3f}",
            _percent(shares["prefill"]),
            "-" if row.peer_s is None else f"{row.peer_s / seconds:.2f}x",
            error,
            verdict,
        ]

    def _shares(self, cost: Cost, seconds: float) -> dict[Phase, float | None]:
        """The share reached of each phase's bound: bandwidth for decode, and 16-bit FLOPs for prefill."""
        bandwidth, flops = self.peaks
        return {
            "decode": None if bandwidth is None else cost.bytes / seconds / bandwidth,
            "prefill": None if flops is None or cost.dtype.itemsize != 2 else cost.flops / seconds / flops,
        }


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
