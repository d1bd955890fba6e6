"""Qwen2 and Qwen2.5: Llama's layers, with a bias on Q, K and V, and an optional sliding window in the later layers."""

import dataclasses

from mirjax.models.config import ModelConfig
from mirjax.models.families.llama import read_shared, with_windows
from mirjax.models.layers.decoder import Decoder
from mirjax.models.model import Family
from mirjax.models.settings import Settings

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


def read(settings: Settings) -> ModelConfig:
    return dataclasses.replace(read_windowed(settings.with_defaults(DEFAULTS)), qkv_bias=True)


def read_windowed(settings: Settings) -> ModelConfig:
    """With `use_sliding_window`, the layers from `max_window_layers` on have a sliding window."""
    on = has_window(settings)
    config = with_windows(
        read_shared(settings), settings, lambda number: on and number >= settings.count("max_window_layers", 28)
    )
    agreed = settings.flag("use_sliding_window") or not any(layer.window for layer in config.layers)
    settings.require("use_sliding_window", agreed, "true, since layer_types has window layers")
    return config


def has_window(settings: Settings) -> bool:
    return settings.flag("use_sliding_window") and settings.get("sliding_window") is not None


ARCHITECTURES = {"Qwen2ForCausalLM": Family(read, Decoder)}
