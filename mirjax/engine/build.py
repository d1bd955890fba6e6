"""Fits a checkpoint and a config to a device: the dtype, the pools and the kernel. No weight is read for that."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mirjax.cache_spec import AttentionSpec, OwnSpec, RecurrentSpec
from mirjax.config import EngineConfig, ResolvedConfig
from mirjax.engine.deterministic import restrict
from mirjax.engine.own_attention import with_own_attention
from mirjax.errors import InvalidArgumentError
from mirjax.models import T5, Bert, Decoder, Model, ModelConfig, Settings, family_of, model_config
from mirjax.models.weight import make_native, quantize
from mirjax.pools import Kind
from mirjax.runtime import Placement
from mirjax.runtime.batch import buckets, history_length
from mirjax.runtime.device import free_host_bytes
from mirjax.sampling import Slots, check_processor
from mirjax_kernels import AttentionShape, Choice, choose_implementation

_ENCODED = Kind.FEATURES, Kind.CROSS


class Blueprint(NamedTuple):
    """An engine before its weights are loaded. Nothing in `config` is left at `auto`.

    `most_rows` is the largest encoding's. The bytes are one device's, and count the `draft` model's too.
    """

    config: ResolvedConfig
    model: Model
    kernel: Choice
    draft: "Blueprint | None" = None
    most_rows: int = 0
    weight_bytes: int = 0
    pool_bytes: int = 0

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
) -> Blueprint:
    """Raises `OutOfMemoryError` now for what would not fit later.

    `image_rows` is the most patches in one image, and `free` is a device's memory, if not what it says.
    """
    split, shape, free = placement.split, model_config(settings), placement.free_bytes() if free is None else free
    build = functools.partial(family_of(settings).build, split=split)
    widest = build(shape, jnp.dtype("float32"), scan_layers=True).weight_bytes
    stored = settings.get("dtype", settings.get("torch_dtype"))
    default = placement.default_dtype(stored, widest, free, overflows_float16=shape.overflows_float16)
    dtype = jnp.dtype(default if config.dtype == "auto" else config.dtype)
    # For XLA's matmul, a CPU would copy each layer out of its stack in every step.
    in_place = placement.platform != "cpu" or bool(placement.native)
    scan_layers = in_place if config.scan_layers is None else config.scan_layers
    model = build(shape, dtype, scan_layers=scan_layers)
    drafter = None if draft is None else _draft_model(draft, model, dtype, scan_layers)
    models = [each for each in (model, drafter) if each is not None]
    for each in models if placement.native else ():
        make_native(each)
    for each in models if config.quantization else ():
        quantize(each)
    weight_bytes = sum(each.weight_bytes for each in models)
    narrower = "set dtype='bfloat16', " * (dtype.itemsize > 2) + "set quantization='int8', " * (not config.quantization)
    placement.require(
        "the weights", weight_bytes, free, f"{narrower}use a smaller model, or raise tensor_parallel_size"
    )
    if isinstance(model, Bert):
        if config.speculation or config.context_overflow == "slide":
            raise InvalidArgumentError("an encoder generates nothing, so it takes no speculation and cannot slide")
        # Its pages hold nothing, so there are always enough.
        config = config.replace(num_pages=None)
    specs = model.cache_specs
    if not isinstance(config.attention, str):
        config, specs = with_own_attention(config, model, dtype)
    if config.deterministic:
        config = restrict(config, placement, recurrent=any(isinstance(s, RecurrentSpec) for s in model.cache_specs))
    sizes = {"tensor_parallel_size": split.tensor, "expert_parallel_size": split.experts}
    config = config.replace(dtype=dtype.name, scan_layers=scan_layers, data_parallel_size=split.replicas, **sizes)

    def resolve(pool_bytes: int) -> ResolvedConfig:
        return config.resolve(
            placement.platform,
            context=shape.context,
            token_bytes=_token_bytes(model, dtype),
            spare_bytes=pool_bytes,
            specs=specs,
            draft_bytes=0 if drafter is None else _token_bytes(drafter, dtype),
            whole_spans=isinstance(model, Bert),
        )

    ample = resolve(free)
    most_rows = ample.max_model_len if isinstance(model, T5) else 0
    most_rows = min(image_rows, ample.max_model_len * shape.vision.merged) if shape.vision else most_rows
    spare = free - weight_bytes - sum(_working_bytes(ample, each, most_rows) for each in models)
    fix = "lower max_num_seqs, max_num_batched_tokens or max_model_len" + ", or the size in image_options" * bool(
        image_rows
    )
    placement.require("a step", free - spare, free, fix)
    longest = sum(ample.width(pool) * pool.page_bytes for pool in ample.pools)
    # Pools that were sized by hand come on top of the default, which would leave attention nothing beside them.
    by_hand = ample.pools_of(*[Kind.RECURRENT] * bool(config.state_slots), *_ENCODED * bool(config.encoder_pages))
    given = sum(pool.pages * pool.page_bytes for pool in by_hand)
    resolved = resolve(given + placement.pool_bytes(max(spare - given, 0), longest))
    pool_bytes = _require_pools(resolved, placement, spare)

    if config.logits_processor is not None:
        history = Slots.shapes(1, history_length(resolved), shape.vocab_size).history
        check_processor(config.logits_processor, shape.vocab_size, history.shape[1])
    plan = _with_kernel(resolved, model, placement.device)
    own = None if drafter is None else _with_kernel(_draft_config(resolved, drafter), drafter, placement.device)
    return plan._replace(draft=own, most_rows=most_rows, weight_bytes=weight_bytes, pool_bytes=pool_bytes)


def _draft_model(settings: Settings, target: Model, dtype: np.dtype, scan_layers: bool) -> Decoder:
    shape, instead = model_config(settings), "use speculation='ngram'"
    if not isinstance(target, Decoder):
        raise InvalidArgumentError(f"only a decoder-only model takes a draft model; {instead}")
    if not isinstance(shape, ModelConfig) or any(layer.recurrence for layer in shape.layers):
        raise InvalidArgumentError(f"a draft model must be a decoder with attention in every layer; {instead}")
    if shape.vocab_size != target.config.vocab_size:
        raise InvalidArgumentError(
            f"the draft model has another vocabulary, of {shape.vocab_size} tokens against {target.config.vocab_size}; "
            f"use a smaller model of the same family, or {instead}"
        )
    build = family_of(settings).build
    assert issubclass(build, Decoder)
    return build(dataclasses.replace(shape, vision=None), dtype, scan_layers=scan_layers, split=target.split)


def _draft_config(config: ResolvedConfig, drafter: Decoder) -> ResolvedConfig:
    """Its one pool is shaped as the target's first, and a step of it decodes all of a request's drafts."""
    pool = dataclasses.replace(config.pools[0], specs=drafter.cache_specs)
    config = dataclasses.replace(config, deterministic=False)  # No guess can change an answer.
    return dataclasses.replace(config, pools=(pool,), speculation=None, decode_steps=config.lookahead)


def _token_bytes(model: Model, dtype: np.dtype) -> int:
    return sum(spec.values_per_token for spec in model.cache_specs if isinstance(spec, AttentionSpec)) * dtype.itemsize


def _working_bytes(config: ResolvedConfig, model: Model, most_rows: int) -> int:
    """The slots, and an estimate of a step's temporaries: a layer's activations, and the sampler's copies."""
    largest, shape = buckets(config)[-1], model.config
    activations = largest.tokens * shape.activation_width
    if isinstance(model, Bert):
        return 4 * activations
    shapes = Slots.shapes(config.max_num_seqs, history_length(config), shape.vocab_size)
    slots = sum(math.prod(each.shape) * each.dtype.itemsize for each in shapes)
    picks = max(largest.rows, config.check_tokens if config.speculation else 0)
    encoder = most_rows * (shape.vision or shape).activation_width
    if isinstance(own := config.pools[0].specs[0], OwnSpec):  # A decode has a few copies of one layer's states.
        slots += 3 * config.num_pages * max(group.layer_bytes for group in own.groups)
    return slots + 4 * max(activations + 8 * picks * shape.vocab_size, encoder)


def _require_pools(config: ResolvedConfig, placement: Placement, spare: int) -> int:
    pool_bytes = sum(pool.pages * pool.page_bytes for pool in config.pools)
    sized = [name for name in ("num_pages", "window_pages", "state_slots", "encoder_pages") if getattr(config, name)]
    pages = " and ".join(f"{getattr(config, name)} {name.removeprefix('num_').replace('_', ' ')}" for name in sized)
    placement.require(pages, pool_bytes, spare, f"lower {', '.join(sized)} or cache_bytes")
    host_bytes = sum(pool.host_pages * pool.page_bytes for pool in config.pools)
    host_free = spare - pool_bytes if placement.platform == "cpu" else free_host_bytes() // len(placement.local)
    placement.require("the host tier", host_bytes, host_free, "lower host_pages")
    return pool_bytes


def _with_kernel(config: ResolvedConfig, model: Model, device: jax.Device) -> Blueprint:
    if isinstance(own := config.pools[0].specs[0], OwnSpec):
        return Blueprint(config, model, Choice(own.name, "you gave it"))
    if isinstance(model, Bert):
        if config.attention not in ("auto", "xla"):
            raise InvalidArgumentError(f"{config.attention} has no attention for an encoder; use 'auto' or 'xla'")
        kernel = Choice("xla", "an encoder has no pages")
    else:
        try:
            shape = _attention_shape(config, model)
            kernel = choose_implementation(config.attention, shape, device=device, interpret=config.interpret)
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from error
    return Blueprint(dataclasses.replace(config, attention=kernel.name), model, kernel)


def _attention_shape(config: ResolvedConfig, model: Decoder | T5) -> AttentionShape:
    specs: list[Any] = [spec for pool in config.pools for spec in pool.specs]
    # Learned sinks come with windows, even where those are too wide to need a pool. A state needs read-only keys.
    options = any(isinstance(spec, RecurrentSpec) or getattr(spec, "window", None) for spec in (*specs, *config.pools))
    width = max(config.width(pool) for pool in config.pools if isinstance(pool.specs[0], AttentionSpec))
    sizes = specs[0].heads, specs[0].kv_heads, specs[0].head_dim, config.page_size
    rows = buckets(config)[-1].rows
    return AttentionShape(*sizes, jnp.dtype(config.dtype), rows, width, options, relative_bias=isinstance(model, T5))
