"""The rows of a timeline. Times are seconds from its start."""

import dataclasses
import heapq
from collections.abc import Iterable
from typing import NamedTuple

PHASES = ("blocked", "waiting", "prefill", "decode", "preempted", "receiving", "remote")


class Lane(NamedTuple):
    """One scheduler. `engine` is `prefill` or `decode` in simulated disaggregated prefill, and otherwise empty."""

    engine: str
    replica: int

    def __str__(self) -> str:
        return f"{self.engine} engine, replica {self.replica}" if self.engine else f"replica {self.replica}"


class Stretch(NamedTuple):
    """The time that a request spent in one of the `PHASES`. Recomputing after a preemption counts as `prefill`."""

    lane: Lane
    request: int
    phase: str
    start_s: float
    end_s: float


class Ending(NamedTuple):
    lane: Lane
    request: int
    at_s: float
    finish_reason: str
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


class StepTime(NamedTuple):
    """One step's start and end, and the tokens that it planned in all replicas.

    It starts when it is planned, or at the previous commit if it was planned ahead, and ends at its commit.
    """

    engine: str
    start_s: float
    end_s: float
    prefill_tokens: int
    decode_tokens: int


class Pool(NamedTuple):
    """A lane's pool, with its size on the device and on the host."""

    lane: Lane
    name: str
    pages: int
    host_pages: int


class PageUse(NamedTuple):
    """A pool's pages from this moment on: those that requests hold, those only cached, and those in the host tier."""

    at_s: float
    held: int
    cached: int
    host: int


@dataclasses.dataclass(repr=False)
class Records:
    """Plain lists of named tuples, so `pandas.DataFrame(timeline.stretches)` is a table."""

    title: str
    simulated: bool
    stretches: list[Stretch] = dataclasses.field(default_factory=list)
    endings: list[Ending] = dataclasses.field(default_factory=list)
    steps: list[StepTime] = dataclasses.field(default_factory=list)
    pages: dict[Pool, list[PageUse]] = dataclasses.field(default_factory=dict)
    duration_s: float = 0.0

    @property
    def lanes(self) -> list[Lane]:
        return list(dict.fromkeys(pool.lane for pool in self.pages))


def rows_of(stretches: Iterable[Stretch], *, packed: bool) -> dict[int, int]:
    """Assigns a plot row to each request of a lane, by arrival. With `packed`, rows of finished requests are reused."""
    lives: dict[int, tuple[float, float]] = {}
    for stretch in stretches:
        start, end = lives.get(stretch.request, (stretch.start_s, stretch.end_s))
        lives[stretch.request] = min(start, stretch.start_s), max(end, stretch.end_s)
    rows, left, taken = {}, list[int](), list[tuple[float, int]]()
    for request in sorted(lives, key=lambda request: (lives[request][0], request)):
        start, end = lives[request]
        while packed and taken and taken[0][0] <= start:
            heapq.heappush(left, heapq.heappop(taken)[1])
        rows[request] = heapq.heappop(left) if left else len(taken)
        heapq.heappush(taken, (end, rows[request]))
    return rows
