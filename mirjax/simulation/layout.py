"""What a simulated engine runs on, and with which settings."""

import math
import os
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from mirjax.config import EngineConfig, ResolvedConfig
from mirjax.kv_cache.specs import AttentionSpec
from mirjax.simulation.cost import CostModel, Fit, Roofline
from mirjax.simulation.lines import FilePath
from mirjax.simulation.presets import DEVICES, DeviceSpec, ModelSpec, find_preset
from mirjax.simulation.steps import read_steps
from mirjax.types.checks import Checks
from mirjax.types.errors import InvalidArgumentError, OutOfMemoryError

# The rest of a device's memory is left for activations and the runtime.
_USABLE_MEMORY = 0.9


class Layout(NamedTuple):
    """One simulated engine. `device` combines all of a replica's devices, and `pool_bytes` is per replica."""

    config: ResolvedConfig
    device: DeviceSpec
    cost: CostModel
    pool_bytes: int
    pool_fits: bool


def lay_out(
    model: ModelSpec, config: EngineConfig, device: str | DeviceSpec, cost: CostModel | FilePath | None
) -> Layout:
    if config.speculation is not None:
        raise InvalidArgumentError("the simulator cannot tell which drafts would be right; leave speculation out")
    num_devices = config.tensor_parallel_size or 1
    device = find_preset("device", device, DeviceSpec, DEVICES).times(num_devices)
    value_bytes = 4 if config.dtype == "float32" else 2
    token_bytes = model.values_per_token * value_bytes
    spare_bytes = _spare_bytes(model, device, num_devices, value_bytes)
    specs = [AttentionSpec(model.layers, model.heads, model.kv_heads, model.head_dim)]
    config = config.resolve(
        device.platform, context=model.context, token_bytes=token_bytes, spare_bytes=spare_bytes, specs=specs
    )
    stored_bytes = config.pools[0].page_bytes / config.page_size
    cost = Roofline(model, device, value_bytes, stored_bytes) if cost is None else _cost_model(cost)
    return Layout(config, device, cost, config.pool_bytes, config.pool_bytes <= spare_bytes)


def lay_out_prefill(
    model: ModelSpec,
    config: EngineConfig,
    decode: Layout,
    device: str | DeviceSpec,
    cost: CostModel | FilePath | None,
    changes: Mapping[str, Any],
) -> Layout:
    """The engine that prefills for `decode`. It is laid out from the same arguments, with `changes`."""
    fields = {"page_size": decode.config.page_size, **changes}
    device, cost, num_devices = fields.pop("device", device), fields.pop("cost", cost), fields.pop("num_devices", None)
    if num_devices is not None:
        fields.setdefault("tensor_parallel_size", None)
    try:
        prefill = lay_out(model, with_devices(config.replace(**fields), num_devices), device, cost)
    except (InvalidArgumentError, OutOfMemoryError) as error:
        raise type(error)(f"in prefill, {error}") from None
    if (theirs := _pages(prefill.config)) != (ours := _pages(decode.config)):
        raise InvalidArgumentError(
            f"the prefill engine has {theirs}, but the decode engine has {ours}; give both the same page_size, dtype, "
            "kv_cache_dtype and sliding context"
        )
    return prefill


def with_devices(config: EngineConfig, num_devices: int | None) -> EngineConfig:
    """`num_devices` is another name for `tensor_parallel_size`."""
    if num_devices is None:
        return config
    Checks(types.SimpleNamespace(num_devices=num_devices)).integer("num_devices", 1)
    if config.tensor_parallel_size not in (None, num_devices):
        raise InvalidArgumentError(
            f"num_devices is {num_devices} and tensor_parallel_size is {config.tensor_parallel_size}, but both count "
            "the devices of one replica; give only one, and data_parallel_size for more replicas"
        )
    return config.replace(tensor_parallel_size=num_devices)


def _pages(config: ResolvedConfig) -> str:
    """Describes the page format, which is all that two engines must agree on, since a simulated model has one pool."""
    (pool,) = config.pools
    window = "" if pool.window is None else f", with {pool.keep_tokens} tokens kept and a window of {pool.window}"
    pages = f"{pool.kv_cache_dtype} pages" if pool.kv_cache_dtype else "pages"
    return f"{pages} of {pool.page_size} tokens and {pool.page_bytes:,} bytes{window}"


def _spare_bytes(model: ModelSpec, device: DeviceSpec, num_devices: int, value_bytes: int) -> int:
    weights, usable = model.weights * value_bytes, int(device.memory_bytes * _USABLE_MEMORY)
    if weights >= usable:
        raise OutOfMemoryError(
            f"the weights of {model.name} take {weights / 2**30:.1f} GiB, but {device.name} has "
            f"{usable / 2**30:.1f} GiB to use; raise num_devices to at least "
            f"{math.floor(weights * num_devices / usable) + 1}, or choose a smaller model or a larger device"
        )
    return usable - weights


def _cost_model(cost: CostModel | FilePath) -> CostModel:
    if isinstance(cost, str | os.PathLike):
        return Fit.of(read_steps(cost))
    if not isinstance(cost, CostModel):
        raise InvalidArgumentError(
            f"cost must be a file of measured steps or an object with seconds(step), but is {cost!r:.80}"
        )
    return cost
