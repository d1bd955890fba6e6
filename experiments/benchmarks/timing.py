"""Times several runs against each other on a noisy machine."""

import math
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np
import psutil

Name = TypeVar("Name")


def median_seconds(runs: Mapping[Name, Callable[[], object]], repeats: int) -> dict[Name, float]:
    """A first turn compiles."""
    return {name: statistics.median(each[1:]) for name, each in take_turns(runs, 1 + repeats).items()}


def take_turns(
    runs: Mapping[Name, Callable[[], object]],
    repeats: int,
    before: Callable[[Name], object] = lambda name: None,
    seconds: float = math.inf,
) -> dict[Name, list[float]]:
    """Each run's seconds. They take turns, so that a change in the machine's load meets all. `before` is not timed.

    After two rounds, which a spread needs, none starts that would end later than `seconds` after the first began.
    """
    times: dict[Name, list[float]] = {name: [] for name in runs}
    began = time.perf_counter()
    for done in range(repeats):
        if done > 1 and (time.perf_counter() - began) * (done + 1) / done > seconds:
            break
        for name, run in runs.items():
            before(name)
            start = time.perf_counter()
            jax.block_until_ready(run())
            times[name].append(time.perf_counter() - start)
    return times


def wait_until_idle() -> None:
    """OpenMP's and BLAS's threads spin for a while after their work, and would take cores from the next run."""
    for _ in range(200):
        used = time.process_time()
        time.sleep(0.02)
        if time.process_time() - used < 0.002:
            return
    raise RuntimeError("some thread never stops spinning, so no timing would be fair; unset OMP_WAIT_POLICY")


def usable_cores() -> int:
    """XLA uses every core that the process may, so whatever it is compared with gets as many. `taskset` limits all."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()


def summary(values: Sequence[float] | np.ndarray, digits: int) -> str:
    """The median, and in brackets the least and the most."""
    return f"{np.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
