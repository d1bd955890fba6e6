"""How a config is stored, how it passes to a new engine, and which changes to it the state and the pages survive."""

from collections.abc import Iterable, Mapping
from typing import Any

from mirjax.config import EngineConfig, ResolvedConfig
from mirjax.kv_cache.pools import Kind
from mirjax.types.errors import InvalidArgumentError

# These may hold an object of the user's, of which only the name can be stored.
_OPEN = ("policy", "eviction", "logits_processor", "attention")
# These concern the host or the process. A snapshot may be someone else's, so only its reader's caller sets them.
_OF_THE_HOST = ("compilation_cache", "gpu_memory_utilization", "max_image_pixels", "peer_timeout_s", "progress")
_POOLS = ("num_pages", "window_pages", "state_slots", "encoder_pages")
_MEMORY = ("num_pages", "cache_bytes", "gpu_memory_utilization")
DEVICES = ("tensor_parallel_size", "expert_parallel_size", "data_parallel_size")
# Defaults that a new engine keeps, as they follow the device and its free memory, unless the fields beside them change.
_KEPT = {
    **dict.fromkeys(("dtype", "page_size", "max_num_seqs", "max_model_len"), ()),
    **dict.fromkeys(_POOLS, (*_MEMORY, "page_size", "context_overflow", "max_model_len", "max_num_seqs")),
    **dict.fromkeys(DEVICES, ("mesh", *DEVICES)),
    "max_num_batched_tokens": ("enable_chunked_prefill", "max_model_len"),
}
# No state depends on these. The policy's ranks, the pages' layout and the draft's weights are compared apart.
_HARMLESS = {
    *("seed", "image_options", "moe_backend", "recurrent_backend", *_OF_THE_HOST),
    *("policy", "max_waiting", "admission_reserve", "decode_headroom", "starvation_limit", "routing"),
    *("logits_processor", "overlap", "interpret", "scan_layers", "tensor_parallel_size", "expert_parallel_size"),
}
# Only a window pool's share for each request depends on these.
_LOOKAHEAD = {"decode_steps", "draft_tokens", "speculation"}


def described(config: EngineConfig) -> dict[str, Any]:
    """Its fields as plain values, with `{"own": name}` for an object of the user's."""
    values = config.to_dict()
    for field in _OPEN:
        if not isinstance(own := values[field], str | None):
            values[field] = {"own": getattr(own, "__qualname__", type(own).__qualname__)}
    return values | {"image_options": config.image_options and dict(config.image_options)}


def config_from(values: Mapping[str, Any], fields: Mapping[str, Any], call: str) -> EngineConfig:
    """From what `described` gave, and the `fields` of a `call`, which must have a value for each of those objects.

    The stored values of the host's fields are left out.
    """
    own = {field: values[field]["own"] for field in _OPEN if isinstance(values.get(field), dict)}
    if missing := [field for field in own if field not in fields]:
        had = " and ".join(f"the {field} {own[field]}" for field in missing)
        raise InvalidArgumentError(
            f"the engine had {had}, and code of your own cannot be stored; "
            f"give {', '.join(f'{field}=...' for field in missing)} to {call}"
        )
    stored = {name: value for name, value in values.items() if name not in own and name not in _OF_THE_HOST}
    return EngineConfig(**stored).replace(**fields)


def with_sizes(asked: EngineConfig, before: Mapping[str, Any], given: Iterable[str]) -> EngineConfig:
    """With the sizes that were chosen `before`, so that pages fit, but for those that the `given` names bear on."""
    given = set(given)
    if isinstance(asked.attention, str) != isinstance(before["attention"], str):
        given.add("cache_bytes")  # The user's own attention has other pools.
    return asked.replace(**{name: before[name] for name, causes in _KEPT.items() if given.isdisjoint((name, *causes))})


def require_unchanged(names: Iterable[str], fields: Mapping[str, Any], before: Mapping[str, Any], why: str) -> None:
    checked = EngineConfig().replace(**fields)
    for name in names:
        if name in fields and getattr(checked, name) != before[name]:
            raise InvalidArgumentError(f"{name} cannot change from {before[name]!r} to {fields[name]!r}, as {why}")


def changes(before: Mapping[str, Any], after: Mapping[str, Any], config: ResolvedConfig) -> list[str]:
    """The fields that make a state unfit for the new engine, whose `config` has the values `after`."""
    harmless = _HARMLESS | (set() if config.pools_of(Kind.WINDOW) else _LOOKAHEAD)
    if isinstance(before["attention"], str) and isinstance(after["attention"], str):
        harmless |= {"attention"}  # All kernels keep the same pages.
    return [name for name, value in after.items() if name not in harmless and before.get(name) != value]
