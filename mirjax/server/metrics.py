"""Prometheus metrics: the engine's counters, and the server's requests and latencies."""

from collections.abc import Callable, Collection, Iterator, Mapping

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mirjax.engine.stats import Stats
from mirjax.types.outputs import Completion

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)
# The fields of `Stats` that only grow. The others are gauges.
_TOTALS = frozenset(
    {
        *("steps", "failed_steps", "computed_tokens", "generated_tokens", "prompt_tokens", "cached_tokens", "hits"),
        *("hit_tokens", "preemptions", "restored_checkpoints", "replays", "drafts", "accepted_drafts", "encodings"),
        *("encoded_rows", "handovers", "failed_handovers", "completed", "failed", "compilations"),
    }
)


class Metrics:
    """One server's registry. No label holds a client's text, so a client cannot add a series.

    Args:
        in_progress: Gives the number of requests that count towards `max_requests`.
        routes: The paths that get a label of their own.
    """

    def __init__(self, stats: Callable[[], Stats], in_progress: Callable[[], int], routes: Collection[str]) -> None:
        self._registry, self._routes = prometheus_client.CollectorRegistry(), routes
        self._registry.register(_EngineCollector(stats))
        prometheus_client.Gauge(
            "mirjax_http_requests_in_progress", "Requests that count towards max_requests.", registry=self._registry
        ).set_function(in_progress)
        self._requests = prometheus_client.Counter(
            "mirjax_http_requests", "Requests that have ended.", ("route", "status"), registry=self._registry
        )
        self._duration = self._histogram("http_request", "From a request's headers to its last byte.", "route")
        self._queue = self._histogram("queue", "From a sample's submission to its admission.")
        self._first_token = self._histogram("time_to_first_token", "From a sample's submission to its first token.")
        self._per_token = self._histogram("time_per_output_token", "A sample's mean time for each later token.")

    def count(self, path: str, status: int, seconds: float) -> None:
        route = path if path in self._routes else "other"
        self._requests.labels(route, status).inc()
        self._duration.labels(route).observe(seconds)

    def observe(self, completion: Completion) -> None:
        timings, later_tokens = completion.timings, len(completion.token_ids) - 1
        if timings.queue_s is not None:
            self._queue.observe(timings.queue_s)
        if timings.first_token_s is not None:
            self._first_token.observe(timings.first_token_s)
            if later_tokens > 0:
                self._per_token.observe((timings.total_s - timings.first_token_s) / later_tokens)

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def _histogram(self, name: str, meaning: str, *labels: str) -> prometheus_client.Histogram:
        return prometheus_client.Histogram(
            f"mirjax_{name}_seconds", meaning, labels, buckets=_SECONDS, registry=self._registry
        )


class _EngineCollector(Collector):
    """Every field of `llm.stats()`, read when Prometheus asks."""

    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        for name, value in self._stats().items():
            kind = CounterMetricFamily if name in _TOTALS else GaugeMetricFamily
            by_source = isinstance(value, Mapping)
            family = kind(f"mirjax_{name}", f"llm.stats().{name}", labels=["source"] if by_source else [])
            if by_source:
                for source, count in value.items():
                    family.add_metric([source], count)
            else:
                family.add_metric([], value)
            yield family
