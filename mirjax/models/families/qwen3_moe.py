"""Qwen3-MoE: Qwen3 with experts in some or all layers. A sliding window, if it is on, is in every layer."""

import dataclasses

from mirjax.models.config import Experts, Layer, ModelConfig
from mirjax.models.families.llama import read_shared, with_windows
from mirjax.models.families.qwen2 import DEFAULTS, has_window
from mirjax.models.layers.attention import QKNormAttention
from mirjax.models.layers.core import GatedMLP, RMSNorm
from mirjax.models.layers.decoder import Block, Decoder
from mirjax.models.layers.experts import GatedExperts
from mirjax.models.model import Family
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope
from mirjax.types.values import is_integer

_DEFAULTS = DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
}


def read(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(_DEFAULTS).with_aliases({"num_local_experts": "num_experts"})
    on, bias = has_window(settings), settings.flag("attention_bias")
    shared = with_windows(read_shared(settings), settings, lambda _: on)
    uniform = all(bool(layer.window) == on for layer in shared.layers)
    settings.require("layer_types", uniform, "absent, since use_sliding_window decides for every layer")

    experts = Experts.read(
        settings,
        chosen=8,
        width=settings.integer("moe_intermediate_size", 768),
        renormalize=settings.flag("norm_topk_prob"),
    )
    shared = with_experts(shared, settings, experts)
    return dataclasses.replace(shared, qkv_bias=bias, output_bias=bias)


def with_experts(config: ModelConfig, settings: Settings, experts: Experts) -> ModelConfig:
    """Gives `experts` to the layers that `decoder_sparse_step` and `mlp_only_layers` do not keep dense."""
    step, dense = settings.integer("decoder_sparse_step", 1), settings.get("mlp_only_layers", [])
    settings.require("mlp_only_layers", isinstance(dense, list) and all(map(is_integer, dense)), "a list of integers")
    layers = tuple(
        layer if number in dense or (number + 1) % step else dataclasses.replace(layer, experts=experts)
        for number, layer in enumerate(config.layers)
    )
    return dataclasses.replace(config, layers=layers)


class Qwen3MoeBlock(Block):
    """Attention with QK-norm, and SwiGLU experts or a dense MLP."""

    def __init__(self, scope: Scope, config: ModelConfig, layer: Layer) -> None:
        self.attention_norm = RMSNorm(scope / "input_layernorm", config.width, config)
        self.attention = QKNormAttention(scope / "self_attn", config, layer.window)
        self.mlp_norm = RMSNorm(scope / "post_attention_layernorm", config.width, config)
        if layer.experts:
            self.mlp = GatedExperts(scope / "mlp", config.width, layer.experts)
        else:
            self.mlp = GatedMLP(scope / "mlp", config, config.mlp_width)


class Qwen3Moe(Decoder):
    block = Qwen3MoeBlock


ARCHITECTURES = {"Qwen3MoeForCausalLM": Family(read, Qwen3Moe)}
