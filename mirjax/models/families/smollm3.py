"""SmolLM3: Llama's layers, with no RoPE in every fourth. With `use_sliding_window`, those have a window."""

import dataclasses

from mirjax.models.config import ModelConfig
from mirjax.models.families import llama
from mirjax.models.families.qwen2 import has_window
from mirjax.models.layers.decoder import Decoder
from mirjax.models.model import Family
from mirjax.models.settings import Settings

_DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def read(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(_DEFAULTS)
    config, period = llama.read(settings), settings.integer("no_rope_layer_interval", 4)
    # Despite its name, the list has a 1 for each layer that has RoPE.
    count = len(config.layers)
    rotates = settings.get("no_rope_layers", [(number + 1) % period > 0 for number in range(count)])
    valid = isinstance(rotates, list) and len(rotates) >= count and all(value in (0, 1) for value in rotates)
    settings.require("no_rope_layers", valid, f"a list with 0 or 1 for each of the {count} layers")

    windows = has_window(settings)
    config = llama.with_windows(config, settings, lambda number: windows and not rotates[number])
    agreed = windows or not any(layer.window for layer in config.layers)
    settings.require("use_sliding_window", agreed, "true, since layer_types has window layers")
    layers = (layer if rotates[n] else dataclasses.replace(layer, rope=None) for n, layer in enumerate(config.layers))
    return dataclasses.replace(config, layers=tuple(layers))


ARCHITECTURES = {"SmolLM3ForCausalLM": Family(read, Decoder)}
