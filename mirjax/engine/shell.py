"""An engine's mutable state: everything that a snapshot or a fork must copy."""

import random

from mirjax.engine.core import Core, Intake
from mirjax.engine.handle import Handle
from mirjax.engine.load import Parts
from mirjax.engine.lockstep import Lockstep
from mirjax.engine.loop import Loop
from mirjax.engine.loras import Loras
from mirjax.engine.request_output import RequestOutputState
from mirjax.frontend import Input
from mirjax.types.errors import ErrorCode

_NO_ROUTES = (
    "return_routed_experts needs a mixture of experts whose KV cache keeps every token, as it does not with a sliding "
    "context or a custom attention; leave it out"
)


class Shell:
    """The core, its loop, its seeds and its adapters.

    `inherited` holds the handles from a snapshot or a parent engine, until `handles` has returned them.
    """

    def __init__(self, parts: Parts) -> None:
        self.parts, self.hosts, self.seeds = parts, parts.hosts, random.Random(parts.seed)
        intake = Lockstep(parts.hosts) if parts.hosts.many else Intake()
        self.core = Core(parts.config, parts.runner, parts.fingerprint, intake)
        self.loop, self.loras = Loop(self.core), Loras(self.core, parts.hosts)
        self.inherited: list[Handle] = []

    def bind(self, source: Input) -> Input:
        """Gives an input what it asks of this engine, or refuses it."""
        if source.params.return_routed_experts and self.core.config.routes is None and not source.refusal:
            return source.refuse(ErrorCode.INVALID_PARAMS, _NO_ROUTES)
        return self.loras.attach(source)

    def in_flight(self) -> list[Handle]:
        with self.core.locks.changed:
            samples = [client for client in list(self.core.clients.values()) if isinstance(client, RequestOutputState)]
            return list(dict.fromkeys(sample.handle for sample in samples if isinstance(sample.handle, Handle)))

    def handles(self) -> list[Handle]:
        with self.core.locks.changed:
            inherited, self.inherited = self.inherited, []
            return list(dict.fromkeys([*inherited, *self.in_flight()]))
