"""The engine's counters at one moment."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from mirjax.scheduler import SchedulerState


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats(Mapping[str, Any]):
    """Read a field as `stats.steps` or `stats["steps"]`. Totals count from the engine's start.

    Attributes:
        waiting: Requests that have not run yet.
        running: Requests that hold a slot.
        preempted: Requests that have run, and wait to resume.
        pages_in_use: Device pages that requests hold. With the cached and the free ones, they make the pool.
        pages_on_host: Cached pages in the host tier.
        computed_tokens: Positions that went through the model, counting each time that one did.
        prompt_tokens: Tokens of the prompts that were admitted.
        cached_tokens: Those of them that the cache supplied.
        hits: Requests with a cache hit, by its source.
        hit_tokens: `cached_tokens`, by source.
        failed: Requests that ended with an error, a timeout or a cancel.
        compilations: Programs that this engine has compiled, or read from a cache.
        last_step_s: How long the device took over the last step, with any compilation.
    """

    waiting: int
    running: int
    preempted: int
    pages_in_use: int
    pages_cached: int
    pages_free: int
    pages_on_host: int
    steps: int
    failed_steps: int
    computed_tokens: int
    generated_tokens: int
    prompt_tokens: int
    cached_tokens: int
    hits: dict[str, int]
    hit_tokens: dict[str, int]
    preemptions: int
    completed: int
    failed: int
    compilations: int
    last_step_s: float

    @staticmethod
    def of(state: SchedulerState, compilations: int, last_step_s: float) -> "Stats":
        counters, pool = state.counters, state.cache.pool
        by_source = {
            name: {source: counts.get(source, 0) for source in ("device", "host", "conversation")}
            for name, counts in (("hits", counters.hits), ("hit_tokens", counters.hit_tokens))
        }
        totals: dict[str, Any] = counters._asdict() | by_source
        return Stats(
            waiting=len(state.requests) - len(state.running) - state.preempted,
            running=len(state.running),
            preempted=state.preempted,
            pages_in_use=len(pool.device.holders),
            pages_cached=len(pool.device.idle),
            pages_free=pool.device.free,
            pages_on_host=len(pool.host.idle),
            cached_tokens=sum(counters.hit_tokens.values()),
            compilations=compilations,
            last_step_s=last_step_s,
            **totals,
        )

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))
