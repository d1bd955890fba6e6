"""Divides a device's memory among the weights, a step and the pools, and sizes the defaults to fit."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from mirjax.config import EngineConfig, ResolvedConfig, Trait, fields_with
from mirjax.engine.backends import attention_shapes
from mirjax.kv_cache.pool_spec import size_fields
from mirjax.kv_cache.specs import OwnSpec
from mirjax.models import Model, weights_of
from mirjax.models.matmul_backend import kernel_shapes
from mirjax.models.weight import Matmul, array_bytes
from mirjax.runtime import Placement
from mirjax.runtime.batch import buckets, history_length, max_positions
from mirjax.runtime.host_memory import free_host_bytes
from mirjax.runtime.lora_layout import LoraLayout
from mirjax.sampling import Slots
from mirjax_kernels.attention.selection import ATTENTION
from mirjax_kernels.quantized.xla import written_bytes

# The float32 arrays of the logits' size in a step: the sampler's, and the results of two steps in flight.
_LOGITS_COPIES = 6
# On an accelerator, for the buffers of kernels and libraries, such as the keys that `xla` attention gathers.
_KERNEL_BYTES = 2**27
# A default `max_num_seqs` goes below this only if a step would not fit at all.
_FEW_SEQS = 8
_USEFUL_TOKENS = 4096
# Fills in a config's sizes, given the bytes for the pools.
Resolve = Callable[[EngineConfig, int], ResolvedConfig]


class MemoryPlan(NamedTuple):
    """The bytes on one device, including the draft model's. The rest of the `budget` allows for fragmentation.

    Attributes:
        slots: The sampler's history and bias for each running request.
        step: The temporaries and results of the largest step.
        autotuning: While XLA compiles for a GPU, it times each matmul on a copy of its operands.
        loras: The adapters' slots, if `max_loras` reserves them.
    """

    budget: int
    weights: int
    slots: int
    step: int
    autotuning: int
    loras: int = 0
    pools: int = 0

    @property
    def spare(self) -> int:
        """The bytes left for the KV cache's pools."""
        return self.budget - self.weights - self.slots - self.step - self.autotuning - self.loras


def plan_memory(
    config: EngineConfig, resolve: Resolve, models: Sequence[Model], placement: Placement, budget: int, image_rows: int
) -> tuple[ResolvedConfig, MemoryPlan]:
    """Sizes the config to fit `budget`, or raises `OutOfMemoryError`. `models` are the target and any draft model."""
    weights = sum(model.weight_bytes for model in models)
    placement.require("the weights", weights, budget)
    autotuning = max(map(largest_weight_bytes, models)) if placement.platform == "gpu" else 0
    default_seqs, default_pool = config.max_num_seqs is None, not (config.num_pages or config.cache_bytes)
    # A page count from the user assumes the default page size, so that size must not change.
    default_pages = not (config.page_size or config.num_pages or config.window_pages or config.host_pages)

    def fit(config: EngineConfig) -> tuple[ResolvedConfig, MemoryPlan]:
        ample = resolve(config, budget)
        rows = most_encoder_rows(ample, models[0], image_rows)
        slots = sum(slots_bytes(ample, model) for model in models)
        loras = LoraLayout.of(ample, models[0]).bytes if config.max_loras else 0
        step = sum(_step_bytes(ample, model, rows) for model in models)
        plan = MemoryPlan(budget, weights, slots, step, autotuning, loras)
        seqs = ample.max_num_seqs
        if not default_pool:
            wanted = ample.pool_bytes
        else:
            # The pools need at least as much as the per-request buffers, or that many requests could not run.
            wanted = slots + _logits_bytes(ample, models[0]) if seqs > _FEW_SEQS else 0
        if default_seqs and seqs > 1 and plan.spare < wanted:
            return fit(config.replace(max_num_seqs=seqs // 2))
        placement.require("a step", budget - plan.spare, budget)
        resolved = _with_pools(config, ample, resolve, placement, plan.spare)
        if default_seqs and seqs > _FEW_SEQS and is_cramped(config, resolved):
            return fit(config.replace(max_num_seqs=seqs // 2))
        if placement.platform == "tpu" and not _table_fits(resolved, models[0]):
            if default_pages and resolved.page_size < max(ATTENTION.backend("pallas_tpu").PAGE_SIZES):
                return fit(config.replace(page_size=2 * resolved.page_size))
            if default_seqs and seqs > _FEW_SEQS:
                return fit(config.replace(max_num_seqs=seqs // 2))
        return resolved, plan._replace(pools=_require_pools(resolved, placement, plan.spare))

    return fit(config)


def is_cramped(asked: EngineConfig, config: ResolvedConfig) -> bool:
    """Whether memory leaves an accelerator's default pool too small for one request of an ordinary length."""
    by_default = config.platform != "cpu" and not (asked.num_pages or asked.cache_bytes or asked.window_pages)
    return by_default and max_positions(config) < min(config.max_model_len, _USEFUL_TOKENS)


def most_encoder_rows(config: ResolvedConfig, model: Model, image_rows: int) -> int:
    """The rows of the largest encoding: an image's patches, or a source's tokens."""
    if vision := model.config.vision:
        return min(image_rows, config.max_model_len * vision.merged)
    return config.max_model_len if model.abilities.encoder_decoder else 0


def largest_weight_bytes(model: Model) -> int:
    """The bytes of the largest weight on one device. With `scan_layers` that is a whole stack, the matmul's operand."""
    return max(array_bytes(model))


def slots_bytes(config: ResolvedConfig, model: Model) -> int:
    if model.abilities.encoder_only:
        return 0
    return sum(map(_bytes, Slots.shapes(config.max_num_seqs, history_length(config), model.config.vocab_size)))


def _logits_bytes(config: ResolvedConfig, model: Model) -> int:
    if model.abilities.encoder_only:
        return 0
    picks = max(buckets(config)[-1].rows, config.check_tokens if config.speculation else 0)
    return 4 * _LOGITS_COPIES * picks * model.config.vocab_size


def _step_bytes(config: ResolvedConfig, model: Model, encoder_rows: int) -> int:
    """An upper bound on a step's temporary memory: a layer's activations and the sampler's arrays, or an encoder's."""
    largest, shape = buckets(config)[-1], model.config
    # Replicas that share experts run each other's tokens, and a matmul in integers has two rows for a token.
    integer = any(weight.layout.matmul is Matmul.INTEGER for weight in weights_of(model))
    activations = 4 * largest.tokens * model.activation_width * model.split.peers * (2 if integer else 1)
    if model.abilities.encoder_only:
        return activations
    step = activations + _logits_bytes(config, model) + (0 if config.platform == "cpu" else _KERNEL_BYTES)
    # This is planned before the back end is chosen, and `xla` writes out a chunk of one weight at a time.
    step += max((written_bytes(matrix) for matrix in kernel_shapes(model)), default=0)
    if isinstance(spec := config.pools[0].specs[0], OwnSpec):  # A decode has a few copies of one layer's states.
        step += 3 * config.num_pages * max(group.layer_bytes for group in spec.groups)
    return max(step, 4 * encoder_rows * (shape.vision or shape).activation_width)


def _with_pools(
    config: EngineConfig, ample: ResolvedConfig, resolve: Resolve, placement: Placement, spare: int
) -> ResolvedConfig:
    """Sizes the pools for `spare` bytes. `ample` is the config as resolved with the whole budget for its pools."""
    longest = sum(ample.width(pool) * pool.page_bytes for pool in ample.pools)
    # Pools that the user sized are added on top of the default size, or they could leave nothing for attention.
    sized = zip(size_fields(ample.pools), ample.pools, strict=True)
    by_hand = [pool for field, pool in sized if field in ("state_slots", "encoder_pages") and getattr(config, field)]
    given = sum(pool.pages * pool.page_bytes for pool in by_hand)
    return resolve(config, given + placement.pool_bytes(max(spare - given, 0), longest))


def _table_fits(config: ResolvedConfig, model: Model) -> bool:
    """Whether the block tables fit in a TPU's scalar memory, if its kernel is to read them there."""
    if config.attention not in ("auto", "pallas_tpu") or model.abilities.encoder_only:
        return True
    for shape in attention_shapes(config, model):
        kernel = ATTENTION.backend("pallas_tpu")
        usable = not kernel.unsupported_shape(dataclasses.replace(shape, requests=1, max_pages=1), interpret=False)
        if usable and not kernel.table_fits(shape.requests, shape.max_pages):
            return False
    return True


def _require_pools(config: ResolvedConfig, placement: Placement, spare: int) -> int:
    pool_bytes = config.pool_bytes
    sized = [name for name in fields_with(Trait.POOL_PAGES) if getattr(config, name)]
    pages = " and ".join(f"{getattr(config, name)} {name.removeprefix('num_').replace('_', ' ')}" for name in sized)
    placement.require(pages, pool_bytes, spare)
    host_bytes = sum(pool.host_pages * pool.page_bytes for pool in config.pools)
    host_free = spare - pool_bytes if placement.platform == "cpu" else free_host_bytes() // len(placement.local)
    placement.require("the host tier", host_bytes, host_free)
    return pool_bytes


def _bytes(array: jax.Array | jax.ShapeDtypeStruct) -> int:
    return math.prod(array.shape) * array.dtype.itemsize
