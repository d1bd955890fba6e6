"""Runs many configs on the engine, the simulator or a function, and keeps each result in a folder."""

from mirjax.tools.sweeps.api import read_sweep, sweep
from mirjax.tools.sweeps.results import SweepResults

__all__ = ["SweepResults", "read_sweep", "sweep"]
