"""DeepSeek-V2 and V3: latent attention, and after the first layers, experts that are routed by group."""

import dataclasses
from typing import ClassVar

from flax import nnx

from mirjax.models.config import GroupedExperts, Latent, LatentLayer, ModelConfig
from mirjax.models.families.llama import read_shared, without_windows
from mirjax.models.hooks.sites import MLP_OUT
from mirjax.models.layers.core import GatedMLP, Hidden, Place, RMSNorm
from mirjax.models.layers.decoder import Block, Decoder
from mirjax.models.layers.experts import GroupRoutedExperts, SigmoidRoutedExperts
from mirjax.models.layers.latent import LatentAttention
from mirjax.models.layers.rope import rope_attention_gain
from mirjax.models.model import Family
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope

_V2 = {
    "vocab_size": 102400,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "q_lora_rank": 1536,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "moe_intermediate_size": 1407,
}
_V3 = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def read_v2(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(_V2).with_aliases({"num_experts": "n_routed_experts"})
    # DeepSeek's own code acts on these two, and transformers does not.
    settings.choice("scoring_func", "softmax")
    settings.require("norm_topk_prob", not settings.flag("norm_topk_prob"), "false in DeepSeek-V2")
    if settings.choice("topk_method", "greedy", "group_limited_greedy") == "greedy":
        settings = settings.replace(n_group=1, topk_group=1)
    config = _read(settings.replace(rope_interleave=True), least_group=1)
    return dataclasses.replace(config, mlp_bias=settings.flag("mlp_bias"))


def read_v3(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(_V3).with_aliases({"num_local_experts": "n_routed_experts"})
    settings.choice("scoring_func", "sigmoid")
    return _read(settings, least_group=2)


def _read(settings: Settings, *, least_group: int) -> ModelConfig:
    latent = Latent(
        rank=settings.integer("kv_lora_rank", 512),
        query_rank=None if settings.get("q_lora_rank") is None else settings.integer("q_lora_rank"),
        key_dim=settings.integer("qk_nope_head_dim", 128),
        value_dim=settings.integer("v_head_dim", 128),
        rotary_dim=settings.integer("qk_rope_head_dim", 64),
        interleaved=settings.flag("rope_interleave"),
    )
    settings.require("qk_rope_head_dim", latent.rotary_dim % 2 == 0, "even")
    settings.require("head_dim", settings.get("head_dim", latent.rotary_dim) == latent.rotary_dim, "qk_rope_head_dim")
    config = without_windows(read_shared(settings.replace(head_dim=latent.rotary_dim)), settings)
    settings.require("num_key_value_heads", config.kv_heads == config.heads, f"{config.heads}, as the attention heads")

    dense, bias = settings.count("first_k_dense_replace", 0), settings.flag("attention_bias")
    experts = _read_experts(settings, least_group) if dense < len(config.layers) else None
    layers = (
        LatentLayer(layer.rope, experts=None if number < dense else experts, latent=latent)
        for number, layer in enumerate(config.layers)
    )
    scale = (latent.key_dim + latent.rotary_dim) ** -0.5 * rope_attention_gain(settings)
    return dataclasses.replace(config, layers=tuple(layers), attention_scale=scale, qkv_bias=bias, output_bias=bias)


def _read_experts(settings: Settings, least_group: int) -> GroupedExperts:
    count, chosen = settings.integer("n_routed_experts"), settings.integer("num_experts_per_tok")
    groups, chosen_groups = settings.integer("n_group"), settings.integer("topk_group")
    divides = count % groups == 0 and count // groups >= least_group
    settings.require("n_group", divides, f"a divisor of the {count} experts that leaves {least_group} in a group")
    settings.require("topk_group", chosen_groups <= groups, f"at most the {groups} groups")
    allowed = count // groups * chosen_groups
    settings.require("num_experts_per_tok", chosen <= allowed, f"at most the {allowed} experts of the chosen groups")
    width = settings.integer("moe_intermediate_size")
    return GroupedExperts(
        count=count,
        chosen=chosen,
        width=width,
        renormalize=settings.flag("norm_topk_prob"),
        shared_width=width * settings.integer("n_shared_experts"),
        groups=groups,
        chosen_groups=chosen_groups,
        scale=settings.number("routed_scaling_factor", 1),
    )


class DeepseekExperts(nnx.Module):
    """Routed experts, plus shared ones that every token takes."""

    profile_name: ClassVar[str] = "experts"

    def __init__(self, scope: Scope, config: ModelConfig, routed: GroupRoutedExperts) -> None:
        self.routed, self.shared = routed, GatedMLP(scope / "shared_experts", config, routed.experts.shared_width)

    def __call__(self, x: Hidden, place: Place) -> Hidden:
        inner = place.inside_mlp()
        return place.sites(MLP_OUT, self.routed(x, inner) + self.shared(x, inner))


class DeepseekV2Block(Block):
    routed: ClassVar[type[GroupRoutedExperts]] = GroupRoutedExperts

    def __init__(self, scope: Scope, config: ModelConfig, layer: LatentLayer) -> None:
        self.attention_norm = RMSNorm(scope / "input_layernorm", config.width, config)
        self.attention = LatentAttention(scope / "self_attn", config, layer.latent)
        self.mlp_norm = RMSNorm(scope / "post_attention_layernorm", config.width, config)
        if layer.experts is None:
            self.mlp = GatedMLP(scope / "mlp", config, config.mlp_width)
        else:
            self.mlp = DeepseekExperts(scope / "mlp", config, self.routed(scope / "mlp", config.width, layer.experts))


class DeepseekV3Block(DeepseekV2Block):
    routed = SigmoidRoutedExperts


class DeepseekV2(Decoder):
    block = DeepseekV2Block


class DeepseekV3(Decoder):
    block = DeepseekV3Block

    def ignores(self, name: str) -> bool:
        """The checkpoint has a layer for multi-token prediction after the last block."""
        after = f"model.layers.{len(self.config.layers)}."
        return name.startswith(after)


ARCHITECTURES = {
    "DeepseekV2ForCausalLM": Family(read_v2, DeepseekV2),
    "DeepseekV3ForCausalLM": Family(read_v3, DeepseekV3),
}
