"""Prints each result as it comes, so that a run that dies still leaves those before it."""

from typing import NamedTuple

from mirjax.bench.peaks import Peaks
from mirjax.bench.trial import Cost, Outcome
from mirjax_kernels.attention.tuning import Phase

_COLUMNS = "{:38}{:17}{:>10}{:>8}{:>8}{:>9}{:>9}{:>9}{:>8}{:>9}  {}"
_AIMS = {"decode": ("bandwidth", 0.85), "prefill": ("FLOPs", 0.70)}


class Row(NamedTuple):
    """`peer_s` is the time of JAX's attention on the same work. With an `aim`, that phase's share is held to it."""

    work: str
    by: str
    outcome: Outcome
    cost: Cost | None = None
    ours: bool = True
    peer_s: float | None = None
    aim: Phase | None = None


class Report:
    def __init__(self, peaks: Peaks) -> None:
        self.peaks = peaks
        self.rows: list[Row] = []
        self.skipped = 0

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.rows if row.ours and not row.outcome.sound]

    def begin(self) -> None:
        bandwidth, flops = self.peaks
        known = (
            "bandwidth unknown (give --peak_gbps)" if bandwidth is None else f"{bandwidth / 1e9:g} GB/s",
            "FLOPs unknown (give --peak_tflops)" if flops is None else f"{flops / 1e12:g} TFLOP/s in 16 bits",
        )
        titles = "work", "by", "ms", "spread", "GB/s", "of peak", "TFLOP/s", "of peak", "vs JAX", "error", ""
        self.note(f"Peaks: {', '.join(known)}\n\n{_COLUMNS.format(*titles).rstrip()}")

    def add(self, row: Row) -> None:
        self.rows.append(row)
        outcome, cells, verdict = row.outcome, ["-"] * 7, ""
        if outcome.problem is not None:
            return self.note(f"{row.work:38}{row.by:17}{'FAILED' if row.ours else 'cannot run'}: {outcome.problem}")
        if not outcome.sound:
            verdict = f"WRONG: the limit is {outcome.limit:.1e}"
        elif outcome.seconds and row.cost is not None:
            seconds, shares = outcome.median, self._shares(row.cost, outcome.median)
            cells = [
                f"{seconds * 1e3:.3f}",
                f"{(max(outcome.seconds) - min(outcome.seconds)) / seconds:.0%}" if outcome.seconds[1:] else "-",
                f"{row.cost.bytes / seconds / 1e9:.1f}",
                _percent(shares["decode"]),
                f"{row.cost.flops / seconds / 1e12:.3f}",
                _percent(shares["prefill"]),
                "-" if row.peer_s is None else f"{row.peer_s / seconds:.2f}x",
            ]
            if row.aim is not None and (share := shares[row.aim]) is not None:
                what, aim = _AIMS[row.aim]
                verdict = f"{'meets' if share >= aim else 'misses'} the aim of {aim:.0%} of {what}"
            if any(share is not None and share > 1 for share in shares.values()):
                verdict = "over the peak, so the peak or the time is wrong"
        error = "-" if outcome.error is None else f"{outcome.error:.1e}"
        return self.note(_COLUMNS.format(row.work, row.by, *cells, error, verdict).rstrip())

    def skip(self, work: str, by: str) -> None:
        self.skipped += 1
        self.note(f"{work:38}{by:17}out of time")

    def end(self, seconds: float) -> None:
        failed = f"{len(self.failures)} FAILED" if self.failures else "none failed"
        skipped = f"; {self.skipped} more need a larger --minutes" if self.skipped else ""
        self.note(f"\nRan {sum(row.ours for row in self.rows)} of mirjax's in {seconds:.0f} s, and {failed}{skipped}.")

    def note(self, text: str) -> None:
        print(text, flush=True)

    def _shares(self, cost: Cost, seconds: float) -> dict[Phase, float | None]:
        """Of the peak that bounds each phase. That of products holds only for 16 bits."""
        bandwidth, flops = self.peaks
        return {
            "decode": None if bandwidth is None else cost.bytes / seconds / bandwidth,
            "prefill": None if flops is None or cost.dtype.itemsize != 2 else cost.flops / seconds / flops,
        }


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
