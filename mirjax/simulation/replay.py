"""Sends a trace to an engine, or to a pair that splits prefill from decode, and records how each request fares."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from mirjax.scheduler import Event
from mirjax.scheduler.commands import Submit
from mirjax.simulation.engine import Engine
from mirjax.simulation.layout import Layout
from mirjax.simulation.link import Link
from mirjax.simulation.report import Record
from mirjax.simulation.workload import TraceRequest, Vocabulary
from mirjax.timeline import Recorder, Timeline
from mirjax.types.params import SamplingParams
from mirjax.types.request import Request, Role


class Replay:
    """One run of `count` requests through `engine`. With a `prefill` layout, another prefills over the `link`."""

    def __init__(self, layout: Layout, prefill: Layout | None, bandwidth: float, latency_s: float, count: int) -> None:
        self._vocabulary = Vocabulary()
        self._output_tokens = np.zeros(count, np.int32)
        self._first_token_at: dict[int, float] = {}
        self.engine = Engine(layout, self._output_tokens)
        self.link: Link | None = None
        if prefill is not None:
            self.link = Link(Engine(prefill, self._output_tokens), self.engine, bandwidth, latency_s)

    def run(self, requests: Sequence[TraceRequest], arrivals: Sequence[float]) -> Iterator[tuple[int, Record]]:
        """Yields each request's index and record as it ends. `arrivals` are their times on the clock, in order."""
        for index, (entry, arrival) in enumerate(zip(requests, arrivals, strict=True)):
            self.engine.post(arrival, functools.partial(self._submit, index, entry, arrival))
        for event in (self.link or self.engine).run():
            if (record := self._record(event)) is not None:
                yield event.state.id, record

    @contextlib.contextmanager
    def recording(self, timeline: Timeline | None) -> Iterator[None]:
        engines = {"": self.engine} if self.link is None else {"prefill": self.link.prefill, "decode": self.engine}
        if timeline is not None:
            for name, engine in engines.items():
                engine.recorder = Recorder(timeline, engine.config, engine.replicas, engine.clock, name)
        yield
        for engine in engines.values():
            if engine.recorder is not None:
                engine.recorder.close(self.engine.now)

    def _submit(self, index: int, entry: TraceRequest, arrival: float) -> tuple[Event, ...]:
        self._output_tokens[index] = self._vocabulary.output_token(entry)
        # The scheduler refuses an overlong prompt by its length alone, so that one need take no memory.
        fits = entry.prompt_tokens < self.engine.config.max_model_len
        request = Request(
            index,
            self._vocabulary.prompt(entry) if fits else np.broadcast_to(np.int32(0), entry.prompt_tokens),
            SamplingParams(max_tokens=entry.output_tokens),
            arrival=arrival,
            deadline=None if entry.timeout_s is None else arrival + entry.timeout_s,
            priority=entry.priority,
            context_key=entry.context_key,
            role=Role.WHOLE if self.link is None else Role.DECODE,
        )
        return self.engine.apply(Submit([request])).events.milestones

    def _record(self, event: Event) -> Record | None:
        """None until the request ends."""
        state, request, now = event.state, event.state.request, self.engine.now
        if event.tokens:
            self._first_token_at.setdefault(request.id, now)
        if state.outcome is None:
            return None
        admitted_at, first_token_at = state.history.admitted_at, self._first_token_at.pop(request.id, None)
        return Record(
            arrival_s=request.arrival,
            queue_s=None if admitted_at is None else admitted_at - request.arrival,
            first_token_s=None if first_token_at is None else first_token_at - request.arrival,
            total_s=now - request.arrival,
            prompt_tokens=len(request.prompt),
            cached_tokens=state.history.cached_tokens,
            cache_source=state.history.cache_source,
            output_tokens=len(state.tokens) - len(request.prompt),
            preemptions=state.history.preemptions,
            outcome=state.outcome,
        )
