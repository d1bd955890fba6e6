"""Checks and times the kernels and some engines on this machine's device, and tunes attention's tiles for it."""

from mirjax.bench.report import Report
from mirjax.bench.setup import KINDS, Options, Setup
from mirjax.bench.suite import run_suite, tune_for_suite
from mirjax.bench.tuner import tune
from mirjax.planning.peaks import Peaks, peaks_of

__all__ = ["KINDS", "Options", "Peaks", "Report", "Setup", "peaks_of", "run_suite", "tune", "tune_for_suite"]
