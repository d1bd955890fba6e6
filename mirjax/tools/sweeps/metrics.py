"""A run's metrics as JSON, under the same names whether it was measured or simulated."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from mirjax.fingerprint import describe
from mirjax.simulation import Latency, Report
from mirjax.types.errors import InvalidArgumentError, MirjaxError
from mirjax.types.values import as_array, is_tensor

logger = logging.getLogger("mirjax")
HEADLINES = ("output_tokens_per_s", "first_token_s.p50", "first_token_s.p99", "per_token_s.p50", "hit_rate")
_LATENCIES = ("queue_s", "first_token_s", "per_token_s", "total_s")
_COUNTS = ("completed", "prompt_tokens", "cached_tokens", "output_tokens", "computed_tokens", "steps", "preemptions")


def metrics_of(report: Report) -> dict[str, Any]:
    """Throughput, latency and cache metrics. Raises `MirjaxError` if every request failed."""
    if report.failed:
        cause = next(request.outcome.message for request in report.requests if request.outcome.code)
        if not report.completed:
            raise MirjaxError(f"every request failed: {cause}")
        logger.warning("%d of a run's requests failed: %s", report.failed, cause)
    metrics = {name: getattr(report, name) for name in ("output_tokens_per_s", "requests_per_s", "hit_rate")}
    for name in _LATENCIES:
        metrics[name] = dict(zip(Latency._fields, getattr(report, name) or [None] * len(Latency._fields), strict=True))
    metrics |= {name: getattr(report, name) for name in _COUNTS}
    metrics["cached_from"] = {name: report.cached_by_source.get(name, 0) for name in ("device", "host", "conversation")}
    return metrics | {"failed_requests": report.failed, "duration_s": report.duration_s}


def plain(metrics: Any) -> dict[str, Any]:
    """A run's return value as a dict of strict JSON. A number that is not finite becomes None."""
    metrics = metrics._asdict() if hasattr(metrics, "_asdict") else metrics
    if metrics is None:
        raise InvalidArgumentError("the function returned None; return a number, or a dict of metrics")
    return _plain(metrics if isinstance(metrics, Mapping) else {"value": metrics})


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | jax.Array) or is_tensor(value):
        value = as_array(value).tolist()
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else describe(value)
