"""gpt-oss: attention sinks, a sliding window in every other layer, and experts that are published in MXFP4."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mirjax.models.axes import Axis, Dimension, Fused, local_length
from mirjax.models.config import Experts, Layer, ModelConfig
from mirjax.models.families.llama import read_shared, with_windows
from mirjax.models.layers.attention import Attention
from mirjax.models.layers.core import Heads, Linear, Memory, Place, RMSNorm
from mirjax.models.layers.decoder import Block, Decoder
from mirjax.models.layers.experts import Mixture, Projection
from mirjax.models.model import Abilities, Family
from mirjax.models.settings import Settings
from mirjax.models.weight import TILE_BYTE_ROWS, Scope
from mirjax_kernels import MXFP4_BLOCK

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def read(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(_DEFAULTS).replace(rope_parameters=settings.get("rope_parameters", _YARN))
    shared = with_windows(read_shared(settings), settings, lambda number: number % 2 == 0)
    mxfp4, bias = settings.quantization == "mxfp4", settings.flag("attention_bias", True)
    if mxfp4:
        for name in ("hidden_size", "intermediate_size"):
            settings.require(name, settings.integer(name) % MXFP4_BLOCK == 0, f"a multiple of {MXFP4_BLOCK} in MXFP4")
    clamp = ClampedSwiGLU(settings.number("swiglu_alpha", 1.702), settings.number("swiglu_limit", 7))
    experts = Experts.read(settings, chosen=4, width=shared.mlp_width, renormalize=True, clamp=clamp, mxfp4=mxfp4)
    layers = tuple(dataclasses.replace(layer, experts=experts) for layer in shared.layers)
    return dataclasses.replace(shared, layers=layers, qkv_bias=bias, output_bias=bias)


class SinkAttention(Attention):
    """Attention in which each head has a learned sink: a logit that takes part in the softmax and has no value."""

    def __init__(self, scope: Scope, config: ModelConfig, window: int | None) -> None:
        super().__init__(scope, config, window)
        self.sinks = scope.weight({"sinks": (Axis("heads", config.heads),)})

    def attend(
        self, q: Heads, k: Heads, v: Heads, place: Place, memory: Memory, **options: Any
    ) -> tuple[Heads, Memory]:
        return super().attend(q, k, v, place, memory, sinks=self.sinks[...], **options)


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU:
    """`gate * sigmoid(gain * gate) * (up + 1)`, with the gate capped at `limit` and `up` clipped to ±`limit`."""

    gain: float
    limit: float

    def __call__(self, x: Float[Array, "tokens 2*inner"]) -> Float[Array, "tokens inner"]:
        gate, up = jnp.split(x, 2, axis=-1)
        gate = jnp.minimum(gate, self.limit)
        return gate * jax.nn.sigmoid(self.gain * gate) * (up.clip(-self.limit, self.limit) + 1)


class ClampedExperts(Mixture):
    """Experts with biases, in floats or MXFP4. One tensor holds all experts, with gate and up columns interleaved."""

    def __init__(self, scope: Scope, width: int, experts: Experts) -> None:
        assert experts.clamp is not None
        stacked, count, unit = scope / "experts", Axis("experts", experts.count), MXFP4_BLOCK if experts.mxfp4 else 1

        def projection(
            name: str, sizes: tuple[Dimension, Dimension], input_units: Dimension, biased: Dimension
        ) -> Projection:
            bias, outputs = stacked.weight({f"{name}_bias": (count, biased)}), sizes[1]
            if not experts.mxfp4:
                kernel = stacked.weight(
                    {name: (count, input_units, outputs)}, summed=(-2, input_units), input_major=True
                )
                return Projection(stacked.prefix + name, sizes, kernel, bias=bias)
            blocks, spare = (count, outputs, input_units), -local_length(input_units, scope.split) % TILE_BYTE_ROWS
            codes = {f"{name}_blocks": (*blocks, MXFP4_BLOCK // 2)}
            kernel = stacked.weight(codes, "e o block byte -> e (block byte) o", packed=True)
            scales = stacked.weight(
                {f"{name}_scales": blocks}, "e o block -> e block o", packed=True, padding=(spare, 0)
            )
            return Projection(stacked.prefix + name, sizes, kernel, scales, bias)

        inner = Axis("expert_mlp", experts.width // unit, unit)
        pairs = Fused((inner, inner), groups=experts.width)
        up = projection("gate_up_proj", (width, pairs), width // unit, pairs)
        # An expert's shards are summed, so its bias is one unit: the first shard has it, and the others have zeros.
        down = projection("down_proj", (inner, width), Axis("expert_mlp", inner.count), Axis("expert_mlp", 1, width))
        router = Linear(scope, width, {"router": experts.count}, bias=True, precise=True)
        super().__init__(scope.split, experts, router, up, down, experts.clamp)


class GptOssBlock(Block):
    """Attention with sinks, and experts."""

    def __init__(self, scope: Scope, config: ModelConfig, layer: Layer) -> None:
        self.attention_norm = RMSNorm(scope / "input_layernorm", config.width, config)
        self.attention = SinkAttention(scope / "self_attn", config, layer.window)
        self.mlp_norm = RMSNorm(scope / "post_attention_layernorm", config.width, config)
        assert layer.experts is not None
        self.mlp = ClampedExperts(scope / "mlp", config.width, layer.experts)


class GptOss(Decoder):
    block = GptOssBlock

    @classmethod
    def abilities_for(cls, config: ModelConfig) -> Abilities:
        return dataclasses.replace(super().abilities_for(config), attention_sinks=True)


ARCHITECTURES = {"GptOssForCausalLM": Family(read, GptOss, quantization="mxfp4")}
