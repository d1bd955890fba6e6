"""The link between a prefill engine and a decode engine, and the protocol that they follow over it."""

import collections
import functools
import math
from collections.abc import Iterator

from mirjax.scheduler import Event, Phase, RequestState, Result
from mirjax.scheduler.commands import Cancel, Receive, Recompute, Submit
from mirjax.simulation.engine import Engine
from mirjax.types.request import Outcome, Role

_PULLED = Outcome("length")


class Link:
    """The simulated KV transfer link.

    Transfers run one at a time at the full `bandwidth`, and each arrives `latency_s` after its last byte was sent.

    Attributes:
        begun: The hand-overs that the decode side asked for.
        transfer_s: For each that was received, the time from the end of its prefill to its last byte's arrival.
    """

    def __init__(self, prefill: Engine, decode: Engine, bandwidth: float, latency_s: float) -> None:
        self.prefill, self.decode, self.bandwidth, self.latency_s = prefill, decode, bandwidth, latency_s
        self.begun = self.sent_bytes = 0
        self.transfer_s: list[float] = []
        self._free_at = 0.0
        self._lacking_bytes: dict[int, int] = {}  # Of each request that is `RECEIVING`.
        self._queue: collections.deque[tuple[float, RequestState]] = collections.deque()

    def run(self) -> Iterator[Event]:
        """Runs both engines, and yields the decode side's events.

        Whichever part wakes first runs next, so no message can arrive in an engine's past.
        """
        while True:
            sends_at = max(self._free_at, self._queue[0][0]) if self._queue else math.inf
            first = min(sends_at, self.decode.wakes_at, self.prefill.wakes_at)
            if first == math.inf:
                return
            if first == sends_at:
                self._send(first)
            elif first == self.decode.wakes_at:
                for event in self.decode.advance():
                    self._observe_decode(event)
                    yield event
            else:
                for event in self.prefill.advance():
                    self._observe_prefill(event)

    def _send(self, start: float) -> None:
        """Sends the pages that have waited longest, if they are still wanted."""
        ready_at, theirs = self._queue.popleft()
        if (size := self._lacking_bytes.get(theirs.id)) is not None:
            self.sent_bytes += size
            self._free_at = start + size / self.bandwidth
            arrival = self._free_at + self.latency_s
            self.decode.post(arrival, functools.partial(self._receive, theirs, arrival - ready_at))

    def _observe_decode(self, event: Event) -> None:
        state, pools = event.state, self.decode.config.pools
        if state.phase is Phase.RECEIVING:
            self.begun += 1
            places = zip(pools, state.table.lacking(pools, len(state.tokens)), strict=True)
            self._lacking_bytes[state.id] = sum(pool.page_bytes * len(place) for pool, place in places)
            self.prefill.post_command(self.decode.now, Submit([state.request._replace(role=Role.PREFILL)]))
        elif self._lacking_bytes.pop(state.id, None) is not None:
            self.prefill.post_command(self.decode.now, Cancel([state.id]))

    def _observe_prefill(self, event: Event) -> None:
        if event.state.phase is Phase.REMOTE:
            self._queue.append((self.prefill.now, event.state))
        elif event.state.outcome is not None and event.state.id in self._lacking_bytes:
            self.decode.post(self.prefill.now, functools.partial(self._recompute, event.state.id))

    def _receive(self, theirs: RequestState, seconds: float) -> tuple[Event, ...]:
        if self._lacking_bytes.pop(theirs.id, None) is None:
            return ()
        self.transfer_s.append(seconds)
        self.prefill.post_command(self.decode.now, Cancel([theirs.id], _PULLED))
        first_token = Result((int(theirs.tokens[-1]),))
        return self.decode.apply(Receive(theirs.id, theirs.table.windows, first_token)).events.milestones

    def _recompute(self, request_id: int) -> tuple[Event, ...]:
        if self._lacking_bytes.pop(request_id, None) is None:
            return ()
        return self.decode.apply(Recompute(request_id)).events.milestones
