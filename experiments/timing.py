"""Times several runs against each other on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax

Name = TypeVar("Name")


def median_seconds(runs: Mapping[Name, Callable[[], object]], repeats: int) -> dict[Name, float]:
    """The runs take turns, so that a change in the machine's load meets them all. A first turn compiles."""
    times: dict[Name, list[float]] = {name: [] for name in runs}
    for _ in range(1 + repeats):
        for name, run in runs.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}
