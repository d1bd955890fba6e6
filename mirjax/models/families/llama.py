"""Llama 2 and 3, and SmolLM2: RMSNorm, grouped-query attention with RoPE, and a SwiGLU MLP.

Those are the layers of the plain `Decoder` and `Block`. Other families also build on this file's readers.
"""

import dataclasses
from collections.abc import Callable

from mirjax.models.config import MOST_LAYERS, Layer, ModelConfig
from mirjax.models.layers.decoder import Decoder
from mirjax.models.layers.rope import read_rope, scaled_context
from mirjax.models.model import Family
from mirjax.models.settings import Settings

FULL, WINDOW = "full_attention", "sliding_attention"
DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


def read(settings: Settings) -> ModelConfig:
    """Reads the keys of a Llama config. A user's family may start from this."""
    bias = settings.flag("attention_bias")
    return dataclasses.replace(
        read_shared(settings), qkv_bias=bias, output_bias=bias, mlp_bias=settings.flag("mlp_bias")
    )


def read_published(settings: Settings) -> ModelConfig:
    """`read` with transformers' defaults for Llama. It refuses a sliding window.

    transformers applies a Llama's window to the KV cache but not to the mask, so prefill and decode would disagree.
    """
    config = read(settings.with_defaults(DEFAULTS))
    kinds, window = settings.get("layer_types"), settings.get("sliding_window")
    if window is not None and kinds != [FULL] * len(config.layers):
        wanted = "null in a Llama (for a window in every layer, set model_type to mistral)"
        settings.require("sliding_window", settings.integer("sliding_window") >= config.context, wanted)
    return config


def read_shared(settings: Settings, *, partial_rope: bool = False) -> ModelConfig:
    """Reads the keys that all decoder families share. Every layer gets full attention, and nothing has a bias."""
    width, heads = settings.integer("hidden_size"), settings.integer("num_attention_heads")
    kv_heads = settings.integer("num_key_value_heads", heads)
    head_dim = settings.integer("head_dim", width // heads)
    context, layers = settings.integer("max_position_embeddings", 2048), settings.integer("num_hidden_layers")
    settings.require("num_hidden_layers", layers <= MOST_LAYERS, f"at most {MOST_LAYERS}")
    settings.require("num_key_value_heads", heads % kv_heads == 0, f"a divisor of the {heads} attention heads")
    settings.require("head_dim", head_dim % 2 == 0, "even")
    settings.require("hidden_act", settings.get("hidden_act", "silu") in ("silu", "swish"), "silu")
    return ModelConfig(
        vocab_size=settings.integer("vocab_size"),
        width=width,
        mlp_width=settings.integer("intermediate_size"),
        layers=(Layer(read_rope(settings, head_dim, context, partial=partial_rope)),) * layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=scaled_context(settings, context),
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        tied_head=settings.flag("tie_word_embeddings"),
        attention_scale=head_dim**-0.5,
    )


def with_windows(config: ModelConfig, settings: Settings, by_default: Callable[[int], bool]) -> ModelConfig:
    """Gives `sliding_window` to the layers that `layer_types` names, or else to those that `by_default` picks."""
    kinds = layer_types(settings, len(config.layers), WINDOW, by_default)
    layers = (
        dataclasses.replace(layer, window=settings.integer("sliding_window")) if kind == WINDOW else layer
        for layer, kind in zip(config.layers, kinds, strict=True)
    )
    return dataclasses.replace(config, layers=tuple(layers))


def layer_types(settings: Settings, count: int, other: str, by_default: Callable[[int], bool]) -> list[str]:
    """Reads `layer_types`, in which a layer has full attention or the family's `other` type."""
    kinds = settings.get("layer_types", [other if by_default(number) else FULL for number in range(count)])
    valid = isinstance(kinds, list) and len(kinds) == count and all(kind in (FULL, other) for kind in kinds)
    settings.require("layer_types", valid, f"a list with {FULL} or {other} for each of the {count} layers")
    return kinds


ARCHITECTURES = {"LlamaForCausalLM": Family(read_published, Decoder)}
