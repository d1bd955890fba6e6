"""Qwen3-Next: a hybrid of three Gated DeltaNet layers to one of gated attention, with routed and shared experts."""

import dataclasses

import jax

from mirjax.kv_cache.specs import RecurrentSpec
from mirjax.models.axes import Axis
from mirjax.models.config import Experts, Layer, ModelConfig, Recurrence
from mirjax.models.families.llama import FULL, layer_types, read_shared
from mirjax.models.families.qwen3_moe import with_experts
from mirjax.models.layers.attention import Attention, combine_heads
from mirjax.models.layers.core import GatedMLP, Hidden, Linear, Memory, Place, ZeroCenteredRMSNorm
from mirjax.models.layers.decoder import Block, Decoder
from mirjax.models.layers.delta_net import DeltaNet
from mirjax.models.layers.experts import SharedExperts
from mirjax.models.model import Family
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope

_LINEAR = "linear_attention"
_SHARED_DEFAULTS = {
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
}
_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_key_value_heads": 2,
}


def read(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(_DEFAULTS)
    experts = read_experts(settings, count=512, chosen=10, renormalize=settings.flag("norm_topk_prob", True))
    return with_experts(read_hybrid(settings, interleaved=True), settings, experts)


def read_hybrid(settings: Settings, *, interleaved: bool) -> ModelConfig:
    """Reads everything but the experts. Qwen3.5 shares this."""
    settings = settings.with_defaults(_SHARED_DEFAULTS)
    shared, bias = read_shared(settings, partial_rope=True), settings.flag("attention_bias")
    spec = RecurrentSpec(
        layers=1,
        key_heads=settings.integer("linear_num_key_heads", 16),
        value_heads=settings.integer("linear_num_value_heads", 32),
        key_dim=settings.integer("linear_key_head_dim", 128),
        value_dim=settings.integer("linear_value_head_dim", 128),
        taps=settings.integer("linear_conv_kernel_dim", 4),
    )
    divides = spec.value_heads % spec.key_heads == 0
    settings.require("linear_num_key_heads", divides, f"a divisor of the {spec.value_heads} value heads")
    settings.require("linear_conv_kernel_dim", spec.taps > 1, "at least 2")

    period = settings.integer("full_attention_interval", 4)
    kinds = layer_types(settings, len(shared.layers), _LINEAR, lambda number: (number + 1) % period > 0)
    settings.require("layer_types", FULL in kinds, f"a list with at least one {FULL} layer")
    layers = tuple(
        dataclasses.replace(layer, recurrence=Recurrence(spec, interleaved)) if kind == _LINEAR else layer
        for layer, kind in zip(shared.layers, kinds, strict=True)
    )
    return dataclasses.replace(shared, layers=layers, qkv_bias=bias, output_bias=bias)


def read_experts(settings: Settings, *, count: int, chosen: int, renormalize: bool) -> Experts:
    return Experts.read(
        settings,
        count=count,
        chosen=chosen,
        width=settings.integer("moe_intermediate_size", 512),
        shared_width=settings.integer("shared_expert_intermediate_size", 512),
        renormalize=renormalize,
    )


class GatedAttention(Attention):
    """Attention with QK-norm and a sigmoid gate on each head's output. `q_proj` has a head's gate after its query."""

    def __init__(self, scope: Scope, config: ModelConfig, window: int | None) -> None:
        super().__init__(scope, config, window)
        q, kv = Axis("heads", config.heads, 2 * config.head_dim), Axis("kv_heads", config.kv_heads, config.head_dim)
        self.qkv = Linear(scope, config.width, {"q_proj": q, "k_proj": kv, "v_proj": kv}, bias=config.qkv_bias)
        self.q_norm = ZeroCenteredRMSNorm(scope / "q_norm", config.head_dim, config)
        self.k_norm = ZeroCenteredRMSNorm(scope / "k_norm", config.head_dim, config)

    def __call__(self, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
        q_and_gate, k, v = self.project(x)
        q, gate = q_and_gate[:, ::2], q_and_gate[:, 1::2]
        attended, memory = self.attend(self.q_norm(q), self.k_norm(k), v, place, memory)
        return combine_heads(attended * jax.nn.sigmoid(gate), self.all_heads, self.output, place), memory


class Qwen3NextBlock(Block):
    """Gated DeltaNet or gated attention, and then experts with a shared one or a dense MLP."""

    def __init__(self, scope: Scope, config: ModelConfig, layer: Layer) -> None:
        self.attention_norm = ZeroCenteredRMSNorm(scope / "input_layernorm", config.width, config)
        if layer.recurrence:
            self.attention = DeltaNet(scope / "linear_attn", config, layer.recurrence)
        else:
            self.attention = GatedAttention(scope / "self_attn", config, layer.window)
        self.mlp_norm = ZeroCenteredRMSNorm(scope / "post_attention_layernorm", config.width, config)
        if layer.experts:
            self.mlp = SharedExperts(scope / "mlp", config, layer.experts)
        else:
            self.mlp = GatedMLP(scope / "mlp", config, config.mlp_width)


class Qwen3Next(Decoder):
    block = Qwen3NextBlock

    def setup(self, scope: Scope) -> None:
        self.norm = ZeroCenteredRMSNorm(scope / "model.norm", self.config.width, self.config)

    @property
    def activation_width(self) -> int:
        """Also counts the attention's gates."""
        config = self.config
        attention = (3 * config.heads + 2 * config.kv_heads) * config.head_dim
        return max(config.activation_width, attention + 2 * config.width)


ARCHITECTURES = {"Qwen3NextForCausalLM": Family(read, Qwen3Next)}
