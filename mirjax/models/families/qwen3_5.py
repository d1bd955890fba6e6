"""Qwen3.5, dense or with experts: Qwen3-Next's layers, an image encoder, and multimodal RoPE."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from mirjax.models.axes import Axis
from mirjax.models.config import MOST_LAYERS, ModelConfig, Rope, VisionConfig
from mirjax.models.families.qwen3_next import Qwen3Next, read_experts, read_hybrid
from mirjax.models.layers.core import Hidden, Linear
from mirjax.models.layers.rope import Rotation, read_rope, rope_settings, rotation
from mirjax.models.layers.vision import ImageEncoder, PatchGrid, VisionNames, nest_text_model
from mirjax.models.model import Family
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope
from mirjax.types.values import is_integer

_DENSE = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "num_key_value_heads": 4}
_SPARSE = {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
_VISION_ALIASES = {"num_attention_heads": "num_heads", "num_hidden_layers": "depth"}
_NAMES = VisionNames(
    patches="patch_embed.proj",
    positions="pos_embed",
    layers="blocks",
    norm="norm",
    final_norm="merger.norm",
    qkv=("attn.qkv",),
    output="attn.proj",
    mlp="mlp.linear_fc",
)


def read(outer: Settings, *, experts: bool, images: bool) -> ModelConfig:
    settings = outer.text_model.with_defaults({"vocab_size": 248320} | (_SPARSE if experts else _DENSE))
    mixture = read_experts(settings, count=256, chosen=8, renormalize=True) if experts else None
    if mixture:
        settings = settings.replace(intermediate_size=mixture.shared_width)
    shared = read_hybrid(settings, interleaved=False)
    assert shared.layers[0].rope is not None
    rope = _with_axes(shared.layers[0].rope, rope_settings(settings))
    return dataclasses.replace(
        shared,
        layers=tuple(dataclasses.replace(layer, rope=rope, experts=mixture) for layer in shared.layers),
        tied_head=outer.flag("tie_word_embeddings"),
        vision=_read_vision(outer, shared) if images and outer.get("vision_config") is not None else None,
    )


def _with_axes(rope: Rope, settings: Settings) -> Rope:
    """Interleaved M-RoPE: pairs cycle through time, row and column up to `mrope_section`. The rest read time."""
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


class GridEncoder(ImageEncoder):
    """Reads a whole image of any size, with 2D RoPE and position embeddings that are interpolated bilinearly."""

    def __init__(self, scope: Scope, config: VisionConfig, outputs: int) -> None:
        scope, width = scope / "model.visual", config.merged * config.width
        super().__init__(scope, config, _NAMES)
        self.up = Linear(scope, width, {"merger.linear_fc1": Axis("mlp", width)}, bias=True)
        self.down = Linear(scope, Axis("mlp", width), {"merger.linear_fc2": outputs}, bias=True)

    def embed_positions(self, grid: PatchGrid) -> tuple[Hidden, Rotation]:
        side, rope, (place, size) = self.config.side, self.config.rope, jnp.split(grid.T, 2)
        assert rope is not None
        exact = place * (side - 1) / jnp.maximum(size - 1, 1)
        below = exact.astype(jnp.int32)
        # Both are [neighbour, axis, patch].
        nearest = jnp.stack([below, jnp.minimum(below + 1, side - 1)])
        weights = jnp.stack([1 - (exact - below), exact - below])
        corners = self.table[...][nearest[:, None, 0] * side + nearest[None, :, 1]]
        learned = (corners * (weights[:, None, 0] * weights[None, :, 1])[..., None]).sum((0, 1))
        cos, sin = (
            jnp.concatenate(halves, -1) for halves in zip(*(rotation(rope, axis) for axis in place), strict=True)
        )
        return learned, (cos, sin)

    def to_text_width(self, x: Hidden) -> Hidden:
        return self.down(jax.nn.gelu(self.up(x), approximate=False))


class Qwen35(Qwen3Next):
    """Qwen3-Next's blocks and final norm, and a `GridEncoder` if the config has one."""

    def setup(self, scope: Scope) -> None:
        super().setup(scope)
        if self.config.vision:
            self.encoder = GridEncoder(scope, self.config.vision, self.config.width)

    def public_name(self, name: str) -> str:
        return nest_text_model(name, "language_model") if self.config.vision else name


ARCHITECTURES = {
    "Qwen3_5ForCausalLM": Family(functools.partial(read, experts=False, images=False), Qwen35),
    "Qwen3_5MoeForCausalLM": Family(functools.partial(read, experts=True, images=False), Qwen35),
    "Qwen3_5ForConditionalGeneration": Family(functools.partial(read, experts=False, images=True), Qwen35),
    "Qwen3_5MoeForConditionalGeneration": Family(functools.partial(read, experts=True, images=True), Qwen35),
}
