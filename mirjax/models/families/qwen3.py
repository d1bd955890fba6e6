"""Dense Qwen3: Qwen2 with QK-norm in place of the biases."""

import dataclasses

from mirjax.models.config import Layer, ModelConfig
from mirjax.models.families.qwen2 import DEFAULTS, read_windowed
from mirjax.models.layers.attention import QKNormAttention
from mirjax.models.layers.core import GatedMLP, RMSNorm
from mirjax.models.layers.decoder import Block, Decoder
from mirjax.models.model import Family
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope


def read(settings: Settings) -> ModelConfig:
    bias = settings.flag("attention_bias")
    shared = read_windowed(settings.with_defaults(DEFAULTS | {"head_dim": 128}))
    return dataclasses.replace(shared, qkv_bias=bias, output_bias=bias)


class Qwen3Block(Block):
    """Attention with QK-norm, and a SwiGLU MLP."""

    def __init__(self, scope: Scope, config: ModelConfig, layer: Layer) -> None:
        self.attention_norm = RMSNorm(scope / "input_layernorm", config.width, config)
        self.attention = QKNormAttention(scope / "self_attn", config, layer.window)
        self.mlp_norm = RMSNorm(scope / "post_attention_layernorm", config.width, config)
        self.mlp = GatedMLP(scope / "mlp", config, config.mlp_width)


class Qwen3(Decoder):
    block = Qwen3Block


ARCHITECTURES = {"Qwen3ForCausalLM": Family(read, Qwen3)}
