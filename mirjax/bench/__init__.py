"""Checks and times the kernels and an engine on this machine's device, and tunes attention's tiles for it."""

from mirjax.bench.peaks import Peaks, peaks_of
from mirjax.bench.report import Report
from mirjax.bench.setup import Setup
from mirjax.bench.suite import run_suite
from mirjax.bench.tuner import tune

__all__ = ["Peaks", "Report", "Setup", "peaks_of", "run_suite", "tune"]
