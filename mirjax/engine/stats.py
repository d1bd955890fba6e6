"""The engine's counters at one moment."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.pool_spec import size_fields
from mirjax.scheduler import Phase, SchedulerState
from mirjax.types import html

_ALWAYS_SHOWN = ("waiting", "running", "completed", "steps", "pages_in_use", "pages_free")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats(Mapping[str, Any]):
    """The engine's counters. Read one as `stats.steps` or `stats["steps"]`. Totals count from the engine's start.

    With several replicas the values are sums, but `steps` is the busiest replica's. Bytes count one device per replica.

    Attributes:
        waiting: Requests that have not run yet.
        running: Requests that hold a slot, and are in no hand-over.
        preempted: Requests that have run, and wait to resume.
        remote: Requests that were prefilled for another engine, and hold their pages until it has pulled them.
        receiving: Requests that have their pages, and wait for another engine's prefill.
        pages_in_use: Device pages that requests hold. With the cached and the free ones, they make the pool.
        pages_on_host: Cached pages in the host tier.
        window_pages_in_use: The same as `pages_in_use`, in the pool of a model's window layers if it has both kinds.
        state_slots_in_use: The slots of recurrent state that requests hold.
        encoder_pages_in_use: The pages of image features, or of cross-attention keys and values, in use.
        bytes_in_use: The bytes that requests hold, in all pools.
        computed_tokens: Tokens that went through the model, including recomputed ones.
        prompt_tokens: Tokens of the prompts that were admitted.
        cached_tokens: The prompt tokens that came from the prefix cache.
        hits: Requests with a cache hit, by its source.
        hit_tokens: `cached_tokens`, by source.
        restored_checkpoints, replays: Admissions that resumed from a cache checkpoint, or by a window replay.
        drafts, accepted_drafts: The draft tokens that were checked, and those that became output.
        encodings, encoded_rows: The images, tiles or sources that the encoder read, and their patches or tokens.
        handovers: Requests whose prefill came from another engine.
        failed_handovers: Hand-overs that fell back to a local prefill, or whose pages were never pulled.
        weights_version: How many times the weights have been updated.
        failed: Requests that ended with an error, a timeout or a cancel.
        compilations: Programs that this engine has compiled, or read from a cache.
        last_step_s: How long the device took over the last step, with any compilation.
    """

    waiting: int
    running: int
    preempted: int
    remote: int
    receiving: int
    pages_in_use: int
    pages_cached: int
    pages_free: int
    pages_on_host: int
    window_pages_in_use: int
    state_slots_in_use: int
    encoder_pages_in_use: int
    bytes_in_use: int
    steps: int
    failed_steps: int
    computed_tokens: int
    generated_tokens: int
    prompt_tokens: int
    cached_tokens: int
    hits: dict[str, int]
    hit_tokens: dict[str, int]
    preemptions: int
    restored_checkpoints: int
    replays: int
    drafts: int
    accepted_drafts: int
    encodings: int
    encoded_rows: int
    handovers: int
    failed_handovers: int
    weights_version: int
    completed: int
    failed: int
    compilations: int
    last_step_s: float

    @staticmethod
    def of(config: ResolvedConfig, state: SchedulerState, compilations: int, last_step_s: float) -> "Stats":
        counters, pool = state.counters, state.cache.pools[0]
        phases = [record.phase for record in state.slots.records if record is not None]
        held = [len(other.ref_counts) for other in state.cache.pools]
        held_by_size = collections.Counter[str]()
        for field, pages in zip(size_fields(config.pools), held, strict=True):
            held_by_size[field] += pages

        by_source = {
            name: {source: counts.get(source, 0) for source in ("device", "host", "conversation")}
            for name, counts in (("hits", counters.hits), ("hit_tokens", counters.hit_tokens))
        }
        totals: dict[str, Any] = counters._asdict() | by_source
        return Stats(
            waiting=len(state.waiting) - state.preempted,
            running=len(phases) - phases.count(Phase.REMOTE) - phases.count(Phase.RECEIVING),
            remote=phases.count(Phase.REMOTE),
            receiving=phases.count(Phase.RECEIVING),
            preempted=state.preempted,
            pages_in_use=held[0],
            pages_cached=len(pool.evictable),
            pages_free=pool.free.size,
            pages_on_host=len(pool.host_evictable),
            window_pages_in_use=held_by_size["window_pages"],
            state_slots_in_use=held_by_size["state_slots"],
            encoder_pages_in_use=held_by_size["encoder_pages"],
            bytes_in_use=sum(pages * spec.page_bytes for pages, spec in zip(held, config.pools, strict=True)),
            cached_tokens=sum(counters.hit_tokens.values()),
            compilations=compilations,
            last_step_s=last_step_s,
            **totals,
        )

    @staticmethod
    def total(replicas: Sequence["Stats"]) -> "Stats":
        def combined(name: str, values: list[Any]) -> Any:
            if isinstance(values[0], dict):
                return {key: sum(counts[key] for counts in values) for key in values[0]}
            return (
                max(values)
                if name in ("steps", "failed_steps", "weights_version", "compilations", "last_step_s")
                else sum(values)
            )

        return Stats(**{name: combined(name, [stats[name] for stats in replicas]) for name in replicas[0]})

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def _repr_html_(self) -> str:
        """The counters that are still 0 are folded away."""
        flat = {name: _counts(value) if isinstance(value, Mapping) else value for name, value in self.items()}
        shown = {name: value for name, value in flat.items() if value or name in _ALWAYS_SHOWN}
        zeros = ", ".join(name for name in flat if name not in shown)
        return html.card("Stats", html.facts(shown), html.folded("the rest are 0", html.text(zeros)))


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items() if count)
