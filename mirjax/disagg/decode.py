"""The decode side of disaggregated prefill. Each `RECEIVING` request has a thread that runs its hand-over."""

import logging
import math
import queue
import secrets
import threading
import time
from collections.abc import Sequence
from typing import Any

from mirjax.disagg.carriers import Carrier
from mirjax.disagg.link import Link
from mirjax.engine.core import Core
from mirjax.runtime import kv_transfer
from mirjax.scheduler import Phase, RequestState
from mirjax.scheduler.commands import Receive, Recompute
from mirjax.types.errors import PeerError

logger = logging.getLogger("mirjax")
# Pages in transit take memory outside both pools, so only a few small parcels are in transit at once.
_MOST_PULLS, _MOST_PARCEL_BYTES = 4, 2**27
_POLL_S = 0.05


class DecodeSide:
    """Fetches prefills from one other engine. If a hand-over fails for any reason, the request is prefilled here."""

    def __init__(self, core: Core, link: Link, carrier: Carrier, *, alike: bool) -> None:
        self.link, self._core, self._carrier = link, core, carrier
        self.replies: dict[int, queue.SimpleQueue[dict[str, Any]]] = {}
        self._pulls = threading.Semaphore(_MOST_PULLS)
        # If the other side is sharded differently, one device may hold a whole parcel.
        self._parcel_bytes = _MOST_PARCEL_BYTES // (1 if alike else core.config.tensor_parallel_size)
        self._heard_at = -math.inf
        link.start(self._handle, carrier.close)

    def fetch(self, state: RequestState) -> None:
        """Starts a request's hand-over. Call it inside `locks.edit()`."""
        matcher, self.replies[state.id] = self._core.clients[state.id].matcher, queue.SimpleQueue()
        request, lora = state.request, state.request.lora
        # The other engine finds the adapter among its own.
        request = request._replace(lora=lora and lora._replace(tensors=None))
        self.link.send(kind="prefill", id=state.id, request=request, mask=matcher and matcher.masks())
        self.link.spawn(self._fetch, state)

    def _handle(self, message: dict[str, Any]) -> None:
        self._heard_at = self._core.clock.now()
        if (replies := self.replies.get(message["id"])) is not None:
            replies.put(message)

    def _fetch(self, state: RequestState) -> None:
        core, pulled = self._core, False
        try:
            ready = self._reply(state.id, lambda: self._check_still_waiting(state))
            if ready["fingerprint"] != core.replicas.fingerprint:
                raise PeerError("the prefill side has other weights now; update both engines")
            wanted = state.table.lacking(core.config.pools, len(state.tokens))
            for places in kv_transfer.in_parts(core.config.pools, wanted, self._parcel_bytes):
                with self._pulls:
                    self._pull(state, places)
            with core.locks.edit():
                self._replica(state.id)
                *_, result = map(core.clients[state.id].accept, ready["outputs"])
                core.apply(Receive(state.id, ready["windows"], result))
            pulled = True
        except Exception as error:
            with core.locks.edit():
                if (found := core.replicas.find(state.id)) and found[1].phase is Phase.RECEIVING:
                    logger.warning("a prompt is prefilled here, since its hand-over failed: %s", error)
                    core.apply(Recompute(state.id))
        finally:
            self.link.send(kind="release", id=state.id, pulled=pulled)
            del self.replies[state.id]

    def _pull(self, state: RequestState, places: Sequence[range]) -> None:
        """Pulls some of a request's pages.

        A requested parcel is taken even if the request has gone, or the other side would keep it for ever.
        """
        # The carrier's port gives a parcel to whoever names its ticket, so a ticket must not be guessed.
        core, ticket, replica = self._core, secrets.randbits(63), self._replica(state.id)
        deadline = time.monotonic() + core.config.peer_timeout_s

        def check() -> None:
            if time.monotonic() > deadline:
                self.link.end(f"the prefill side sent no pages in {core.config.peer_timeout_s:g} s")
            self._require_link()

        self.link.send(kind="pull", id=state.id, ticket=ticket, places=[(place.start, place.stop) for place in places])
        self._reply(state.id, check)
        parcel = self._carrier.take(
            ticket, kv_transfer.shapes(core.runner.parts, replica, list(map(len, places))), check
        )
        held = state.table.pages_by_pool(core.config.pools)
        pages = [pool_pages[where.start : where.stop] for pool_pages, where in zip(held, places, strict=True)]
        with core.paused("insert"):
            # A cancel may free the pages from here on, but only a step could give them to another request.
            self._replica(state.id)
            core.on_device(lambda: kv_transfer.insert(core.runner.parts, replica, pages, parcel))

    def _reply(self, request_id: int, check: Any) -> dict[str, Any]:
        """Waits for the next reply about a request, until the link is lost or `check` raises."""
        while True:
            try:
                message = self.replies[request_id].get(timeout=_POLL_S)
            except queue.Empty:
                check()
                self._require_link()
                continue
            if "failure" in message:
                raise PeerError(message["failure"])
            return message

    def _check_still_waiting(self, state: RequestState) -> None:
        """Raises if the request has stopped waiting.

        It also drops a prefill side that was silent for a whole lease, or every later request would wait as long.
        """
        patience = self._core.config.peer_timeout_s
        if state.lease is not None and self._heard_at + patience < state.lease <= self._core.clock.now():
            self.link.end(f"the prefill side said nothing in {patience:g} s; pair again, or raise peer_timeout_s")
            logger.warning("%s", self.link.lost)
        self._replica(state.id)

    def _replica(self, request_id: int) -> int:
        """The replica of a request that is still receiving. Raises `PeerError` for any other request."""
        if (found := self._core.replicas.find(request_id)) is None or found[1].phase is not Phase.RECEIVING:
            raise PeerError("the request no longer waits")
        return found[0]

    def _require_link(self) -> None:
        if self.link.lost:
            raise PeerError(self.link.lost)
