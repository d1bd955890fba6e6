"""The HTML summary of an engine that a notebook displays."""

from collections.abc import Mapping

from mirjax.engine.core import Core
from mirjax.engine.stats import Stats
from mirjax.kv_cache.pool_spec import PoolSpec
from mirjax.runtime.device import GIB
from mirjax.types import html


def engine_html(name: str, core: Core, stats: Stats) -> str:
    config, devices = core.config, core.runner.parts[0].placement.devices
    summary = {
        "status": "closed" if core.freed else "asleep" if core.asleep else "ready",
        "devices": f"{len(devices)} x {devices[0].device_kind}",
        "model": f"{config.dtype}, {config.attention} attention, a context of {config.max_model_len:,} tokens",
        "cache": "\n".join(map(_pool, config.pools)),
        "a step": f"up to {config.max_num_seqs:,} requests and {config.max_num_batched_tokens:,} tokens",
        "requests": ", ".join(f"{stats[key]:,} {key}" for key in ("running", "waiting", "completed", "failed")),
    }
    settings = {key: _named(value) for key, value in config.to_dict().items()}
    return html.card(f"LLM: {name}", html.facts(summary), html.folded("config", html.facts(settings)))


def _pool(pool: PoolSpec) -> str:
    text = f"{pool.pages:,} {pool.kind} pages of {pool.page_size} tokens ({pool.pages * pool.page_bytes / GIB:.2f} GiB)"
    if pool.kv_cache_dtype:
        text += f" in {pool.kv_cache_dtype}"
    return f"{text}, and {pool.host_pages:,} on the host" if pool.host_pages else text


def _named(value: object) -> str:
    """A config value as text. A custom policy or function is shown by its name."""
    plain = isinstance(value, str | int | float | Mapping | None)
    return str(value) if plain else getattr(value, "__name__", type(value).__name__)
