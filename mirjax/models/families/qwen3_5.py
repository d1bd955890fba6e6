"""Qwen3.5, dense or with experts: Qwen3-Next's layers, an image encoder, and RoPE on time, rows and columns."""

import dataclasses
import math

from mirjax.models.families.qwen3_next import read_experts, read_hybrid
from mirjax.models.layers.rope import read_rope, rope_settings
from mirjax.models.settings import MOST_LAYERS, ModelConfig, Rope, Settings, VisionConfig
from mirjax.types.values import is_integer

_DENSE = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "num_key_value_heads": 4}
_SPARSE = {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
_VISION_ALIASES = {"num_attention_heads": "num_heads", "num_hidden_layers": "depth"}


def read(outer: Settings, *, experts: bool, images: bool) -> ModelConfig:
    settings = outer.text_model.with_defaults({"vocab_size": 248320} | (_SPARSE if experts else _DENSE))
    mixture = read_experts(settings, count=256, chosen=8, renormalize=True) if experts else None
    if mixture:
        settings = settings.replace(intermediate_size=mixture.shared_width)
    shared = read_hybrid(settings, interleaved=False)
    rope = _with_axes(shared.layers[0].rope, rope_settings(settings))
    return dataclasses.replace(
        shared,
        layers=tuple(dataclasses.replace(layer, rope=rope, experts=mixture) for layer in shared.layers),
        tied_head=outer.flag("tie_word_embeddings"),
        vision=_read_vision(outer, shared) if images and outer.get("vision_config") is not None else None,
    )


def _with_axes(rope: Rope, settings: Settings) -> Rope:
    """Pairs take the three axes in turn, until rows and columns have had their counts. Time has the rest."""
    counts = settings.get("mrope_section", [11, 11, 10])
    valid = isinstance(counts, list) and len(counts) == 3 and all(is_integer(n) and n >= 0 for n in counts)
    settings.require("mrope_section", valid, "a list of three counts")
    settings.require("mrope_interleaved", settings.flag("mrope_interleaved", True), "true")
    axes = (pair % 3 if pair // 3 < counts[pair % 3] else 0 for pair in range(len(rope.frequencies)))
    return dataclasses.replace(rope, axes=tuple(axes))


def _read_vision(outer: Settings, text: ModelConfig) -> VisionConfig:
    settings = outer.section("vision_config").with_aliases(_VISION_ALIASES)
    width, heads = settings.integer("hidden_size", 1152), settings.integer("num_heads", 16)
    layers, patch = settings.integer("depth", 27), settings.integer("patch_size", 16)
    side = math.isqrt(positions := settings.integer("num_position_embeddings", 2304))
    settings.require("depth", layers <= MOST_LAYERS, f"at most {MOST_LAYERS}")
    settings.require("num_heads", width % (4 * heads) == 0, "such that a head's width is a multiple of 4")
    settings.require("head_dim", settings.get("head_dim", width // heads) == width // heads, f"{width // heads}")
    settings.require("num_position_embeddings", side**2 == positions, "a square")
    settings.require("in_channels", settings.integer("in_channels", 3) == 3, "3")
    settings.require("out_hidden_size", settings.integer("out_hidden_size", 3584) == text.width, f"{text.width}")
    settings.require("deepstack_visual_indexes", not settings.get("deepstack_visual_indexes"), "empty")
    settings.choice("hidden_act", "gelu_pytorch_tanh")
    rope = rope_settings(settings)
    rope.choice("type" if rope.get("rope_type") is None else "rope_type", "axial", "default")
    return VisionConfig(
        image_token=outer.token("image_token_id", 248056, text.vocab_size),
        width=width,
        mlp_width=settings.integer("intermediate_size", 4304),
        layers=layers,
        heads=heads,
        norm_epsilon=1e-6,
        patch_shape=(3, settings.integer("temporal_patch_size", 2), patch, patch),
        merge=settings.integer("spatial_merge_size", 2),
        side=side,
        rope=read_rope(Settings({"rope_theta": rope.number("rope_theta")}), width // heads // 2, text.context),
    )
