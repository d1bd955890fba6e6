"""The HTML of each kind of value. Their modules import this one, so it cannot name their types."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mirjax.types.display.markup import MOST_ROWS, card, facts, folded, table, text

_GIB = 2**30
_ALWAYS = ("waiting", "running", "completed", "steps", "pages_in_use", "pages_free")


def engine(name: str, config: Any, devices: Sequence[Any], status: str, stats: Mapping[str, Any]) -> str:
    pools = (
        f"{pool.pages:,} {pool.kind} pages of {pool.page_size} tokens ({pool.pages * pool.page_bytes / _GIB:.2f} GiB)"
        + f", and {pool.host_pages:,} on the host" * bool(pool.host_pages)
        for pool in config.pools
    )
    summary = {
        "status": status,
        "devices": f"{len(devices)} x {devices[0].device_kind}",
        "model": f"{config.dtype}, {config.attention} attention, a context of {config.max_model_len:,} tokens",
        "cache": "\n".join(pools),
        "a step": f"up to {config.max_num_seqs:,} requests and {config.max_num_batched_tokens:,} tokens",
        "requests": ", ".join(f"{stats[key]:,} {key}" for key in ("running", "waiting", "completed", "failed")),
    }
    settings = {key: _named(value) for key, value in config.to_dict().items()}
    return card(f"LLM: {name}", facts(summary), folded("config", facts(settings)))


def stats(values: Mapping[str, Any]) -> str:
    """The counters that are still 0 are folded away."""
    flat = {key: _counts(value) if isinstance(value, Mapping) else value for key, value in values.items()}
    shown = {key: value for key, value in flat.items() if value or key in _ALWAYS}
    return card(
        "Stats", facts(shown), folded("the rest are 0", text(", ".join(key for key in flat if key not in shown)))
    )


def completion(value: Any) -> str:
    timings, cached = value.timings, f", {value.cached_tokens:,} of them cached ({value.cache_source})"
    summary = {
        "text": value.text,
        "finish reason": value.finish_reason,
        "error": value.error,
        "prompt": f"{len(value.prompt_token_ids):,} tokens" + cached * bool(value.cached_tokens),
        "output": f"{len(value.token_ids):,} tokens, with a log-probability of {sum(value.logprobs):.2f}",
        "preemptions": value.preemptions or None,
        "first token, s": timings.first_token_s,
        "total, s": timings.total_s,
    }
    return card(f"Completion: prompt {value.prompt_index}, sample {value.sample_index}", facts(summary))


def completions(values: Sequence[Any]) -> str:
    sampled = any(each.sample_index for each in values)
    rows = [
        (
            *(each.prompt_index, each.sample_index if sampled else None, each.text, each.finish_reason),
            *(len(each.token_ids), each.cached_tokens or None, each.error),
        )
        for each in values[:MOST_ROWS]
    ]
    columns = "prompt", "sample", "text", "finish reason", "tokens", "cached", "error"
    return card(_counted(len(values), "completion"), table(columns, rows, len(values)))


def state(value: Any) -> str:
    pools = [
        (index, len(pool.device.holders), len(pool.device.idle), pool.device.free, len(pool.host.idle) or None)
        for index, pool in enumerate(value.cache.pools)
    ]
    rows = [
        (
            *(each.id, _phase(each), len(each.request.prompt), len(each.tokens) - len(each.request.prompt)),
            *(each.table.written, len(each.table.pages), each.history.preemptions or None, each.request.context_key),
        )
        for each in itertools.islice(_in_order(value), MOST_ROWS)
    ]
    columns = "request", "phase", "prompt", "output", "computed", "pages", "preemptions", "conversation"
    return card(
        f"SchedulerState after {_counted(value.counters.steps, 'step')}: {_counted(len(value.requests), 'request')}",
        table(columns, rows, len(value.requests)),
        table(("pool", "pages held", "cached", "free", "on host"), pools),
    )


def plan(value: Any) -> str:
    spans = [
        (s.state.id, _phase(s.state), s.start, s.length, s.samples, s.drafts or None, len(s.encodes) or None)
        for s in value.spans
    ]
    ended = [(each.id, each.outcome.finish_reason, each.outcome.message) for each, _ in value.events if each.outcome]
    sizes = (len(spans), "span"), (value.trips if spans else 0, "trip"), (len(value.moves), "page move")
    return card(
        "Plan: " + (", ".join(_counted(*size) for size in sizes if size[0]) or "nothing to run"),
        table(("request", "phase", "from position", "tokens", "samples", "drafts", "encodings"), spans),
        table(("ended", "finish reason", "error"), ended),
    )


def report(value: Any) -> str:
    body = value.table()
    return card("Report", text(body, len(body)))


def _in_order(state: Any) -> Iterator[Any]:
    """Those that run, the queue from its front, and the blocked."""
    blocked = (key for _, turns in sorted(state.turns.items()) for key, _ in itertools.islice(turns.items(), 1, None))
    for key in itertools.chain(state.running, (key for _, key in state.queue.items()), blocked):
        yield state.requests[key]


def _phase(state: Any) -> str:
    return str(state.phase) if state.phase != "running" else "decode" if state.decoding else "prefill"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items() if count)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _named(value: Any) -> str:
    """A policy or a function of the user's goes by its name."""
    plain = isinstance(value, str | int | float | Mapping | None)
    return str(value) if plain else getattr(value, "__name__", type(value).__name__)
