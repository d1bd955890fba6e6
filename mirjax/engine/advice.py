"""Suggests settings that would make an engine fit in memory. Each is checked against the memory plan first."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from mirjax.config import EngineConfig, Trait, fields_with
from mirjax.engine.placing import divide
from mirjax.models import Model
from mirjax.runtime import Placement, gpu_memory
from mirjax.types.errors import MirjaxError

_POOL_FIELDS = tuple(dict.fromkeys(fields_with(Trait.CACHE_SIZE) + fields_with(Trait.POOL_PAGES)))
_MOST_NAMED = 3
_SHORT_STEP, _SHORT_CONTEXT, _SMALL_IMAGE = 512, 4096, 4096


class _Change(NamedTuple):
    """A suggestion's text, and the config fields that it sets. `memory_share` raises JAX's memory fraction."""

    text: str
    fields: dict[str, Any]
    memory_share: float | None = None
    image_rows: int | None = None


def advise(
    config: EngineConfig,
    placement: Placement,
    free: int,
    models: Sequence[Model],
    image_rows: int,
    fixed: Collection[str],
    fits: Callable[[int, EngineConfig, Placement, int], bool],
) -> str:
    """Returns the fixes that work, as text for an error or a warning.

    Args:
        free: The device's free memory.
        models: The target and any draft model, from `empty_model`.
        image_rows: The most patches in one image.
        fixed: The fields that the caller cannot change.
        fits: Takes `image_rows, config, placement, budget`, and returns whether the engine fits with a useful pool.
    """

    def works(*changes: _Change) -> bool:
        fields = {name: value for change in changes for name, value in change.fields.items()}
        try:
            changed, moved = config.replace(**fields), placement
            if fields.keys() & {"tensor_parallel_size", "expert_parallel_size"}:
                moved = dataclasses.replace(placement, split=divide(changed, models))
            if share := max(change.memory_share or 0 for change in changes):
                budget = int(share * placement.total_bytes()) - (placement.jax_bytes() - free)
            else:
                budget = placement.budget(free, changed.gpu_memory_utilization)
            rows = min(change.image_rows or image_rows for change in changes)
            return fits(rows, changed, moved, budget)
        except MirjaxError:
            return False

    def together(changes: list[_Change]) -> list[_Change]:
        """A minimal subset of the changes that works, or none if even all of them together do not."""
        if not changes or not works(*changes):
            return []
        for change in reversed(changes.copy()):
            if (others := [other for other in changes if other is not change]) and works(*others):
                changes = others
        return changes

    def allowed(changes: Iterator[_Change]) -> list[_Change]:
        return [change for change in changes if change.fields.keys().isdisjoint(fixed)]

    here = allowed(_on_this_device(config, placement, models[0].config, image_rows))
    elsewhere = allowed(_on_more_devices(placement, models[0]))
    fixes = [[change] for change in itertools.islice(filter(works, here), _MOST_NAMED)] or [together(here)]
    fixes += [[change] for change in itertools.islice(filter(works, elsewhere), 1)]
    if not any(fixes):
        fixes = [next(filter(None, (together([change, *here]) for change in elsewhere)), [])]
    return ", or ".join(" and ".join(change.text for change in fix) for fix in fixes if fix) or "use a smaller model"


def _on_this_device(config: EngineConfig, placement: Placement, model: Any, image_rows: int) -> Iterator[_Change]:
    """Yields the changes that need no more devices, least costly to the user first."""
    if given := [name for name in _POOL_FIELDS if getattr(config, name)]:
        yield _Change(f"lower or leave out {' and '.join(given)}", dict.fromkeys(given))
    if config.host_pages:
        yield _Change("lower host_pages", {"host_pages": 0})
    if config.max_num_seqs:
        yield _Change("lower or leave out max_num_seqs", {"max_num_seqs": None})
    if config.scan_layers and placement.platform == "gpu":
        yield _setting("scan_layers", False)
    if placement.platform == "gpu" and placement.jax_bytes() < 0.85 * placement.total_bytes():
        share = gpu_memory.DEFAULT_UTILIZATION
        text = f"restart with {gpu_memory.FRACTION_VARIABLE}={share}"
        if config.gpu_memory_utilization:
            text += " and no gpu_memory_utilization"
        yield _Change(text, {"gpu_memory_utilization": None}, share)
    elif config.gpu_memory_utilization:
        yield _Change("raise or leave out gpu_memory_utilization", {"gpu_memory_utilization": None})
    if image_rows > _SMALL_IMAGE:
        yield _Change(f"lower the size in image_options to {_SMALL_IMAGE} patches", {}, image_rows=_SMALL_IMAGE)
    if not config.enable_chunked_prefill:
        yield _setting("enable_chunked_prefill", True)
    elif config.max_num_batched_tokens is None or config.max_num_batched_tokens > _SHORT_STEP:
        yield _setting("max_num_batched_tokens", _SHORT_STEP)
    if (config.max_model_len or model.context) > _SHORT_CONTEXT:
        yield _setting("max_model_len", _SHORT_CONTEXT)
    if config.dtype in ("auto", "float32"):
        yield _setting("dtype", "float16" if placement.before_ampere and not model.overflows_float16 else "bfloat16")
    if config.kv_cache_dtype == "auto":
        yield _setting("kv_cache_dtype", "int8")
    if not config.quantization and not config.deterministic:
        yield _setting("quantization", "int8")
    if config.quantization != "int4" and not config.deterministic:
        yield _setting("quantization", "int4")


def _on_more_devices(placement: Placement, model: Model) -> Iterator[_Change]:
    """Yields parallel sizes, fewest devices first. There are none on a CPU, whose devices share one memory."""
    if placement.platform == "cpu":
        return
    split = placement.split
    sizes = [(size, "tensor_parallel_size") for size in model.tensor_parallel_sizes() if size > split.tensor]
    sizes += [(size, "expert_parallel_size") for size in model.expert_parallel_sizes() if size > split.devices]
    for size, name in sorted(sizes, key=lambda option: option[0]):
        yield _Change(f"set {name}={size} on {size * split.replicas} devices", {name: size})


def _setting(name: str, value: Any) -> _Change:
    return _Change(f"set {name}={value!r}", {name: value})
