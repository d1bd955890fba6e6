"""An engine's loop, with a virtual clock in place of the real one and a cost model in place of the device."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from mirjax.scheduler import Event, Plan, Results
from mirjax.scheduler.commands import Command, Commit, Schedule
from mirjax.scheduler.replicas import Replicas, Transition
from mirjax.simulation.layout import Layout
from mirjax.simulation.steps import Step
from mirjax.timeline import Recorder
from mirjax.types.errors import InvalidArgumentError, MirjaxError
from mirjax.types.values import as_float

# Something from outside that changes an engine. It gives the events that came of that.
Message = Callable[[], tuple[Event, ...]]


class Engine:
    """Replicas in lockstep. A message that comes during a step is seen after it, and a step's tokens come at its end.

    It gives only milestones among the events. Each request's output repeats its token in `output_tokens`, by id.

    Attributes:
        busy_s: The time in steps, each as long as its slowest share.
        replica_busy_s: Each replica's own shares.
        recorder: If there is one, it is told of every change.
    """

    def __init__(self, layout: Layout, output_tokens: np.ndarray) -> None:
        self.layout, self.config, self.replicas = layout, layout.config, Replicas.initial(layout.config)
        self.now, self.busy_s, self.steps = 0.0, 0.0, 0
        self.replica_busy_s = [0.0] * self.config.data_parallel_size
        self.recorder: Recorder | None = None
        self._output_tokens, self._plans_at = output_tokens, math.inf
        self._inbox: list[tuple[float, int, Message]] = []
        self._posted = itertools.count()

    @property
    def wakes_at(self) -> float:
        """When it next has something to do, as far as it knows."""
        return max(self.now, min(self._plans_at, self._inbox[0][0] if self._inbox else math.inf))

    def clock(self) -> float:
        return self.now

    def post(self, time: float, message: Message) -> None:
        heapq.heappush(self._inbox, (time, next(self._posted), message))

    def apply(self, command: Command) -> Transition:
        transition = command.apply(self.config, self.replicas)
        self.replicas = transition.replicas
        if self.recorder is not None:
            self.recorder.observe(command, transition)
        return transition

    def post_command(self, time: float, command: Command) -> None:
        self.post(time, lambda: self.apply(command).events.milestones)

    def run(self) -> Iterator[Event]:
        """Until it has nothing left to do."""
        while self._inbox or self._plans_at < math.inf:
            yield from self.advance()

    def advance(self) -> Iterator[Event]:
        """Wakes, reads its messages and runs a step. Each event is given while `now` is its time."""
        self.now = self.wakes_at
        while self._inbox and self._inbox[0][0] <= self.now:
            yield from heapq.heappop(self._inbox)[2]()
        _, events, plans = self.apply(Schedule(self.now))
        yield from events.milestones
        if works := any(plan.has_work for plan in plans):
            yield from self._step(plans)
        if not self.replicas.busy:
            self._plans_at = math.inf
        elif works or events:
            self._plans_at = self.now
        elif (lease := self.replicas.waits_until) is not None:
            self._plans_at = lease
        else:
            raise MirjaxError(f"the scheduler planned nothing in {self.replicas.states}; report this with the config")

    def _step(self, plans: tuple[Plan, ...]) -> tuple[Event, ...]:
        slowest, results = 0.0, []
        for index, plan in enumerate(plans):
            if plan.has_work:
                share = self._seconds(plan)
                self.replica_busy_s[index] += share
                slowest = max(slowest, share)
            results.append(Results.repeating(self._output_tokens[plan.spans.rows.request_id], plan.spans))
        self.now += slowest
        self.busy_s += slowest
        self.steps += any(plan.spans for plan in plans)
        return self.apply(Commit(plans, results)).events.milestones

    def _seconds(self, plan: Plan) -> float:
        step = Step.of(self.config, plan)
        given = self.layout.cost.seconds(step)
        if not 0 <= (seconds := given if type(given) is float else as_float(given)) < math.inf:
            raise InvalidArgumentError(f"the cost model gave {given!r} for {step}; return a finite number from 0")
        return seconds
