"""Qwen2 and Qwen2.5: Llama with a bias on Q, K and V."""

import dataclasses

from mirjax.models.llama import read_shared
from mirjax.models.settings import ModelConfig, Settings


def read(settings: Settings) -> ModelConfig:
    require_full_attention(settings)
    return dataclasses.replace(read_shared(settings, context=32768), qkv_bias=True)


def require_full_attention(settings: Settings) -> None:
    """Published Qwen configs name a window but switch it off. One that is on must not be ignored."""
    windowed = settings.flag("use_sliding_window") and settings.values.get("sliding_window", 4096) is not None
    if kinds := settings.get("layer_types"):
        windowed = kinds != ["full_attention"] * settings.integer("num_hidden_layers")
    elif settings.get("max_window_layers", 28) != 0:
        windowed = windowed and settings.integer("max_window_layers", 28) < settings.integer("num_hidden_layers")
    name = "layer_types" if kinds else "use_sliding_window"
    settings.require(name, not windowed, "set to full attention in every layer, as window layers are not supported")
