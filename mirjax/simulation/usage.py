"""How an engine and each of its replicas were used."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from mirjax.config import ResolvedConfig
from mirjax.scheduler.state import Counters
from mirjax.simulation.cost import Fit, Roofline
from mirjax.simulation.engine import Engine


class Replica(NamedTuple):
    """The `requests` that were routed to it. `busy_s` is its own shares of steps, without its waits for the others."""

    requests: int
    computed_tokens: int
    busy_s: float
    prompt_tokens: int
    cached_tokens: int
    hit_rate: float

    @staticmethod
    def of(counters: Counters, busy_s: float) -> "Replica":
        requests, prompt = counters.completed + counters.failed, counters.prompt_tokens
        cached = sum(counters.hit_tokens.values())
        return Replica(requests, counters.computed_tokens, busy_s, prompt, cached, ratio(cached, prompt))


class Imbalance(NamedTuple):
    """The most that one replica had, as a multiple of the mean."""

    requests: float
    computed_tokens: float
    busy_s: float

    @staticmethod
    def of(replicas: Sequence[Replica]) -> "Imbalance":
        columns = ([getattr(replica, name) for replica in replicas] for name in Imbalance._fields)
        return Imbalance(*(ratio(max(column) * len(column), sum(column)) or 1.0 for column in columns))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Usage:
    """One engine's part in a simulation.

    Attributes:
        device: The devices of one replica.
        pool_bytes: What a replica's pool would take; `pool_fits` says whether it has that much beside the weights.
        computed_tokens: Positions that ran through the model, again after a preemption too.
        steps: Those of all replicas together count once.
        busy_s: The time in which a step ran.
    """

    device: str
    cost: str
    config: ResolvedConfig = dataclasses.field(repr=False)
    pool_bytes: int
    pool_fits: bool
    computed_tokens: int
    steps: int
    busy_s: float
    replicas: tuple[Replica, ...]
    imbalance: Imbalance


def usage_of(engine: Engine) -> Usage:
    config, device, cost, pool_bytes, pool_fits = engine.layout
    replicas = tuple(map(Replica.of, (state.counters for state in engine.replicas.states), engine.replica_busy_s))
    return Usage(
        device=device.name,
        cost=str(cost) if isinstance(cost, Roofline | Fit) else type(cost).__name__,
        config=config,
        pool_bytes=pool_bytes,
        pool_fits=pool_fits,
        computed_tokens=sum(replica.computed_tokens for replica in replicas),
        steps=engine.steps,
        busy_s=engine.busy_s,
        replicas=replicas,
        imbalance=Imbalance.of(replicas),
    )


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
