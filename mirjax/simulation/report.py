"""The report that a simulation returns."""

import collections
import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mirjax.config import ResolvedConfig
from mirjax.simulation.usage import Usage, ratio
from mirjax.timeline import Timeline
from mirjax.types import html
from mirjax.types.request import Outcome

FORMAT_VERSION = 1


class Record(NamedTuple):
    """One request's outcome. Latencies are seconds from its arrival, or None if it never reached that point."""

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
    """Latency statistics in seconds, over the completed requests or the received transfers."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float

    @staticmethod
    def of(seconds: Iterable[float | None]) -> "Latency | None":
        known = [value for value in seconds if value is not None]
        return Latency(float(np.mean(known)), *np.percentile(known, [50, 90, 99, 100]).tolist()) if known else None


_LATENCIES = {"queue_s": "queue", "first_token_s": "first token", "per_token_s": "per token", "total_s": "total"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report(Usage):
    """A simulation's results. Counts come from the real scheduler, and times from a cost model, not measurement.

    With disaggregated prefill, every field but `prefill` and the hand-overs describes the decode engine.

    Attributes:
        errors: Failed requests by error code.
        prompt_tokens: The prompt tokens of the admitted requests.
        cached_tokens: The prompt tokens that were in the prefix cache at first admission.
        trace_s: From the first arrival to the last.
        duration_s: From the first arrival to the end of the last request.
        prefill: The prefill engine's usage, with disaggregated prefill.
        handovers: Requests whose pages were received from it. The `failed_handovers` stopped waiting for them.
        transfer_s: From the end of a prefill until its pages have crossed the link, including queueing.
        requests: A record per request, in order of arrival.
        timeline: The run's timeline, with `timeline=True`.
    """

    model: str

    completed: int
    failed: int
    errors: Mapping[str, int]
    prompt_tokens: int
    cached_tokens: int
    cached_by_source: Mapping[str, int]
    hit_rate: float
    output_tokens: int
    preemptions: int

    trace_s: float
    duration_s: float
    requests_per_s: float
    output_tokens_per_s: float
    queue_s: Latency | None
    first_token_s: Latency | None
    per_token_s: Latency | None
    total_s: Latency | None
    requests: tuple[Record, ...] = dataclasses.field(repr=False)
    timeline: Timeline | None = dataclasses.field(default=None, repr=False, compare=False)

    prefill: Usage | None = None
    handovers: int = 0
    failed_handovers: int = 0
    transferred_bytes: int = 0
    transfer_s: Latency | None = None

    @staticmethod
    def of(records: Sequence[Record], **others: Any) -> "Report":
        """Summarises the records. `others` are the fields that cannot be derived from them."""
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
            hit_rate=ratio(sources.total(), prompt_tokens),
            output_tokens=output_tokens,
            preemptions=sum(record.preemptions for record in records),
            trace_s=records[-1].arrival_s,
            duration_s=duration_s,
            requests_per_s=ratio(len(completed), duration_s),
            output_tokens_per_s=ratio(output_tokens, duration_s),
            requests=tuple(records),
            queue_s=Latency.of(record.queue_s for record in completed),
            first_token_s=Latency.of(record.first_token_s for record in completed),
            per_token_s=Latency.of(record.per_token_s for record in completed),
            total_s=Latency.of(record.total_s for record in completed),
            **others,
        )

    def to_json(self) -> str:
        """Every field but `requests` and `timeline`, as one strict JSON object."""
        fields = {name: _plain(value) for name, value in vars(self).items() if name not in ("requests", "timeline")}
        return json.dumps({"format_version": FORMAT_VERSION, "simulated": True, **fields}, indent=2, allow_nan=False)

    def table(self) -> str:
        rows = {
            "pool": _pool(self),
            "policy": _policy(self.config),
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
        }
        latencies = {label: getattr(self, name) for name, label in _LATENCIES.items()}
        if self.prefill is not None:
            sent = f"{self.transferred_bytes / 2**30:,.2f} GiB sent"
            rows["hand-overs"] = f"{self.handovers:,} ({self.failed_handovers:,} failed, {sent})"
            latencies["transfer"] = self.transfer_s
        times = {"latency, ms": _cells(Latency._fields)}
        for label, latency in latencies.items():
            times[label] = _cells([f"{1000 * seconds:,.1f}" for seconds in latency or ()] or "-" * len(Latency._fields))
        blocks = [f"Simulated: {self.model} on {self.device} ({self.cost})", _lines(rows), _lines(times)]
        if self.prefill is not None:
            blocks += [_replicas("Decode", self), _replicas("Prefill", self.prefill)]
        elif self.replicas[1:]:
            blocks.append(_replicas("Replicas", self))
        return "\n\n".join(blocks)

    __str__ = table

    def _repr_html_(self) -> str:
        body = self.table()
        return html.card("Report", html.text(body, len(body)))


def _plain(value: Any) -> Any:
    if isinstance(value, Usage):
        return {name: _plain(item) for name, item in vars(value).items()}
    if isinstance(value, ResolvedConfig):
        return {name: _plain(item) for name, item in (value.to_dict() | {"policy": _policy(value)}).items()}
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, tuple):
        return value._asdict() if hasattr(value, "_asdict") else list(map(_plain, value))
    return value


def _replicas(title: str, usage: Usage) -> str:
    rows = {
        "pool of each": _pool(usage),
        "routing": usage.config.routing,
        "steps": f"{usage.steps:,} (busy {usage.busy_s:,.2f} s)",
        "replica": _cells(["requests", "computed", "busy, s", "hit rate"]),
    }
    for index, replica in enumerate(usage.replicas):
        figures = (
            f"{replica.requests:,}",
            f"{replica.computed_tokens:,}",
            f"{replica.busy_s:,.2f}",
            f"{replica.hit_rate:.2%}",
        )
        rows[str(index)] = _cells(figures)
    rows["most / mean"] = _cells(f"{multiple:.2f}" for multiple in usage.imbalance)
    return f"{title}: {len(usage.replicas)} of {usage.device} ({usage.cost})\n{_lines(rows)}"


def _pool(usage: Usage) -> str:
    size = f"{usage.pool_bytes / 2**30:,.1f} GiB" + ("" if usage.pool_fits else ", more than the device has room for")
    return f"{usage.config.num_pages:,} pages of {usage.config.page_size} tokens ({size})"


def _policy(config: ResolvedConfig) -> str:
    return config.policy if isinstance(config.policy, str) else type(config.policy).__name__


def _parts(counts: Mapping[str, int]) -> str:
    return f" ({', '.join(f'{name} {count:,}' for name, count in counts.items())})" if counts else ""


def _cells(texts: Iterable[str]) -> str:
    return "".join(f"{text:>13}" for text in texts)


def _lines(rows: Mapping[str, str]) -> str:
    return "\n".join(f"{label:<15}{text}" for label, text in rows.items())
