"""Messages between the hosts of a multi-host engine, which run the same script and synchronise through these."""

import concurrent.futures
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mirjax.runtime import Placement
from mirjax.runtime.background import run_in_thread
from mirjax.types.errors import MirjaxError, PeerError

T = TypeVar("T")
_FRAME_BYTES = 1024


class StepBroadcast(NamedTuple):
    """What has happened outside the scheduler since the last step.

    Attributes:
        arrivals: A checksum of each request that was submitted.
        pause: What a process wants to do between steps, if anything.
    """

    now: float
    arrivals: list[int]
    cancels: list[int]
    pause: str | None


class Hosts:
    """Exchanges messages through a collective on the engine's mesh. With one process, nothing is sent."""

    def __init__(self, placement: Placement, timeout_s: float) -> None:
        self.many, self._placement, self._timeout_s = len(placement.processes) > 1, placement, timeout_s
        self._stuck_since: float | None = None

    @property
    def leads(self) -> bool:
        return self._placement.device.process_index == self._placement.processes[0]

    def share(self, value: Any) -> list[Any]:
        """All-gathers a JSON value from every process. The leader's comes first."""
        return self.guard(lambda: self._exchange(value)) if self.many else [value]

    def require_equal(self, what: str, value: Any) -> None:
        first, *others = self.share(value)
        if any(other != first for other in others):
            raise PeerError(f"the engine's processes differ in their {what}; run the same script in all of them")

    def agree(self, local: StepBroadcast, *, busy: bool) -> StepBroadcast:
        """Merges the hosts' broadcasts.

        The result has the leader's clock and cancels, the arrivals that all hosts have, and a pause once all ask for
        it.

        While the scheduler is `busy`, a process that has not yet made a call does not count as stuck.
        """
        broadcasts = [StepBroadcast(*fields) for fields in self.share(local)]
        arrivals = list(zip(*(host.arrivals for host in broadcasts), strict=False))
        pauses = {host.pause for host in broadcasts}
        now, waiting = broadcasts[0].now, any(host.arrivals or host.pause for host in broadcasts)
        stuck = waiting and not (busy or arrivals or None not in pauses)
        self._stuck_since = (self._stuck_since or now) if stuck else None
        given_up = self._stuck_since is not None and ("close" in pauses or now - self._stuck_since > self._timeout_s)
        if given_up or any(len(set(checksums)) > 1 for checksums in arrivals) or len(pauses - {None}) > 1:
            raise PeerError("the engine's processes made different calls; make the same ones in all, in one order")
        return broadcasts[0]._replace(
            arrivals=local.arrivals[: len(arrivals)], pause=None if None in pauses else local.pause
        )

    def guard(self, work: Callable[[], T]) -> T:
        """Runs `work` with a timeout, since a collective may block for ever if a process has died."""
        if not self.many:
            return work()
        done = run_in_thread(work, "mirjax-collective", daemon=True)
        if not concurrent.futures.wait([done], self._timeout_s).done:
            raise PeerError(
                f"another process of the engine gave no answer in {self._timeout_s:g} s; "
                "restart them all, or raise peer_timeout_s if it is only slow"
            )
        if isinstance(error := done.exception(), Exception) and not isinstance(error, MirjaxError):
            cause = f"{type(error).__name__}: {error}"
            raise PeerError(
                f"a process of the engine is gone or has failed ({cause:.300}); restart them all"
            ) from error
        return done.result()

    def _exchange(self, value: Any) -> list[Any]:
        """Sends fixed-size frames, so that one compiled program is enough.

        A zero byte, never in JSON, marks the end.
        """
        data, texts = json.dumps(value).encode(), list[Sequence[bytes]]()
        for start in itertools.count(0, _FRAME_BYTES):
            frame = np.frombuffer(data[start : start + _FRAME_BYTES].ljust(_FRAME_BYTES, b"\0"), np.uint32)
            texts.append([row.tobytes() for row in self._placement.share(frame)])
            if all(text.endswith(b"\0") for text in texts[-1]):
                break
        return [json.loads(b"".join(parts).rstrip(b"\0")) for parts in zip(*texts, strict=True)]
