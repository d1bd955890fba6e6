"""What a simulation gives back."""

import collections
import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mirjax.config import ResolvedConfig
from mirjax.request import Outcome

FORMAT_VERSION = 1


class Record(NamedTuple):
    """How one request fared. Its latencies are seconds from its arrival, or None if it never got there."""

    arrival_s: float
    queue_s: float | None
    first_token_s: float | None
    total_s: float
    prompt_tokens: int
    cached_tokens: int
    cache_source: str | None
    output_tokens: int
    preemptions: int
    outcome: Outcome

    @property
    def per_token_s(self) -> float | None:
        """The mean time for each token after the first."""
        if self.first_token_s is None or self.output_tokens < 2:
            return None
        return (self.total_s - self.first_token_s) / (self.output_tokens - 1)


class Latency(NamedTuple):
    """Seconds, over the requests that completed."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float

    @staticmethod
    def of(seconds: Iterable[float | None]) -> "Latency | None":
        known = [each for each in seconds if each is not None]
        return Latency(float(np.mean(known)), *np.percentile(known, [50, 90, 99, 100]).tolist()) if known else None


_LATENCIES = {"queue_s": "queue", "first_token_s": "first token", "per_token_s": "per token", "total_s": "total"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """Counts are the real scheduler's. Times come from a cost model, and none was measured.

    Attributes:
        pool_bytes: What the pool would take; `pool_fits` says whether the device has that much beside the weights.
        errors: Failed requests by error code.
        prompt_tokens: Those of the requests that were admitted.
        cached_tokens: Those of them that the cache held at first admission.
        computed_tokens: Positions that ran through the model, again after a preemption too.
        trace_s: From the first arrival to the last.
        duration_s: From the first arrival to the end of the last request.
        busy_s: The part of that in which a step ran.
        requests: A record for each, in the order of arrival.
    """

    model: str
    device: str
    cost: str
    config: ResolvedConfig = dataclasses.field(repr=False)
    pool_bytes: int
    pool_fits: bool

    completed: int
    failed: int
    errors: Mapping[str, int]
    prompt_tokens: int
    cached_tokens: int
    cached_by_source: Mapping[str, int]
    hit_rate: float
    output_tokens: int
    computed_tokens: int
    steps: int
    preemptions: int

    trace_s: float
    duration_s: float
    busy_s: float
    requests_per_s: float
    output_tokens_per_s: float
    queue_s: Latency | None
    first_token_s: Latency | None
    per_token_s: Latency | None
    total_s: Latency | None
    requests: tuple[Record, ...] = dataclasses.field(repr=False)

    @staticmethod
    def of(records: Sequence[Record], **others: Any) -> "Report":
        """Sums up the records. `others` are the fields that they do not tell."""
        completed = [record for record in records if record.outcome.code is None]
        errors = collections.Counter(str(record.outcome.code) for record in records if record.outcome.code)
        sources: collections.Counter[str] = collections.Counter()
        for record in records:
            if record.cache_source is not None:
                sources[record.cache_source] += record.cached_tokens
        prompt_tokens = sum(record.prompt_tokens for record in records if record.queue_s is not None)
        output_tokens = sum(record.output_tokens for record in records)
        duration_s = max(record.arrival_s + record.total_s for record in records)
        return Report(
            completed=len(completed),
            failed=errors.total(),
            errors=dict(sorted(errors.items())),
            prompt_tokens=prompt_tokens,
            cached_tokens=sources.total(),
            cached_by_source=dict(sorted(sources.items())),
            hit_rate=_ratio(sources.total(), prompt_tokens),
            output_tokens=output_tokens,
            preemptions=sum(record.preemptions for record in records),
            trace_s=records[-1].arrival_s,
            duration_s=duration_s,
            requests_per_s=_ratio(len(completed), duration_s),
            output_tokens_per_s=_ratio(output_tokens, duration_s),
            requests=tuple(records),
            queue_s=Latency.of(record.queue_s for record in completed),
            first_token_s=Latency.of(record.first_token_s for record in completed),
            per_token_s=Latency.of(record.per_token_s for record in completed),
            total_s=Latency.of(record.total_s for record in completed),
            **others,
        )

    def to_json(self) -> str:
        """Every field but `requests`, as one strict JSON object."""
        fields = {name: value._asdict() if isinstance(value, Latency) else value for name, value in vars(self).items()}
        del fields["requests"]
        fields["config"] = self.config.to_dict() | {"policy": self._policy}
        return json.dumps({"format_version": FORMAT_VERSION, "simulated": True, **fields}, indent=2, allow_nan=False)

    def table(self) -> str:
        config = self.config
        size = f"{self.pool_bytes / 2**30:,.1f} GiB" + ("" if self.pool_fits else ", more than the device has room for")
        rows = {
            "pool": f"{config.num_pages:,} pages of {config.page_size} tokens ({size})",
            "policy": self._policy,
            "completed": f"{self.completed:,}",
            "failed": f"{self.failed:,}{_parts(self.errors)}",
            "prompt tokens": f"{self.prompt_tokens:,}",
            "cached tokens": f"{self.cached_tokens:,}{_parts(self.cached_by_source)}",
            "hit rate": f"{self.hit_rate:.2%}",
            "output tokens": f"{self.output_tokens:,}",
            "steps": f"{self.steps:,}",
            "preemptions": f"{self.preemptions:,}",
            "duration": f"{self.duration_s:,.2f} s (arrivals {self.trace_s:,.2f} s, busy {self.busy_s:,.2f} s)",
            "throughput": f"{self.output_tokens_per_s:,.1f} output tokens/s, {self.requests_per_s:,.2f} requests/s",
            "": "",
            "latency, ms": "".join(f"{name:>13}" for name in Latency._fields),
        }
        for name, label in _LATENCIES.items():
            cells = [f"{1000 * seconds:,.1f}" for seconds in getattr(self, name) or ()] or ["-"] * len(Latency._fields)
            rows[label] = "".join(f"{cell:>13}" for cell in cells)
        title = f"Simulated: {self.model} on {self.device} ({self.cost})"
        return "\n".join([title, "", *(f"{label:<15}{text}".rstrip() for label, text in rows.items())])

    __str__ = table

    @property
    def _policy(self) -> str:
        policy = self.config.policy
        return policy if isinstance(policy, str) else type(policy).__name__


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _parts(counts: Mapping[str, int]) -> str:
    return f" ({', '.join(f'{name} {count:,}' for name, count in counts.items())})" if counts else ""
