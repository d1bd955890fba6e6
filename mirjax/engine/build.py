"""Fits a checkpoint and a config to a device: the dtype, the pool and the kernel. No weight is read for that."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mirjax.config import EngineConfig, ResolvedConfig
from mirjax.errors import InvalidArgumentError
from mirjax.models import Decoder, Settings, model_config
from mirjax.runtime import Placement
from mirjax.runtime.batch import buckets, history_length
from mirjax.runtime.device import free_host_bytes
from mirjax.sampling import Slots
from mirjax_kernels import AttentionShape, Choice, choose_implementation


class Blueprint(NamedTuple):
    """An engine before its weights are loaded. Nothing in `config` is left at `auto`."""

    config: ResolvedConfig
    model: Decoder
    kernel: Choice
    weight_bytes: int
    pool_bytes: int


def blueprint(settings: Settings, config: EngineConfig, placement: Placement) -> Blueprint:
    """Raises `OutOfMemoryError` now for what would not fit later."""
    shape, free = model_config(settings), placement.free_bytes()
    widest = Decoder(shape, jnp.dtype("float32"), scan_layers=True).weight_bytes
    stored = settings.get("dtype", settings.get("torch_dtype"))
    default = placement.default_dtype(stored, widest, overflows_float16=shape.overflows_float16)
    dtype = jnp.dtype(default if config.dtype == "auto" else config.dtype)
    scan_layers = placement.platform != "cpu" if config.scan_layers is None else config.scan_layers
    model = Decoder(shape, dtype, scan_layers=scan_layers)
    weight_bytes, specs = model.weight_bytes, model.cache_specs
    narrower = "set dtype='bfloat16', or " if dtype.itemsize > 2 else ""
    placement.require("the weights", weight_bytes, free, f"{narrower}use a smaller model or a larger device")

    token_bytes = sum(spec.values_per_token for spec in specs) * dtype.itemsize
    config = config.replace(dtype=dtype.name, scan_layers=scan_layers)

    def resolve(pool_bytes: int) -> ResolvedConfig:
        return config.resolve(
            placement.platform, context=shape.context, token_bytes=token_bytes, spare_bytes=pool_bytes, specs=specs
        )

    ample = resolve(free)
    spare = free - weight_bytes - _working_bytes(ample, model)
    placement.require("a step", free - spare, free, "lower max_num_seqs, max_num_batched_tokens or max_model_len")
    longest = sum(ample.width(pool) * pool.page_bytes for pool in ample.pools)
    resolved = resolve(placement.pool_bytes(spare, longest))
    pool_bytes = sum(pool.pages * pool.page_bytes for pool in resolved.pools)
    host_bytes = sum(pool.host_pages * pool.page_bytes for pool in resolved.pools)
    pages, fields = f"{resolved.num_pages} pages", "num_pages"
    if resolved.window_pages:
        pages, fields = f"{pages} and {resolved.window_pages} window pages", "num_pages, window_pages"
    placement.require(pages, pool_bytes, spare, f"lower {fields} or cache_bytes")
    host_free = spare - pool_bytes if placement.platform == "cpu" else free_host_bytes()
    placement.require("the host tier", host_bytes, host_free, "lower host_pages")

    kernel = _kernel(resolved, model, placement.device)
    return Blueprint(dataclasses.replace(resolved, attention=kernel.name), model, kernel, weight_bytes, pool_bytes)


def _working_bytes(config: ResolvedConfig, model: Decoder) -> int:
    """The slots, and an estimate of a step's temporaries: a layer's activations, and the sampler's copies."""
    largest, shape = buckets(config)[-1], model.config
    shapes = Slots.shapes(config.max_num_seqs, history_length(config), shape.vocab_size)
    slots = sum(math.prod(each.shape) * each.dtype.itemsize for each in shapes)
    return slots + 4 * (largest.tokens * shape.activation_width + 8 * largest.rows * shape.vocab_size)


def _kernel(config: ResolvedConfig, model: Decoder, device: jax.Device) -> Choice:
    shape, width = model.config, max(map(config.width, config.pools))
    # Learned sinks come with windows, even where those are too wide to need a pool.
    sinks = config.context_overflow == "slide" or any(spec.window is not None for spec in model.cache_specs)
    sizes = shape.heads, shape.kv_heads, shape.head_dim, config.page_size
    attention = AttentionShape(*sizes, jnp.dtype(config.dtype), buckets(config)[-1].rows, width, sinks)
    try:
        return choose_implementation(config.attention, attention, device=device, interpret=config.interpret)
    except ValueError as error:
        raise InvalidArgumentError(str(error)) from error
