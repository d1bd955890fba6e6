"""Qwen3-MoE: Qwen3 with experts in some layers or all. A window, if it is on, is in every layer."""

import dataclasses

from mirjax.models.families.llama import read_shared, with_windows
from mirjax.models.families.qwen2 import DEFAULTS, has_window
from mirjax.models.settings import Experts, ModelConfig, Settings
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
    return dataclasses.replace(shared, qkv_bias=bias, output_bias=bias, qk_norm=True)


def with_experts(config: ModelConfig, settings: Settings, experts: Experts) -> ModelConfig:
    """Gives them to the layers that the config does not keep dense."""
    step, dense = settings.integer("decoder_sparse_step", 1), settings.get("mlp_only_layers", [])
    settings.require("mlp_only_layers", isinstance(dense, list) and all(map(is_integer, dense)), "a list of integers")
    layers = tuple(
        layer if number in dense or (number + 1) % step else dataclasses.replace(layer, experts=experts)
        for number, layer in enumerate(config.layers)
    )
    return dataclasses.replace(config, layers=layers)
