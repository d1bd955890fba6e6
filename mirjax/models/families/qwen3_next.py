"""Qwen3-Next: three Gated DeltaNet layers to each layer of gated attention, and experts with a shared one."""

import dataclasses

from mirjax.kv_cache.specs import RecurrentSpec
from mirjax.models.families.llama import FULL, layer_types, read_shared
from mirjax.models.families.qwen3_moe import with_experts
from mirjax.models.settings import Experts, ModelConfig, Recurrence, Settings

_LINEAR = "linear_attention"
_SHARED_DEFAULTS = {
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
}
_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_key_value_heads": 2,
}


def read(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(_DEFAULTS)
    experts = read_experts(settings, count=512, chosen=10, renormalize=settings.flag("norm_topk_prob", True))
    return with_experts(read_hybrid(settings, interleaved=True), settings, experts)


def read_hybrid(settings: Settings, *, interleaved: bool) -> ModelConfig:
    """All but the experts."""
    settings = settings.with_defaults(_SHARED_DEFAULTS)
    shared, bias = read_shared(settings, partial_rope=True), settings.flag("attention_bias")
    spec = RecurrentSpec(
        layers=1,
        key_heads=settings.integer("linear_num_key_heads", 16),
        value_heads=settings.integer("linear_num_value_heads", 32),
        key_dim=settings.integer("linear_key_head_dim", 128),
        value_dim=settings.integer("linear_value_head_dim", 128),
        taps=settings.integer("linear_conv_kernel_dim", 4),
    )
    divides = spec.value_heads % spec.key_heads == 0
    settings.require("linear_num_key_heads", divides, f"a divisor of the {spec.value_heads} value heads")
    settings.require("linear_conv_kernel_dim", spec.taps > 1, "at least 2")

    period = settings.integer("full_attention_interval", 4)
    kinds = layer_types(settings, len(shared.layers), _LINEAR, lambda number: (number + 1) % period > 0)
    settings.require("layer_types", FULL in kinds, f"a list with at least one {FULL} layer")
    layers = tuple(
        dataclasses.replace(layer, recurrence=Recurrence(spec, interleaved)) if kind == _LINEAR else layer
        for layer, kind in zip(shared.layers, kinds, strict=True)
    )
    return dataclasses.replace(
        shared, layers=layers, norm_offset=1.0, qkv_bias=bias, output_bias=bias, qk_norm=True, gated_attention=True
    )


def read_experts(settings: Settings, *, count: int, chosen: int, renormalize: bool) -> Experts:
    return Experts.read(
        settings,
        count=count,
        chosen=chosen,
        width=settings.integer("moe_intermediate_size", 512),
        shared_width=settings.integer("shared_expert_intermediate_size", 512),
        renormalize=renormalize,
    )
