"""All that one engine has and that changes: what a snapshot or a fork must carry."""

import random

from mirjax.engine.core import Core
from mirjax.engine.handle import Handle
from mirjax.engine.load import Parts
from mirjax.engine.loop import Loop
from mirjax.engine.output_processor import RequestOutputState


class Shell:
    """`inherited` are the handles that came from a snapshot or a parent, until somebody has been given them."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.seeds = parts, random.Random(parts.seed)
        self.core = Core(parts.config, parts.runner, parts.fingerprint, parts.hosts)
        self.loop = Loop(self.core)
        self.inherited: list[Handle] = []

    def in_flight(self) -> list[Handle]:
        with self.core.locks.changed:
            answers = [client for client in list(self.core.clients.values()) if isinstance(client, RequestOutputState)]
            return list(dict.fromkeys(answer.handle for answer in answers if answer.handle is not None))

    def handles(self) -> list[Handle]:
        with self.core.locks.changed:
            inherited, self.inherited = self.inherited, []
            return list(dict.fromkeys([*inherited, *self.in_flight()]))
