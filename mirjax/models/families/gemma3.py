"""Gemma 3's text model: five sliding-window layers to one of full attention, a RoPE for each, and sandwich norms."""

import dataclasses
import functools

import jax

from mirjax.models.config import Layer, ModelConfig
from mirjax.models.families.llama import FULL, WINDOW, read_shared, with_windows
from mirjax.models.layers.bidirectional import bidirectional
from mirjax.models.layers.core import GatedMLP, Hidden, Memory, Place, QKNormAttention, ZeroCenteredRMSNorm, geglu
from mirjax.models.layers.decoder import Block, Decoder
from mirjax.models.layers.rope import read_rope
from mirjax.models.model import Family
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope

# A multimodal checkpoint's `text_config` states only what differs from these.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_GELU = "gelu_pytorch_tanh"


def read(outer: Settings) -> ModelConfig:
    settings = outer.text_model.with_defaults(_DEFAULTS)
    settings.require("hidden_activation", settings.get("hidden_activation", _GELU) == _GELU, _GELU)
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        settings.require(name, settings.get(name) is None, "null, as in every published Gemma 3")

    full, local = _rope_settings(settings)
    period, bias = settings.integer("sliding_window_pattern", 6), settings.flag("attention_bias")
    # Gemma 3 does not use `hidden_act`, which some of its configs still carry.
    shared = with_windows(
        read_shared(full.replace(hidden_act=None)), settings, lambda number: (number + 1) % period > 0
    )
    rope = read_rope(local, shared.head_dim, settings.integer("max_position_embeddings"))
    config = dataclasses.replace(
        shared,
        layers=tuple(dataclasses.replace(layer, rope=rope) if layer.window else layer for layer in shared.layers),
        tied_head=outer.flag("tie_word_embeddings", True),
        attention_scale=settings.number("query_pre_attn_scalar", 256) ** -0.5,
        embedding_scale=shared.width**0.5,
        qkv_bias=bias,
        output_bias=bias,
        overflows_float16=True,
    )
    if not settings.flag("use_bidirectional_attention"):
        return config
    # In either of these cases transformers' mask and its attention kernel disagree.
    settings.require("use_bidirectional_attention", outer.text_model is outer, "false in a multimodal Gemma 3")
    settings.require("is_causal", not settings.flag("is_causal"), "false with use_bidirectional_attention")
    # Here `sliding_window` counts both sides.
    layers = (
        layer if layer.window is None else dataclasses.replace(layer, window=layer.window // 2)
        for layer in config.layers
    )
    return bidirectional(dataclasses.replace(config, layers=tuple(layers)))


def _rope_settings(settings: Settings) -> tuple[Settings, Settings]:
    """The RoPE settings of the full layers and of the window layers. The older `rope_scaling` is only for the first."""
    kinds = settings.section("rope_parameters")
    settings.require("rope_parameters", kinds.values.keys() <= {FULL, WINDOW}, f"split into {FULL} and {WINDOW}")
    scaling = settings.section("rope_scaling").values
    # For this family transformers ignores `truncate`, a top-level original context, and `type` in `rope_scaling`.
    full = {**kinds.section(FULL).values, **scaling, "truncate": True}
    if "type" in scaling and not kinds.values:
        full.setdefault("rope_type", "default")
    local = {**kinds.section(WINDOW).values, "truncate": True}
    settings = settings.replace(rope_scaling=None, original_max_position_embeddings=None)
    return (
        settings.replace(rope_parameters=full, rope_theta=settings.number("rope_theta", 1e6)),
        settings.replace(rope_parameters=local, rope_theta=settings.number("rope_local_base_freq", 1e4)),
    )


class Gemma3Block(Block):
    """Attention with QK-norm and a GeGLU MLP, each with a zero-centred RMSNorm before it and after it."""

    def __init__(self, scope: Scope, config: ModelConfig, layer: Layer) -> None:
        norm = functools.partial(ZeroCenteredRMSNorm, width=config.width, config=config)
        self.attention_norm = norm(scope / "input_layernorm")
        self.attention = QKNormAttention(scope / "self_attn", config, layer.window, ZeroCenteredRMSNorm)
        self.attended_norm = norm(scope / "post_attention_layernorm")
        self.mlp_norm = norm(scope / "pre_feedforward_layernorm")
        self.mlp = GatedMLP(scope / "mlp", config, config.mlp_width, geglu)
        self.output_norm = norm(scope / "post_feedforward_layernorm")

    def __call__(self, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
        with jax.named_scope("attention"):
            attended, memory = self.attention(self.attention_norm(x), place, memory)
            x = x + self.attended_norm(attended)
        with jax.named_scope("mlp"):
            return x + self.output_norm(self.mlp(self.mlp_norm(x), place)), memory


class Gemma3(Decoder):
    block = Gemma3Block

    def setup(self, scope: Scope) -> None:
        self.norm = ZeroCenteredRMSNorm(scope / "model.norm", self.config.width, self.config)


ARCHITECTURES = dict.fromkeys(("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"), Family(read, Gemma3))
