"""The prefill side of disaggregated prefill: it takes requests, reports when each is ready, and serves its pages."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mirjax.disagg.carriers import Carrier
from mirjax.disagg.link import Link
from mirjax.engine.core import Core
from mirjax.engine.loop import Loop
from mirjax.engine.loras import Loras
from mirjax.runtime import Output, kv_transfer
from mirjax.scheduler import Event, Phase, Result
from mirjax.scheduler.commands import Cancel
from mirjax.types.errors import ErrorCode, MirjaxError, PeerError
from mirjax.types.request import Outcome, Request, Role

_PULLED = Outcome("length")
_DROPPED = Outcome.failure(ErrorCode.CANCELLED, "the decode side no longer wants it")


class PrefillSide:
    """Serves one decode side. Messages use the decode side's request ids, and the scheduler uses this engine's."""

    def __init__(self, loop: Loop, loras: Loras, link: Link, carrier: Carrier) -> None:
        self.link, self._loop, self._core, self._loras, self._carrier = link, loop, loop.core, loras, carrier
        self._remotes: dict[int, _RemoteRequest] = {}
        link.start(self._handle, self._drop_all)

    def _drop_all(self) -> None:
        self._carrier.close()
        self._release(list(self._remotes), _DROPPED)

    def _handle(self, message: dict[str, Any]) -> None:
        kind, key = message.pop("kind"), message.pop("id")
        if kind == "prefill":
            self._prefill(key, **message)
        elif kind == "pull":
            self.link.spawn(self._give, key, message["ticket"], message["places"])
        else:
            self._release([key], _PULLED if message["pulled"] else _DROPPED)

    def _prefill(self, key: int, request: Request, mask: np.ndarray | None) -> None:
        if request.lora is not None:
            if (lora := self._loras.with_digest(request.lora.digest)) is None:
                self.link.send(id=key, failure="the prefill side lacks this adapter; call add_lora on both engines")
                return
            request = request._replace(lora=lora)
        remote = self._remotes[key] = _RemoteRequest(self.link, self._core, key, request, mask)
        try:
            self._core.submit([remote])
        except MirjaxError as error:
            self.link.send(id=key, failure=str(error))
        self._loop.run_in_background()

    def _give(self, key: int, ticket: int, places: Sequence[tuple[int, int]]) -> None:
        core = self._core
        try:
            with core.paused("export"):
                found = core.replicas.find(remote.id) if (remote := self._remotes.get(key)) else None
                if found is None or found[1].phase is not Phase.REMOTE:
                    raise PeerError("the prefill side no longer holds its pages")
                held = found[1].table.pages_by_pool(core.config.pools)
                pages = [pool_pages[start:stop] for pool_pages, (start, stop) in zip(held, places, strict=True)]
                parcel = kv_transfer.export(core.runner.parts, found[0], pages)
            self._carrier.offer(ticket, parcel)
        # A failed export leaves this engine intact, and the decode side must not keep waiting.
        except Exception as error:
            self.link.send(id=key, failure=str(error))
        else:
            self.link.send(id=key)

    def _release(self, keys: Sequence[int], outcome: Outcome) -> None:
        ids = [remote.id for key in keys if (remote := self._remotes.pop(key, None))]
        with self._core.locks.edit():
            self._core.apply(Cancel(ids, outcome))


class _RemoteRequest:
    """A `Client` that forwards its outputs to the decode side.

    Its one `mask` replaces the grammar for the first token, so it needs no tokenizer.
    """

    def __init__(self, link: Link, core: Core, key: int, request: Request, mask: np.ndarray | None) -> None:
        self.id, self.matcher = -1, None if mask is None else self
        self.refusal: Outcome | None = None
        self.needs_every_step = True
        self._link, self._core, self._key, self._request, self._mask = link, core, key, request, mask
        self._outputs: list[Output] = []
        self._answered = False

    def masks(self, drafts: Sequence[int] = ()) -> Any:
        return self._mask

    def request(self, now: float) -> Request:
        """The request to prefill. It has no deadline, since the decode side enforces that."""
        return self._request._replace(id=self.id, arrival=now, deadline=None, role=Role.PREFILL)

    def accept(self, output: Output) -> Result:
        self._outputs.append(output)
        return Result(tuple(output.tokens), output.finite)

    def extend(self, tokens: list[int], logprobs: list[float], step_ends: list[int]) -> None:
        raise AssertionError("a request that is prefilled for another engine never decodes here")

    def publish(self) -> None:
        """Does nothing: the decode side is told only when the prefill is complete."""

    def report(self, event: Event, now: float) -> None:
        if event.state.phase is Phase.REMOTE:
            fingerprint = self._core.replicas.fingerprint
            self._answer(outputs=self._outputs, windows=event.state.table.windows, fingerprint=fingerprint)
        elif event.state.outcome is not None:
            self.abandon(event.state.outcome, now)

    def abandon(self, outcome: Outcome, now: float) -> None:
        self._answer(failure=f"the prefill side ended it: {outcome.message}")

    def _answer(self, **message: Any) -> None:
        """Sends the first reply only. If the request ends later, the next pull reports that."""
        if not self._answered:
            self._answered = True
            self._link.send(id=self._key, **message)
