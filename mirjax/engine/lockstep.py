"""Keeps the schedulers of a multi-host engine identical: before each step, the hosts agree on their inputs."""

import zlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from mirjax.engine.core import Core, Intake
from mirjax.engine.hosts import Hosts, StepBroadcast
from mirjax.engine.output_processor import Client
from mirjax.scheduler.commands import Cancel

T = TypeVar("T")


class Lockstep(Intake):
    """Queues submissions and cancels until the next step, where the leader's take effect on all hosts."""

    alone = False

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._arrivals: list[Client] = []
        self._cancels: list[int] = []

    def submit(self, core: Core, clients: Sequence[Client]) -> None:
        self._arrivals += clients

    def cancel(self, core: Core, ids: list[int]) -> None:
        self._cancels += ids

    def sync(self, core: Core, pause: str | None) -> tuple[float, bool]:
        with core.locks.changed:
            ours = StepBroadcast(core.clock.now(), list(map(_checksum, self._arrivals)), list(self._cancels), pause)
        agreed = self._hosts.agree(ours, busy=core.replicas.busy)
        with core.locks.edit():
            if not self._hosts.leads:
                core.clock.set(agreed.now)
            count = len(agreed.arrivals)
            arrived, self._arrivals = self._arrivals[:count], self._arrivals[count:]
            core.enqueue(arrived, agreed.now)
            core.apply(Cancel(agreed.cancels))
            # A cancel of a request that has not arrived everywhere is kept for later.
            later = {client.id for client in self._arrivals}
            self._cancels[: len(ours.cancels)] = [request_id for request_id in ours.cancels if request_id in later]
        return agreed.now, agreed.pause is not None

    def guard(self, work: Callable[[], T]) -> T:
        return self._hosts.guard(work)


def _checksum(client: Client) -> int:
    request = client.request(0.0)
    digests = b"".join(encoding.digest for encoding in request.encodings)
    rest = repr(request._replace(prompt=request.prompt[:0], encodings=()))
    return zlib.crc32(request.prompt.tobytes() + digests + rest.encode())
