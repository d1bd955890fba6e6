"""Fits a checkpoint and a config to a device: the dtype, the pool and the kernel. No weight is read for that."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mirjax.config import EngineConfig, ResolvedConfig
from mirjax.errors import InvalidArgumentError
from mirjax.models import Decoder, ModelConfig, Settings, model_config, weights_of
from mirjax.runtime import Placement
from mirjax.runtime.batch import buckets, max_pages, max_positions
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
    values = sum(math.prod(w.shape) for w in weights_of(Decoder(shape, jnp.dtype("float32"), scan_layers=True)))
    stored = settings.get("dtype", settings.get("torch_dtype"))
    dtype = jnp.dtype(placement.default_dtype(stored, values) if config.dtype == "auto" else config.dtype)
    weight_bytes = values * dtype.itemsize
    narrower = "set dtype='bfloat16', or " if dtype.itemsize > 2 else ""
    placement.require("the weights", weight_bytes, free, f"{narrower}use a smaller model or a larger device")

    scan_layers = placement.platform != "cpu" if config.scan_layers is None else config.scan_layers
    model = Decoder(shape, dtype, scan_layers=scan_layers)
    token_bytes = model.cache_specs[0].values_per_token * dtype.itemsize
    config = config.replace(dtype=dtype.name, scan_layers=scan_layers)

    def resolve(pool_bytes: int) -> ResolvedConfig:
        return config.resolve(
            placement.platform, context=shape.context, token_bytes=token_bytes, spare_bytes=pool_bytes
        )

    ample = resolve(free)
    spare = free - weight_bytes - _working_bytes(ample, model)
    placement.require("a step", free - spare, free, "lower max_num_seqs, max_num_batched_tokens or max_model_len")
    resolved = resolve(placement.pool_bytes(spare, ample.max_model_len * token_bytes))
    page_bytes = resolved.page_size * token_bytes
    pool_bytes = resolved.num_pages * page_bytes
    placement.require(f"{resolved.num_pages} pages", pool_bytes, spare, "lower num_pages or cache_bytes")
    host_free = spare - pool_bytes if placement.platform == "cpu" else free_host_bytes()
    placement.require("the host tier", resolved.host_pages * page_bytes, host_free, "lower host_pages")

    kernel = _kernel(resolved, shape, placement.device)
    return Blueprint(dataclasses.replace(resolved, attention=kernel.name), model, kernel, weight_bytes, pool_bytes)


def _working_bytes(config: ResolvedConfig, model: Decoder) -> int:
    """The slots, and an estimate of a step's temporaries: a layer's activations, and the sampler's copies."""
    largest, shape = buckets(config)[-1], model.config
    shapes = Slots.shapes(config.max_num_seqs, max_positions(config), shape.vocab_size)
    slots = sum(math.prod(each.shape) * each.dtype.itemsize for each in shapes)
    return slots + 4 * (4 * largest.tokens * (shape.mlp_width + shape.width) + 8 * largest.rows * shape.vocab_size)


def _kernel(config: ResolvedConfig, shape: ModelConfig, device: jax.Device) -> Choice:
    sizes = shape.heads, shape.kv_heads, shape.head_dim, config.page_size
    attention = AttentionShape(*sizes, jnp.dtype(config.dtype), buckets(config)[-1].rows, max_pages(config))
    try:
        return choose_implementation(config.attention, attention, device=device, interpret=config.interpret)
    except ValueError as error:
        raise InvalidArgumentError(str(error)) from error
