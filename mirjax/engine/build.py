"""Resolves a checkpoint and a config for a device: the dtype, the pools and the kernels. It reads no weights."""

import dataclasses
import functools
import warnings
from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from mirjax.config import EngineConfig, ResolvedConfig
from mirjax.engine.advice import advise
from mirjax.engine.backends import Backends, choose_backends
from mirjax.engine.deterministic import restrict
from mirjax.engine.hooks import Hooks
from mirjax.engine.memory_plan import MemoryPlan, is_cramped, most_encoder_rows, plan_memory
from mirjax.engine.own_attention import with_own_attention
from mirjax.kv_cache.specs import AttentionSpec, LatentSpec, RecurrentSpec, RoutesSpec, TokenSpec, same_pages, stored_in
from mirjax.models import (
    Model,
    Settings,
    empty_model,
    family_of,
    model_config,
)
from mirjax.models.hooks.routing import routing_shape
from mirjax.models.quantization import choose_storage, is_published, round_activations
from mirjax.models.registry import may_scan
from mirjax.models.schemes import stored_schemes
from mirjax.models.weight import Matmul
from mirjax.runtime import Placement
from mirjax.runtime.batch import history_length, max_positions
from mirjax.sampling import Slots, check_processor
from mirjax.types.errors import InvalidArgumentError, OutOfMemoryError
from mirjax_kernels import native_library

_FEWEST_ENCODER_TOKENS = 512


class Blueprint(NamedTuple):
    """An engine before its weights are loaded. Nothing in `config` that the model uses is left at `auto`.

    `memory` includes the `draft` model. `most_rows` is the size of the largest encoder input.
    """

    config: ResolvedConfig
    model: Model
    backends: Backends
    memory: MemoryPlan
    draft: "Blueprint | None" = None
    most_rows: int = 0

    @property
    def parts(self) -> tuple["Blueprint", ...]:
        return (self,) if self.draft is None else (self, self.draft)


def blueprint(
    settings: Settings,
    config: EngineConfig,
    placement: Placement,
    image_rows: int = 0,
    draft: Settings | None = None,
    free: int | None = None,
    fixed: Collection[str] = (),
) -> Blueprint:
    """Sizes an engine. Raises `OutOfMemoryError` if it would not fit, and warns if its KV cache is too small.

    `image_rows` is the most patches in one image. `free` overrides the free memory that the device reports. The advice
    in errors never names the `fixed` fields.
    """
    free = placement.free_bytes() if free is None else free
    fit = functools.partial(_fit, settings, draft)

    def fits(image_rows: int, config: EngineConfig, placement: Placement, budget: int) -> bool:
        return not is_cramped(config, fit(image_rows, config, placement, budget)[0])

    def advice() -> str:
        shapes = [empty_model(model_settings) for model_settings in (settings, draft) if model_settings is not None]
        return advise(config, placement, free, shapes, image_rows, fixed, fits)

    budget = placement.budget(free, config.gpu_memory_utilization)
    try:
        resolved, (model, *drafters), memory = fit(image_rows, config, placement, budget)
    except OutOfMemoryError as error:
        raise OutOfMemoryError(f"{error}; {advice()}") from None
    if is_cramped(config, resolved):
        problem = f"{placement.device.device_kind} has room for only {max_positions(resolved)} tokens of KV cache"
        warnings.warn(f"{problem}; {advice()}", RuntimeWarning, stacklevel=1)
    if config.logits_processor is not None:
        history = Slots.shapes(1, history_length(resolved), model.config.vocab_size).history
        check_processor(config.logits_processor, model.config.vocab_size, history.shape[1])
    if config.hooks:
        Hooks(resolved, settings, model, placement)  # A mistake in one is reported before any weight is read.

    def with_backends(config: ResolvedConfig, model: Model) -> Blueprint:
        config, backends = choose_backends(config, model, placement.device)
        return Blueprint(config, model, backends, memory)

    plan = with_backends(resolved, model)._replace(most_rows=most_encoder_rows(resolved, model, image_rows))
    for drafter in drafters:
        plan = plan._replace(draft=with_backends(_draft_config(resolved, drafter), drafter))
    return plan


def _fit(
    settings: Settings, draft: Settings | None, image_rows: int, config: EngineConfig, placement: Placement, budget: int
) -> tuple[ResolvedConfig, list[Model], MemoryPlan]:
    """Returns the resolved config, the target and any draft model, and the memory plan for `budget` bytes."""
    split, shape = placement.split, model_config(settings)
    build = functools.partial(family_of(settings).build, split=split)
    can_scan = may_scan(settings) and (draft is None or may_scan(draft))
    widest = build(shape, jnp.dtype("float32"), scan_layers=can_scan)
    if schemes := stored_schemes(settings, widest):
        choose_storage(widest, Matmul.FLOAT, None, schemes)
    stored = settings.get("dtype", settings.get("torch_dtype"))
    default = placement.default_dtype(stored, widest.weight_bytes, budget, overflows_float16=shape.overflows_float16)
    dtype = jnp.dtype(default if config.dtype == "auto" else config.dtype)
    scan_layers = can_scan and (placement.scans_in_place if config.scan_layers is None else config.scan_layers)
    model = build(shape, dtype, scan_layers=scan_layers)
    choose_storage(model, _matmul(placement), config.quantization, schemes)
    models = [model]
    if draft is not None:
        models.append(drafter := _draft_model(draft, model, dtype, scan_layers))
        choose_storage(drafter, _matmul(placement), config.quantization, stored_schemes(draft, drafter))
    if config.activation_dtype == "int8":
        _require_integer_kernels(config, placement)
        _require_sums_in_one_order(config, model)
        round_activations(models)
    if model.abilities.encoder_only:
        if config.speculation or config.context_overflow == "slide":
            raise InvalidArgumentError("an encoder generates nothing, so it takes no speculation and cannot slide")
        if config.kv_cache_dtype != "auto":
            raise InvalidArgumentError("an encoder has no KV cache; leave out kv_cache_dtype")
        # Its pages hold nothing, so there are always enough.
        config = config.replace(num_pages=None, max_num_batched_tokens=_encoder_step_tokens(config, model, budget))
    elif config.context_overflow == "slide" and model.abilities.absolute_positions:
        raise InvalidArgumentError("a model with absolute positions cannot slide; set context_overflow='error'")
    if config.max_loras is not None and not model.abilities.decoder_only:
        raise InvalidArgumentError("only a causal decoder keeps adapters apart; leave out max_loras")
    specs, routing = model.cache_specs, routing_shape(shape) if model.abilities.generate else None
    if not isinstance(config.attention, str):
        config, specs = with_own_attention(config, model, dtype)
    if config.deterministic:
        recurrent = any(isinstance(spec, RecurrentSpec) for spec in model.cache_specs)
        config = restrict(config, placement, recurrent=recurrent, published=is_published(model))
    sizes = {"tensor_parallel_size": split.tensor, "expert_parallel_size": split.experts}
    config = config.replace(dtype=dtype.name, scan_layers=scan_layers, data_parallel_size=split.replicas, **sizes)

    def resolve(config: EngineConfig, pool_bytes: int) -> ResolvedConfig:
        return config.resolve(
            placement.platform,
            context=shape.context,
            token_bytes=_token_bytes(model, dtype),
            spare_bytes=pool_bytes,
            specs=specs,
            draft_specs=[spec for drafter in models[1:] for spec in drafter.cache_specs],
            whole_spans=model.abilities.encoder_only,
            routes=routing and RoutesSpec(*routing),
        )

    resolved, memory = plan_memory(config, resolve, models, placement, budget, image_rows)
    return resolved, models, memory


def _matmul(placement: Placement) -> Matmul:
    if placement.native:
        return Matmul.NATIVE
    return Matmul.INTEGER if placement.before_ampere else Matmul.FLOAT


def _require_integer_kernels(config: EngineConfig, placement: Placement) -> None:
    cause: str | None = f"this is a {placement.platform.upper()}"
    if placement.platform == "cpu":
        cause = native_library().problem or native_library("quantized").problem
    if cause:
        raise InvalidArgumentError(f"activation_dtype='int8' needs the C++ kernels of a CPU, but {cause}; leave it out")
    if config.moe_backend not in ("auto", "native") or config.interpret:
        raise InvalidArgumentError("activation_dtype='int8' needs the C++ kernels; leave out moe_backend and interpret")


def _require_sums_in_one_order(config: EngineConfig, model: Model) -> None:
    """Rounded activations turn a last bit into a whole step, so no sum in floats may follow the schedule."""
    if config.deterministic:
        return
    if not all(isinstance(spec, AttentionSpec) and spec.window is None for spec in model.cache_specs):
        cause = "a model with window, recurrent or latent layers, or with an encoder,"
    elif config.context_overflow == "slide":
        cause = "a sliding context"
    elif config.attention not in ("auto", "native"):
        cause = "any attention but native"
    else:
        return
    raise InvalidArgumentError(
        f"{cause} sums in an order that follows the batch, and activation_dtype='int8' would let that change the "
        "answer; set deterministic=True, or leave out activation_dtype"
    )


def _encoder_step_tokens(config: EngineConfig, model: Model, budget: int) -> int | None:
    """An encoder's `max_num_batched_tokens`: by default twice the context, capped by half of the spare memory.

    The context length is not reduced, so a text that is too long for one step is refused, not truncated.
    """
    if config.max_num_batched_tokens is not None:
        return config.max_num_batched_tokens
    token_bytes = 4 * model.activation_width * model.split.peers
    most = (budget - model.weight_bytes) // (2 * token_bytes)
    context = config.max_model_len or model.config.context
    if most >= 2 * context:
        return None
    if most >= context:
        return context
    return 1 << (max(most, _FEWEST_ENCODER_TOKENS).bit_length() - 1)


def _draft_model(settings: Settings, target: Model, dtype: np.dtype, scan_layers: bool) -> Model:
    family, shape, instead = family_of(settings), model_config(settings), "use speculation='ngram'"
    abilities = family.abilities(shape)
    if not target.abilities.decoder_only:
        raise InvalidArgumentError(f"only a decoder-only model takes a draft model; {instead}")
    if abilities.encoder_decoder or abilities.recurrent:
        raise InvalidArgumentError(f"a draft model must be a decoder with attention in every layer; {instead}")
    if abilities.encoder_only:
        raise InvalidArgumentError(f"a draft model must be causal, but this one attends in both directions; {instead}")
    if shape.vocab_size != target.config.vocab_size:
        raise InvalidArgumentError(
            f"the draft model has another vocabulary, of {shape.vocab_size} tokens against {target.config.vocab_size}; "
            f"use a smaller model of the same family, or {instead}"
        )
    return family.build(dataclasses.replace(shape, vision=None), dtype, scan_layers=scan_layers, split=target.split)


def _draft_config(config: ResolvedConfig, drafter: Model) -> ResolvedConfig:
    """The draft model's config. Its one pool mirrors the target's first, and one step decodes all draft tokens."""
    pool = dataclasses.replace(config.pools[0], specs=stored_in(drafter.cache_specs, config.kv_cache_dtype))
    if not all(same_pages(spec, pool.specs[0]) for spec in pool.specs):
        raise InvalidArgumentError("a draft model must have one shape of heads in all layers; use speculation='ngram'")
    if isinstance(pool.specs[0], LatentSpec) and pool.window is not None:
        raise InvalidArgumentError(
            "a draft model with latent attention cannot follow a target whose context slides; use speculation='ngram'"
        )
    # Draft tokens cannot change the output.
    config = dataclasses.replace(config, deterministic=False, max_loras=None, routes=None, hooks=None)
    return dataclasses.replace(config, pools=(pool,), speculation=None, decode_steps=config.lookahead)


def _token_bytes(model: Model, dtype: np.dtype) -> int:
    return sum(spec.values_per_token for spec in model.cache_specs if isinstance(spec, TokenSpec)) * dtype.itemsize
