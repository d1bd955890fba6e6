"""Runs many configs on the engine, the simulator or a function, and keeps each result in a folder."""

from mirjax.sweeps.api import read_sweep, sweep
from mirjax.sweeps.results import SweepResults

__all__ = ["SweepResults", "read_sweep", "sweep"]
