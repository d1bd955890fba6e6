"""The engine's loop, with a virtual clock in place of the real one and a cost model in place of the device."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from mirjax.checks import as_float
from mirjax.config import ResolvedConfig
from mirjax.errors import InvalidArgumentError, MirjaxError
from mirjax.params import SamplingParams
from mirjax.request import Request
from mirjax.scheduler import Event, Plan, Result, commit, initial_state, schedule, submit
from mirjax.simulation.cost import CostModel
from mirjax.simulation.report import Record
from mirjax.simulation.steps import Step
from mirjax.simulation.workload import TraceRequest, Vocabulary


class Replay:
    """One run. A request that arrives during a step is seen after it, and a step's tokens all come at its end."""

    def __init__(self, config: ResolvedConfig, cost: CostModel) -> None:
        self.config, self.cost, self.state = config, cost, initial_state(config)
        self.now = self.busy_s = 0.0
        self._vocabulary = Vocabulary()
        self._output_token: dict[int, int] = {}
        self._first_token_at: dict[int, float] = {}

    def run(self, requests: Sequence[TraceRequest], arrivals: Sequence[float]) -> Iterator[tuple[int, Record]]:
        """Yields each request's index and record as it ends. `arrivals` are their times on the clock, in order."""
        arrived = 0
        while arrived < len(requests) or self.state.requests:
            if not self.state.requests:
                self.now = max(self.now, arrivals[arrived])
            while arrived < len(requests) and arrivals[arrived] <= self.now:
                request = self._request(arrived, requests[arrived], arrivals[arrived])
                self.state, events = submit(self.config, self.state, request)
                yield from self._observe(events)
                arrived += 1
            self.state, plan = schedule(self.config, self.state, self.now)
            yield from self._observe(plan.events)
            if plan.has_work:
                yield from self._observe(self._step(plan))
            elif self.state.requests and not plan.events:
                raise MirjaxError(f"the scheduler planned nothing in {self.state}; report this with the config")

    def _request(self, index: int, entry: TraceRequest, arrival: float) -> Request:
        self._output_token[index] = self._vocabulary.output_token(entry)
        # The scheduler refuses an overlong prompt by its length alone, so that one need take no memory.
        fits = entry.prompt_tokens < self.config.max_model_len
        return Request(
            index,
            self._vocabulary.prompt(entry) if fits else np.broadcast_to(np.int32(0), entry.prompt_tokens),
            SamplingParams(max_tokens=entry.output_tokens),
            arrival=arrival,
            deadline=None if entry.timeout_s is None else arrival + entry.timeout_s,
            priority=entry.priority,
            context_key=entry.context_key,
        )

    def _step(self, plan: Plan) -> tuple[Event, ...]:
        step = Step.of(self.config, plan)
        given = self.cost.seconds(step)
        if not 0 <= (seconds := as_float(given)) < math.inf:
            raise InvalidArgumentError(f"the cost model gave {given!r} for {step}; return a finite number from 0")
        self.now += seconds
        self.busy_s += seconds
        results = [Result((self._output_token[span.state.id],) * span.samples) for span in plan.spans]
        self.state, events = commit(self.config, self.state, plan, results)
        return events

    def _observe(self, events: Iterable[Event]) -> Iterator[tuple[int, Record]]:
        for event in events:
            state, request = event.state, event.state.request
            if event.tokens:
                self._first_token_at.setdefault(request.id, self.now)
            if state.outcome is None:
                continue
            del self._output_token[request.id]
            admitted_at, first_token_at = state.history.admitted_at, self._first_token_at.pop(request.id, None)
            record = Record(
                arrival_s=request.arrival,
                queue_s=None if admitted_at is None else admitted_at - request.arrival,
                first_token_s=None if first_token_at is None else first_token_at - request.arrival,
                total_s=self.now - request.arrival,
                prompt_tokens=len(request.prompt),
                cached_tokens=state.history.cached_tokens,
                cache_source=state.history.cache_source,
                output_tokens=len(state.tokens) - len(request.prompt),
                preemptions=state.history.preemptions,
                outcome=state.outcome,
            )
            yield request.id, record
