"""Chooses the back end of each op that a model uses: attention, the experts' matmuls and the gated delta rule."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.specs import AttentionSpec, OwnSpec, RecurrentSpec
from mirjax.models import Model
from mirjax.models.layers.experts import Mixture
from mirjax.runtime.batch import buckets
from mirjax.types.errors import InvalidArgumentError, MirjaxError
from mirjax_kernels import AttentionShape, Choice
from mirjax_kernels.attention.selection import ATTENTION
from mirjax_kernels.grouped.selection import GROUPED_MATMUL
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


def attention_shape(config: ResolvedConfig, model: Model) -> AttentionShape:
    """The attention shape of the largest step."""
    specs: list[Any] = [spec for pool in config.pools for spec in pool.specs]
    # Kernel options are needed for windows, which come with learned sinks even if too wide to need a pool, and for
    # recurrent state, which needs read-only keys.
    options = any(isinstance(spec, RecurrentSpec) or getattr(spec, "window", None) for spec in (*specs, *config.pools))
    width = max(config.width(pool) for pool in config.pools if isinstance(pool.specs[0], AttentionSpec))
    sizes = specs[0].heads, specs[0].kv_heads, specs[0].head_dim, config.page_size
    rows = buckets(config)[-1].rows
    return AttentionShape(
        *sizes, jnp.dtype(config.dtype), rows, width, options, relative_bias=model.abilities.relative_bias
    )


def _choose_attention(config: ResolvedConfig, model: Model, device: jax.Device) -> Choice:
    if isinstance(spec := config.pools[0].specs[0], OwnSpec):
        return Choice(type(spec.attention).__name__, "you gave it")
    if model.abilities.encoder_only:
        if config.attention not in ("auto", "xla"):
            raise ValueError(f"{config.attention} has no attention for an encoder; use 'auto' or 'xla'")
        return Choice("xla", "an encoder has no pages")
    shape = attention_shape(config, model)
    return ATTENTION.choose(config.attention, shape, device=device, interpret=config.interpret)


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
