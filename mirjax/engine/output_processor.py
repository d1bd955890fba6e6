"""Takes each step's outputs to the requests that wait for them.

An ordinary decode's tokens only go into a buffer, by slot. Python runs for a request when its prefill ends, when it
ends, and when its buffer is full. It runs in every step only for stop strings, a grammar, extra outputs or a reader.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from mirjax.config import ResolvedConfig
from mirjax.runtime import Output, Outputs
from mirjax.scheduler import Event, Events, Plan, Result, Results, Spans
from mirjax.scheduler.slots import Ints, true_rows
from mirjax.types.request import Outcome, Request

_BUFFERED_TOKENS = 256


class Client(Protocol):
    """Whoever waits for one request: a `RequestOutputState`, or another engine.

    Attributes:
        matcher: Its place in a grammar, if it has one.
        needs_every_step: If not, the tokens of its decodes may come late, through `extend`.
    """

    id: int
    refusal: Outcome | None
    matcher: Any
    needs_every_step: bool

    def request(self, now: float) -> Request:
        """What it asks of the scheduler, on arriving at `now`."""

    def accept(self, output: Output) -> Result:
        """Takes one span's output before its commit, and says how much of it counts."""

    def extend(self, tokens: list[int], logprobs: list[float], step_ends: list[int]) -> None:
        """Takes the tokens of several steps. `step_ends` counts them up to the end of each."""

    def publish(self) -> None:
        """Lets readers see the tokens that it has taken, which are now committed."""

    def report(self, event: Event, now: float) -> None:
        """Hears of its first token, a change of phase or its end."""

    def abandon(self, outcome: Outcome, now: float) -> None:
        """Ends it with no word from the scheduler."""


class _Buffer:
    """One replica's tokens that no client has taken yet, by slot. `ids` has each slot's request, or -1."""

    def __init__(self, slots: int, width: int) -> None:
        self.ids, self.counts = np.full(slots, -1), np.zeros(slots, np.int64)
        self.buffers = np.zeros(slots, np.bool_)
        self._tokens, self._logprobs = np.zeros((slots, width), np.int32), np.zeros((slots, width), np.float32)
        self._ends_step = np.zeros((slots, width + 1), np.bool_)

    def append(self, slots: Ints, tokens: np.ndarray, logprobs: np.ndarray, counts: Ints) -> None:
        """Whole rows are copied. What lies past a row's count is overwritten by its next tokens."""
        starts = self.counts[slots]
        places = np.add.outer(slots * self._tokens.shape[1] + starts, np.arange(tokens.shape[1]))
        self._tokens.ravel()[places], self._logprobs.ravel()[places] = tokens, logprobs
        self.counts[slots] = ends = starts + counts
        self._ends_step[slots, ends] = True

    def flush(self, slot: int, client: Client) -> None:
        if count := self.counts.item(slot):
            step_ends = np.flatnonzero(self._ends_step[slot, 1:]) + 1
            client.extend(
                self._tokens[slot, :count].tolist(), self._logprobs[slot, :count].tolist(), step_ends.tolist()
            )
            self.counts[slot], self._ends_step[slot] = 0, False


class OutputProcessor:
    """It needs the engine's lock. `clients` has each request's, by id, until it ends."""

    def __init__(self, config: ResolvedConfig) -> None:
        self.clients: dict[int, Client] = {}
        width = _BUFFERED_TOKENS + config.lookahead
        self._buffers = [_Buffer(config.max_num_seqs, width) for _ in range(config.data_parallel_size)]
        self._places: dict[int, tuple[_Buffer, int]] = {}
        self._unpublished: list[Client] = []

    @contextlib.contextmanager
    def adding(self, clients: Sequence[Client]) -> Iterator[None]:
        """Registers the clients, unless the block raises."""
        self.clients.update((client.id, client) for client in clients)
        try:
            yield
        except BaseException:
            for client in clients:
                self.clients.pop(client.id, None)
            raise

    def guides(self, plans: Sequence[Plan]) -> dict[int, Any]:
        """The grammar of each request that samples under one in these plans, by id."""
        ids = (plan.spans.rows.request_id[plan.spans.rows.constrained & (plan.spans.samples > 0)] for plan in plans)
        clients = (self.clients.get(request_id) for replica in ids for request_id in replica.tolist())
        return {client.id: client.matcher for client in clients if client and client.matcher}

    def process(self, plans: Sequence[Plan], outputs: Sequence[Outputs]) -> list[Results]:
        """Hands out a step's outputs, and returns what `commit` needs of them."""
        by_replica = zip(self._buffers, plans, outputs, strict=True)
        return [self._process(buffer, plan.spans, given) for buffer, plan, given in by_replica]

    def report(self, events: Events, now: float) -> None:
        """After every change of state."""
        for event in events.milestones:
            client = self.clients[event.state.id]
            self._unbind(client.id)
            client.report(event, now)
            if event.state.outcome is not None:
                del self.clients[client.id]
        self._publish()

    def flush(self, ids: Iterable[int] | None = None) -> None:
        """Brings these clients up to date, or all. Each is asked again whether it `needs_every_step`."""
        for request_id in list(self._places if ids is None else ids):
            self._unbind(request_id)
        self._publish()

    def abandon(self, outcome: Outcome, now: float) -> None:
        """Ends every client that is left, with no word from the scheduler."""
        self.flush()
        clients, self.clients = self.clients, {}
        for client in clients.values():
            client.abandon(outcome, now)

    def _process(self, buffer: _Buffer, spans: Spans, outputs: Outputs) -> Results:
        slots, ids = spans.slots, spans.rows.request_id
        for row in true_rows(spans.decoding & (buffer.ids[slots] != ids)):
            self._bind(buffer, slots.item(row), ids.item(row))
        buffered = spans.decoding & buffer.buffers[slots]
        counts, finite = outputs.counts.astype(np.int64), outputs.finite.copy()
        buffer.append(slots, outputs.tokens, outputs.logprobs, counts * buffered)
        for request_id in buffer.ids[buffer.counts >= _BUFFERED_TOKENS].tolist():
            self._unbind(request_id)

        outcomes = {}
        for row in true_rows(~buffered):
            result = Result()
            if (client := self.clients.get(ids.item(row))) is not None:
                if not spans.decoding[row]:
                    self._unbind(client.id)  # It was preempted, and its earlier tokens may wait in another slot.
                result = client.accept(outputs.output(row))
                self._unpublished.append(client)
            counts[row], finite[row] = len(result.tokens), result.finite
            if result.outcome is not None:
                outcomes[row] = result.outcome
        return Results(outputs.tokens, counts, finite, outputs.drafted, outcomes)

    def _bind(self, buffer: _Buffer, slot: int, request_id: int) -> None:
        """Gives a slot's buffer to the request that now decodes there."""
        self._unbind(buffer.ids.item(slot))
        self._unbind(request_id)
        if (client := self.clients.get(request_id)) is not None:
            buffer.ids[slot], buffer.buffers[slot] = request_id, not client.needs_every_step
            self._places[request_id] = buffer, slot

    def _unbind(self, request_id: int) -> None:
        """Empties the request's buffer into its client, and frees it."""
        if (place := self._places.pop(request_id, None)) is not None:
            (buffer, slot), client = place, self.clients[request_id]
            buffer.flush(slot, client)
            buffer.ids[slot], buffer.buffers[slot] = -1, False
            self._unpublished.append(client)

    def _publish(self) -> None:
        clients, self._unpublished = self._unpublished, []
        for client in clients:
            client.publish()
