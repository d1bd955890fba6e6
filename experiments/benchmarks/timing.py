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
    """The median time of each run, after one untimed round that compiles it."""
    return {name: statistics.median(samples[1:]) for name, samples in take_turns(runs, 1 + repeats).items()}


def take_turns(
    runs: Mapping[Name, Callable[[], object]],
    repeats: int,
    before: Callable[[Name], object] = lambda name: None,
    seconds: float = math.inf,
    least: int = 2,
) -> dict[Name, list[float]]:
    """Times the runs round-robin, so that a change in the machine's load affects all alike. `before` is not timed.

    The `least` rounds always run. No later one starts if it would end over `seconds` after the first began.
    """
    times: dict[Name, list[float]] = {name: [] for name in runs}
    began = time.perf_counter()
    for done in range(repeats):
        if done >= least and (time.perf_counter() - began) * (done + 1) / done > seconds:
            break
        for name, run in runs.items():
            before(name)
            start = time.perf_counter()
            jax.block_until_ready(run())
            times[name].append(time.perf_counter() - start)
    return times


def wait_until_idle() -> None:
    """Waits for threads here and in child processes to stop spinning, or they would take cores from the next run."""
    children = psutil.Process().children()

    def cpu_seconds() -> float:
        return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)

    for _ in range(200):
        used = cpu_seconds()
        time.sleep(0.02)
        if cpu_seconds() - used < 0.002:
            return
    raise RuntimeError("some thread never stops spinning, so no timing would be fair; unset OMP_WAIT_POLICY")


def usable_cores() -> int:
    """The cores that this process may use. XLA takes them all, so a baseline gets as many. `taskset` limits both."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()


def summary(values: Sequence[float] | np.ndarray, digits: int) -> str:
    """The median, and in brackets the least and the most."""
    return f"{np.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
