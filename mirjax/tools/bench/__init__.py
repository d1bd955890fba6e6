"""`mirjax bench`: verifies and times kernels and engines on this machine's device, and tunes attention's tiles."""

from mirjax.tools.bench.report import Report
from mirjax.tools.bench.setup import KINDS, Options, Setup
from mirjax.tools.bench.suite import run_suite, tune_for_suite
from mirjax.tools.bench.tuner import tune
from mirjax.tools.planning.peaks import Peaks, peaks_of

__all__ = ["KINDS", "Options", "Peaks", "Report", "Setup", "peaks_of", "run_suite", "tune", "tune_for_suite"]
