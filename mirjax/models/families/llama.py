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
    """`read` with transformers' defaults for Llama."""
    advice = " (for a window in every layer, set model_type to mistral)"
    return without_windows(read(settings.with_defaults(DEFAULTS)), settings, f"a Llama{advice}")


def read_layer_count(settings: Settings, name: str = "num_hidden_layers") -> int:
    layers = settings.integer(name)
    settings.require(name, layers <= MOST_LAYERS, f"at most {MOST_LAYERS}")
    return layers


def read_shared(settings: Settings, *, partial_rope: bool = False) -> ModelConfig:
    """Reads the keys that all decoder families share. Every layer gets full attention, and nothing has a bias."""
    width, heads = settings.integer("hidden_size"), settings.integer("num_attention_heads")
    kv_heads = settings.integer("num_key_value_heads", heads)
    head_dim = settings.integer("head_dim", width // heads)
    context, layers = settings.integer("max_position_embeddings", 2048), read_layer_count(settings)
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


def with_one_window(config: ModelConfig, settings: Settings) -> ModelConfig:
    """Gives `sliding_window` to every layer unless it is null, in a family whose masks ignore `layer_types`."""
    on = settings.get("sliding_window") is not None
    config = with_windows(config, settings, lambda _: on)
    uniform = all(bool(layer.window) == on for layer in config.layers)
    settings.require("layer_types", uniform, "absent, since sliding_window decides for every layer")
    if on and settings.integer("sliding_window") >= config.context:
        # That is how Phi-3.5 says that it has no window. Kept as one, it would outreach a sliding context.
        return dataclasses.replace(
            config, layers=tuple(dataclasses.replace(each, window=None) for each in config.layers)
        )
    return config


def without_windows(config: ModelConfig, settings: Settings, family: str = "this family") -> ModelConfig:
    """Refuses a sliding window in a family that has none.

    transformers would apply it to the KV cache but not to the mask, so prefill and decode would disagree.
    """
    kinds, window = settings.get("layer_types"), settings.get("sliding_window")
    if window is not None and kinds != [FULL] * len(config.layers):
        settings.require("sliding_window", settings.integer("sliding_window") >= config.context, f"null in {family}")
    return config


def rope_by_layer_type(settings: Settings, full_theta: float, window_theta: float) -> tuple[Settings, Settings]:
    """The RoPE settings of the full layers and of the window layers. The older `rope_scaling` is only for the first."""
    kinds = settings.section("rope_parameters")
    settings.require("rope_parameters", kinds.values.keys() <= {FULL, WINDOW}, f"split into {FULL} and {WINDOW}")
    scaling = settings.section("rope_scaling").values
    # In these families transformers ignores `truncate`, a top-level original context, and `type` in `rope_scaling`.
    full = {**kinds.section(FULL).values, **scaling, "truncate": True}
    if "type" in scaling and not kinds.values:
        full.setdefault("rope_type", "default")
    local = {**kinds.section(WINDOW).values, "truncate": True}
    settings = settings.replace(rope_scaling=None, original_max_position_embeddings=None)
    return (
        settings.replace(rope_parameters=full, rope_theta=full_theta),
        settings.replace(rope_parameters=local, rope_theta=window_theta),
    )


def with_window_rope(config: ModelConfig, settings: Settings) -> ModelConfig:
    """Gives the window layers the RoPE that these settings describe."""
    rope = read_rope(settings, config.head_dim, settings.integer("max_position_embeddings"))
    layers = (dataclasses.replace(layer, rope=rope) if layer.window else layer for layer in config.layers)
    return dataclasses.replace(config, layers=tuple(layers))


def layer_types(settings: Settings, count: int, other: str, by_default: Callable[[int], bool]) -> list[str]:
    """Reads `layer_types`, in which a layer has full attention or the family's `other` type."""
    kinds = settings.get("layer_types", [other if by_default(number) else FULL for number in range(count)])
    valid = isinstance(kinds, list) and len(kinds) == count and all(kind in (FULL, other) for kind in kinds)
    settings.require("layer_types", valid, f"a list with {FULL} or {other} for each of the {count} layers")
    return kinds


ARCHITECTURES = {"LlamaForCausalLM": Family(read_published, Decoder)}
