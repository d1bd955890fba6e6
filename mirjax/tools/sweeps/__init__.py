"""Parameter sweeps: runs many configs on the engine, the simulator or a function, and stores each result."""

from mirjax.tools.sweeps.api import read_sweep, sweep
from mirjax.tools.sweeps.results import SweepResults

__all__ = ["SweepResults", "read_sweep", "sweep"]
