"""Chooses the back end of each op that a model uses: attention, the matmuls and the gated delta rule."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.specs import AttentionSpec, LatentSpec, OwnSpec, RecurrentSpec, TokenSpec
from mirjax.models import Model
from mirjax.models.layers.experts import Mixture
from mirjax.models.matmul_backend import kernel_shapes
from mirjax.runtime.batch import buckets
from mirjax.types.errors import InvalidArgumentError, MirjaxError
from mirjax_kernels import AttentionShape, Choice
from mirjax_kernels.attention.selection import ATTENTION
from mirjax_kernels.grouped.selection import GROUPED_MATMUL
from mirjax_kernels.latent.layout import LatentShape
from mirjax_kernels.latent.selection import LATENT_ATTENTION
from mirjax_kernels.quantized.selection import QUANTIZED_MATMUL
from mirjax_kernels.recurrent.layout import DeltaShape
from mirjax_kernels.recurrent.selection import GATED_DELTA
from mirjax_kernels.selection import PALLAS_FOR_PLATFORM, Op
from mirjax_kernels.self_check import DeviceLostError

# Keyed by the config field that selects the back end.
Backends = dict[str, Choice]


def choose_backends(config: ResolvedConfig, model: Model, device: jax.Device) -> tuple[ResolvedConfig, Backends]:
    """Returns the config with its back ends filled in, and the choices. Ops that the model lacks are skipped."""
    mixtures = [module for _, module in nnx.iter_modules(model) if isinstance(module, Mixture)]
    grouped = [shape for mixture in mixtures for shape in mixture.grouped_shapes()]
    deltas = [_delta_shape(spec) for spec in model.cache_specs if isinstance(spec, RecurrentSpec)]
    try:
        backends = {"attention": _choose_attention(config, model, device)}
        if grouped:
            backends["moe_backend"] = _choose(GROUPED_MATMUL, config.moe_backend, grouped, config, device)
        if dense := kernel_shapes(model):
            backends["matmul_backend"] = _choose_matmul(config, dense, device)
        if deltas:
            backends["recurrent_backend"] = _choose(GATED_DELTA, config.recurrent_backend, deltas, config, device)
    except ValueError as error:
        raise InvalidArgumentError(str(error)) from error
    except DeviceLostError as error:
        raise MirjaxError(str(error)) from error
    names: dict[str, Any] = {field: choice.name for field, choice in backends.items()}
    if not isinstance(config.attention, str):
        del names["attention"]
    return dataclasses.replace(config, **names), backends


def attention_shapes(config: ResolvedConfig, model: Model) -> list[AttentionShape]:
    """The shapes of paged attention in the largest step, one for each shape of heads."""
    specs: list[Any] = [spec for pool in config.pools for spec in pool.specs]
    if not (attention := [spec for spec in specs if isinstance(spec, AttentionSpec)]):
        return []
    # Kernel options are needed for windows, which come with learned sinks even if too wide to need a pool, and for
    # recurrent state and shared K and V, which need read-only keys.
    options = any(isinstance(spec, RecurrentSpec) or getattr(spec, "window", None) for spec in (*specs, *config.pools))
    common: dict[str, Any] = {
        **_step_sizes(config),
        "sink_attention": options or model.abilities.shared_kv,
        "relative_bias": model.abilities.relative_bias,
        "soft_cap": model.caps_attention,
    }
    return list(dict.fromkeys(AttentionShape(spec.heads, spec.kv_heads, spec.head_dim, **common) for spec in attention))


def _step_sizes(config: ResolvedConfig) -> dict[str, Any]:
    return {
        "page_size": config.page_size,
        "dtype": jnp.dtype(config.dtype),
        "kv_cache_dtype": config.pools[0].kv_cache_dtype,
        "requests": buckets(config)[-1].rows,
        "max_pages": max(config.width(pool) for pool in config.pools if isinstance(pool.specs[0], TokenSpec)),
    }


def _choose_attention(config: ResolvedConfig, model: Model, device: jax.Device) -> Choice:
    if isinstance(spec := config.pools[0].specs[0], OwnSpec):
        return Choice(type(spec.attention).__name__, "you gave it")
    if model.abilities.encoder_only:
        if config.attention not in ("auto", "xla"):
            raise ValueError(f"{config.attention} has no attention for an encoder; use 'auto' or 'xla'")
        return Choice("xla", "an encoder has no pages")
    if isinstance(spec, LatentSpec):
        shape = LatentShape(spec.heads, spec.width, spec.rank, **_step_sizes(config))
        return _choose(LATENT_ATTENTION, config.attention, [shape], config, device)
    return _choose(ATTENTION, config.attention, attention_shapes(config, model), config, device)


def _choose_matmul(config: ResolvedConfig, shapes: Sequence[Hashable], device: jax.Device) -> Choice:
    """A kernel takes the matrices that it supports, so that one of an odd shape does not cost the others theirs."""
    kernel = config.matmul_backend
    if kernel == "auto":
        kernel = str(config.attention) if config.interpret else PALLAS_FOR_PLATFORM.get(device.platform, "xla")
    try:
        reasons = [QUANTIZED_MATMUL.unsupported(kernel, shape, None, interpret=config.interpret) for shape in shapes]
    except Exception:  # Pallas may fail even to import. `_choose` then says so.
        reasons = []
    supported = [shape for shape, reason in zip(shapes, reasons, strict=False) if not reason]
    choice = _choose(QUANTIZED_MATMUL, config.matmul_backend, supported or shapes, config, device)
    if choice.name == "xla" or not any(reasons):
        return choice
    return Choice(choice.name, f"{choice.reason}; some matrices use xla, as {next(filter(None, reasons))}")


def _choose(op: Op, name: str, shapes: Sequence[Hashable], config: ResolvedConfig, device: jax.Device) -> Choice:
    """Chooses one back end for all the shapes. If attention runs in Pallas interpret mode, `auto` does the same."""
    shapes = list(dict.fromkeys(shapes))
    if name == "auto" and config.interpret and config.attention in PALLAS_FOR_PLATFORM.values():
        for shape in shapes:
            if reason := op.unsupported(config.attention, shape, device, interpret=True):
                return Choice("xla", f"{config.attention} is not usable: {reason}")
        return Choice(config.attention, "attention is interpreted with it")
    for shape in shapes:
        choice = op.choose(name, shape, device=device, interpret=config.interpret)
        if choice.name == "xla":
            break
    return choice


def _delta_shape(spec: RecurrentSpec) -> DeltaShape:
    return DeltaShape(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.taps)
