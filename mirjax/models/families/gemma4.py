"""Gemma 4's text model.

Its full-attention layers have larger heads than its window layers, and may use their keys as values. The small models
give every block an embedding of its own for each token, and their last layers share the K and V of earlier ones. A
model with experts runs them beside the dense MLP.
"""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax.models.axes import Axis, Fused
from mirjax.models.config import AttentionLayer, Experts, ModelConfig
from mirjax.models.families.gemma2 import DEFAULTS, read_cap, read_gemma
from mirjax.models.families.llama import FULL, WINDOW, layer_types, rope_by_layer_type
from mirjax.models.hooks.sites import MLP_OUT
from mirjax.models.layers.attention import QKNormAttention, SharedKVAttention, head_axes
from mirjax.models.layers.core import (
    GatedMLP,
    Heads,
    Hidden,
    Linear,
    Memory,
    Place,
    RMSNorm,
    geglu,
    rms_normalize,
    soft_cap,
)
from mirjax.models.layers.decoder import Decoder, SandwichBlock
from mirjax.models.layers.embedding import Embedding
from mirjax.models.layers.experts import Mixture, Projection
from mirjax.models.layers.rope import read_rope
from mirjax.models.model import Family
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope

_DEFAULTS = DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
}
_ROPE = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}, WINDOW: {}}
_HEAD_KEYS = "num_key_value_heads", "head_dim"
_BARE = re.compile(r"^(?=embed_tokens_per_layer\.|per_layer_)")
_KEY_OR_VALUE = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4Layer(AttentionLayer):
    mlp_width: int
    keys_are_values: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4Config(ModelConfig):
    """Each block's embedding table is `layer_input_vocab` by `layer_input_width`. With a width of 0, it has none."""

    layer_input_vocab: int
    layer_input_width: int
    logit_cap: float | None

    @property
    def activation_width(self) -> int:
        """The dense MLP may be twice as wide, and run beside the experts. All blocks' inputs are held throughout."""
        return super().activation_width + 3 * self.mlp_width + 3 * len(self.layers) * self.layer_input_width


def read(outer: Settings) -> ModelConfig:
    return _read(outer.text_model, outer)


def read_unified(outer: Settings) -> ModelConfig:
    """The "unified" class of Gemma 4 12B has other defaults, and neither per-layer embeddings nor experts."""
    text = outer.text_model.with_defaults({"max_position_embeddings": 262144, "sliding_window": 1024})
    return _read(text.replace(hidden_size_per_layer_input=0, enable_moe_block=False), outer)


def _read(text: Settings, outer: Settings) -> ModelConfig:
    settings = text.with_defaults(_DEFAULTS)
    # With "vision", only an image's tokens see each other.
    settings.choice("use_bidirectional_attention", "vision")
    settings.require("rope_scaling", settings.get("rope_scaling") is None, "absent; put it under rope_parameters")
    settings = settings.replace(rope_parameters=settings.get("rope_parameters", _ROPE))
    theta = settings.number("rope_theta", 1e4)
    ropes = dict(zip((FULL, WINDOW), rope_by_layer_type(settings, theta, theta), strict=True))
    config = read_gemma(ropes[WINDOW], outer)

    width, vocab = (
        settings.count("hidden_size_per_layer_input", 256),
        settings.integer("vocab_size_per_layer_input", 262144),
    )
    settings.require("vocab_size_per_layer_input", not width or vocab >= config.vocab_size, "at least vocab_size")
    return Gemma4Config(
        **vars(dataclasses.replace(config, layers=_read_layers(settings, config, ropes), attention_scale=1.0)),
        layer_input_vocab=vocab,
        layer_input_width=width,
        logit_cap=read_cap(settings, "final_logit_softcapping"),
    )


def _read_layers(settings: Settings, config: ModelConfig, ropes: dict[str, Settings]) -> tuple[Gemma4Layer, ...]:
    count, context = len(config.layers), settings.integer("max_position_embeddings")
    # transformers gives the last layer full attention, whatever the config says.
    kinds = [*layer_types(settings, count, WINDOW, lambda number: (number + 1) % 6 > 0)[:-1], FULL]
    first_shared = count - settings.count("num_kv_shared_layers", 0)
    sources = first_shared > 0 and set(kinds[:first_shared]) == set(kinds)
    settings.require("num_kv_shared_layers", sources, "few enough to leave a layer of each type with its own K and V")
    heads, experts = _read_heads(settings, config, kinds), _read_experts(settings)
    keys_are_values, widens = settings.flag("attention_k_eq_v"), settings.flag("use_double_wide_mlp")

    def layer(kind: str, shares_kv: bool) -> Gemma4Layer:
        kv_heads, head_dim = heads[kind]
        return Gemma4Layer(
            read_rope(ropes[kind], head_dim, context),
            window=settings.integer("sliding_window") if kind == WINDOW else None,
            experts=experts,
            kv_heads=kv_heads,
            head_dim=head_dim,
            shares_kv=shares_kv,
            mlp_width=2 * config.mlp_width if widens and shares_kv else config.mlp_width,
            keys_are_values=keys_are_values and kind == FULL,
        )

    return tuple(layer(kind, number >= first_shared) for number, kind in enumerate(kinds))


def _read_heads(settings: Settings, config: ModelConfig, kinds: list[str]) -> dict[str, tuple[int, int]]:
    """The K/V heads and the head size of each type of layer."""
    # Published configs have the two global keys, which transformers saves again as `per_layer_config`.
    full = {"head_dim": settings.integer("global_head_dim", 512)}
    if settings.get("num_global_key_value_heads") is not None and settings.flag("attention_k_eq_v"):
        full["num_key_value_heads"] = settings.integer("num_global_key_value_heads")
    overrides = {number: Settings(full, settings.path) for number, kind in enumerate(kinds) if kind == FULL}
    by_layer = settings.section("per_layer_config")
    if "per_layer_config" in settings.values:
        numbered = all(key.isdecimal() and int(key) < len(kinds) for key in by_layer.values)
        settings.require("per_layer_config", numbered, "keyed by the numbers of layers")
        overrides = {int(key): by_layer.section(key) for key in by_layer.values}

    heads: dict[str, tuple[int, int]] = {}
    for number, kind in enumerate(kinds):
        given = overrides.get(number, Settings({}))
        settings.require("per_layer_config", given.values.keys() <= {*_HEAD_KEYS}, f"only {' and '.join(_HEAD_KEYS)}")
        shape = given.integer("num_key_value_heads", config.kv_heads), given.integer("head_dim", config.head_dim)
        given.require("num_key_value_heads", config.heads % shape[0] == 0, f"a divisor of the {config.heads} heads")
        given.require("head_dim", shape[1] % 2 == 0, "even")
        settings.require("per_layer_config", heads.setdefault(kind, shape) == shape, "alike in layers of one type")
    return heads


def _read_experts(settings: Settings) -> Experts | None:
    if not settings.flag("enable_moe_block"):
        return None
    count, chosen = settings.integer("num_experts"), settings.integer("top_k_experts")
    settings.require("top_k_experts", chosen <= count, f"at most the {count} experts")
    return Experts(count=count, chosen=chosen, width=settings.integer("moe_intermediate_size"), renormalize=True)


class Gemma4Attention(QKNormAttention):
    """Attention with QK-norm, and a norm with no weight on the values. Those may be the keys' projection."""

    def __init__(self, scope: Scope, config: ModelConfig, layer: Gemma4Layer) -> None:
        super().__init__(scope, config, layer.window)
        self.keys_are_values = layer.keys_are_values
        if layer.keys_are_values:
            q, kv = head_axes(config)
            self.qkv = Linear(scope, config.width, {"q_proj": q, "k_proj": kv}, bias=config.qkv_bias)

    def project(self, x: Hidden) -> tuple[Heads, Heads, Heads]:
        if self.keys_are_values:
            heads = self.projected_heads(x)
            q, v = heads[:, : -self.kv_heads], heads[:, -self.kv_heads :]
            q, k = self.q_norm(q), self.k_norm(v)
        else:
            q, k, v = super().project(x)
        return q, k, rms_normalize(v, self.k_norm.epsilon)


class Gemma4SharedKVAttention(SharedKVAttention):
    def __init__(self, scope: Scope, config: ModelConfig, layer: Gemma4Layer) -> None:
        super().__init__(scope, config, layer.window)
        self.q_norm = RMSNorm(scope / "q_norm", config.head_dim, config)

    def project(self, x: Hidden) -> tuple[Heads, Any, Any]:
        q, k, v = super().project(x)
        return self.q_norm(q), k, v


class Gemma4Experts(Mixture):
    """GeGLU experts in two fused tensors, between two norms. The router has its own norm, and a scale for each."""

    def __init__(self, scope: Scope, config: ModelConfig, experts: Experts) -> None:
        stacked, count, width = scope / "experts", Axis("experts", experts.count), config.width
        inner = Axis("expert_mlp", experts.width)

        def projection(name: str, inputs: int | Axis, outputs: int | Fused) -> Projection:
            kernel = stacked.weight({name: (count, outputs, inputs)}, "e o i -> e i o", summed=(-2, inputs))
            return Projection(stacked.prefix + name, (inputs, outputs), kernel)

        up, down = projection("gate_up_proj", width, Fused((inner, inner))), projection("down_proj", inner, width)
        router = Linear(scope, width, {"router.proj": experts.count}, precise=True)
        super().__init__(scope.split, experts, router, up, down, geglu)
        self.router_scale = scope.weight({"router.scale": (width,)})
        self.expert_scales = scope.weight({"router.per_expert_scale": (experts.count,)})
        self.input_norm = RMSNorm(scope / "pre_feedforward_layernorm_2", width, config)
        self.output_norm = RMSNorm(scope / "post_feedforward_layernorm_2", width, config)

    def weigh(
        self, logits: Float[Array, "tokens experts"], choices: Int[Array, "tokens chosen"]
    ) -> Float[Array, "tokens chosen"]:
        return super().weigh(logits, choices) * self.expert_scales[...][choices]

    def __call__(self, x: Hidden, place: Place) -> Hidden:
        routed = rms_normalize(x, self.input_norm.epsilon) * self.router_scale[...] * x.shape[1] ** -0.5
        return self.output_norm(self.mix(self.input_norm(x), self.router(routed), place))


class PerLayerInputs(nnx.Module):
    """For every block, the token's embedding in that block's table, plus a projection of its usual embedding."""

    def __init__(self, scope: Scope, config: Gemma4Config) -> None:
        self.width, all_widths = config.layer_input_width, len(config.layers) * config.layer_input_width
        self.table = Embedding(scope / "embed_tokens_per_layer", Axis("vocab", config.layer_input_vocab), all_widths)
        self.projection = Linear(scope, config.width, {"per_layer_model_projection": all_widths})
        self.norm = RMSNorm(scope / "per_layer_projection_norm", self.width, config)

    @jax.named_scope("embed")
    def __call__(self, tokens: Int[Array, " tokens"], x: Hidden) -> Float[Array, "layers tokens width"]:
        looked_up = self.table(tokens).reshape(len(x), -1, self.width) * self.width**0.5
        projected = self.projection(x).reshape(looked_up.shape) * x.shape[1] ** -0.5
        return ((self.norm(projected) + looked_up) * 0.5**0.5).swapaxes(0, 1)


class LayerInputGate(nnx.Module):
    """A third residual branch: the block's row of `PerLayerInputs`, gated by the hidden state."""

    def __init__(self, scope: Scope, config: Gemma4Config) -> None:
        self.gate = Linear(scope, config.width, {"per_layer_input_gate": config.layer_input_width})
        self.projection = Linear(scope, config.layer_input_width, {"per_layer_projection": config.width})
        self.norm = RMSNorm(scope / "post_per_layer_input_norm", config.width, config)

    def __call__(self, x: Hidden, place: Place) -> Hidden:
        inputs = lax.dynamic_index_in_dim(place.layer_inputs, place.number, keepdims=False)
        return self.norm(self.projection(jax.nn.gelu(self.gate(x), approximate=True) * inputs))


class Gemma4Block(SandwichBlock):
    def __init__(self, scope: Scope, config: Gemma4Config, layer: Gemma4Layer) -> None:
        super().__init__(scope, config, RMSNorm)
        attention = Gemma4SharedKVAttention if layer.shares_kv else Gemma4Attention
        self.attention = attention(scope / "self_attn", config.of_layer(layer), layer)
        self.mlp = GatedMLP(scope / "mlp", config, layer.mlp_width, geglu)
        self.experts = None if layer.experts is None else Gemma4Experts(scope, config, layer.experts)
        if layer.experts is not None:
            self.dense_norm = RMSNorm(scope / "post_feedforward_layernorm_1", config.width, config)
        self.input_gate = LayerInputGate(scope, config) if config.layer_input_width else None
        self.scale = scope.weight({"layer_scalar": (1,)}, buffer=True)

    def __call__(self, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
        x, memory = super().__call__(x, place, memory)
        with jax.named_scope("mlp" if self.experts is None else "experts"):
            if self.input_gate is not None:
                x = x + self.input_gate(x, place)
            return x * self.scale[...].astype(jnp.float32), memory

    def feed_forward(self, x: Hidden, place: Place) -> Hidden:
        if self.experts is None:
            return super().feed_forward(x, place)
        with jax.named_scope("experts"):
            dense = self.mlp(self.mlp_norm(x), place._replace(sites=place.sites.without(MLP_OUT)))
            return self.output_norm(place.sites(MLP_OUT, self.dense_norm(dense) + self.experts(x, place)))


class Gemma4(Decoder):
    block = Gemma4Block
    config: Gemma4Config

    def setup(self, scope: Scope) -> None:
        super().setup(scope)
        if self.config.layer_input_width:
            self.layer_inputs = PerLayerInputs(scope / "model", self.config)

    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        return soft_cap(super().logits(hidden), self.config.logit_cap)

    @staticmethod
    def stored_name(name: str) -> str:
        return _BARE.sub("model.", Decoder.stored_name(name))

    def ignores(self, name: str) -> bool:
        """Published checkpoints keep the projections and norms for K and V in the layers that share those."""
        match = _KEY_OR_VALUE.match(name)
        return match is not None and any(layer.shares_kv for layer in self.config.layers[int(match[1]) :][:1])


ARCHITECTURES = {
    name + head: Family(reader, Gemma4, honours=("per_layer_config",))
    for name, reader in (("Gemma4", read), ("Gemma4Unified", read_unified))
    for head in ("ForCausalLM", "ForConditionalGeneration")
}
