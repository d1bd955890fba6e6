"""Phi-3, Phi-3.5 and Phi-4: Llama's layers with fused projections, and RoPE that may be partial or LongRoPE."""

from mirjax.models.axes import Axis, Fused
from mirjax.models.config import Layer, ModelConfig
from mirjax.models.families.llama import read_shared, with_one_window
from mirjax.models.layers.attention import head_axes
from mirjax.models.layers.core import Linear
from mirjax.models.layers.decoder import Block, Decoder
from mirjax.models.layers.rope import rope_settings
from mirjax.models.model import Family
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope

_DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def read(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(_DEFAULTS)
    rope = rope_settings(settings)
    # The first releases had other names for LongRoPE.
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
        settings = settings.replace(rope_scaling={**rope.values, "rope_type": "longrope"})
    return with_one_window(read_shared(settings, partial_rope=True), settings)


class Phi3Block(Block):
    def __init__(self, scope: Scope, config: ModelConfig, layer: Layer) -> None:
        super().__init__(scope, config, layer)
        (q, kv), inner = head_axes(config), Axis("mlp", config.mlp_width)
        self.attention.qkv = Linear(scope / "self_attn", config.width, {"qkv_proj": Fused((q, kv, kv))})
        self.mlp.gate_up = Linear(scope / "mlp", config.width, {"gate_up_proj": Fused((inner, inner))})


class Phi3(Decoder):
    block = Phi3Block


ARCHITECTURES = {"Phi3ForCausalLM": Family(read, Phi3)}
