"""OLMo 2 and 3: norms after the attention and the MLP instead of before them, and QK-norm over all heads together.

OLMo 3 has three sliding-window layers to one of full attention, and a RoPE for each kind.
"""

import dataclasses

import jax

from mirjax.models.config import Layer, ModelConfig
from mirjax.models.families.llama import (
    DEFAULTS,
    read_shared,
    rope_by_layer_type,
    with_window_rope,
    with_windows,
    without_windows,
)
from mirjax.models.layers.attention import AllHeadsNorm, Attention, head_axes
from mirjax.models.layers.core import GatedMLP, Heads, Hidden, Memory, Place, RMSNorm
from mirjax.models.layers.decoder import Block, Decoder
from mirjax.models.model import Family
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope

_DEFAULTS = DEFAULTS | {"vocab_size": 50304, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
_OLMO3_THETA = 5e5


def read_olmo2(settings: Settings) -> ModelConfig:
    return without_windows(_read(settings.with_defaults(_DEFAULTS)), settings)


def read_olmo3(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(_DEFAULTS | {"sliding_window": 4096})
    # transformers gives a top-level `rope_theta` to the full layers alone.
    full, local = rope_by_layer_type(settings, settings.number("rope_theta", _OLMO3_THETA), _OLMO3_THETA)
    return with_window_rope(with_windows(_read(full), settings, lambda number: (number + 1) % 4 > 0), local)


def _read(settings: Settings) -> ModelConfig:
    bias = settings.flag("attention_bias")
    return dataclasses.replace(read_shared(settings), qkv_bias=bias, output_bias=bias)


class OlmoAttention(Attention):
    def __init__(self, scope: Scope, config: ModelConfig, window: int | None) -> None:
        super().__init__(scope, config, window)
        q, kv = head_axes(config)
        self.q_norm, self.k_norm = AllHeadsNorm(scope / "q_norm", q, config), AllHeadsNorm(scope / "k_norm", kv, config)

    def project(self, x: Hidden) -> tuple[Heads, Heads, Heads]:
        q, k, v = super().project(x)
        return self.q_norm(q), self.k_norm(k), v


class OlmoBlock(Block):
    def __init__(self, scope: Scope, config: ModelConfig, layer: Layer) -> None:
        self.attention = OlmoAttention(scope / "self_attn", config, layer.window)
        self.attention_norm = RMSNorm(scope / "post_attention_layernorm", config.width, config)
        self.mlp = GatedMLP(scope / "mlp", config, config.mlp_width)
        self.mlp_norm = RMSNorm(scope / "post_feedforward_layernorm", config.width, config)

    def __call__(self, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
        with jax.named_scope("attention"):
            attended, memory = self.attention(x, place, memory)
            x = x + self.attention_norm(attended)
        with jax.named_scope("mlp"):
            return x + self.mlp_norm(self.mlp(x, place)), memory


class Olmo(Decoder):
    block = OlmoBlock


ARCHITECTURES = {"Olmo2ForCausalLM": Family(read_olmo2, Olmo), "Olmo3ForCausalLM": Family(read_olmo3, Olmo)}
