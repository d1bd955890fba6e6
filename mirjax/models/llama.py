"""Llama, with SmolLM2 and Llama 3. Other families state how they differ from it."""

import dataclasses

from mirjax.models.rope import read_rope
from mirjax.models.settings import ModelConfig, Settings


def read(settings: Settings) -> ModelConfig:
    bias = settings.flag("attention_bias")
    return dataclasses.replace(
        read_shared(settings), qkv_bias=bias, output_bias=bias, mlp_bias=settings.flag("mlp_bias")
    )


def read_shared(settings: Settings, *, context: int = 2048, head_dim: int | None = None) -> ModelConfig:
    """The fields that every family names alike. The keywords are a family's own defaults."""
    width, heads = settings.integer("hidden_size"), settings.integer("num_attention_heads")
    kv_heads = settings.integer("num_key_value_heads", heads)
    head_dim = settings.integer("head_dim", head_dim or width // heads)
    context = settings.integer("max_position_embeddings", context)
    settings.require("num_key_value_heads", heads % kv_heads == 0, f"a divisor of the {heads} attention heads")
    settings.require("head_dim", head_dim % 2 == 0, "even")
    settings.require("hidden_act", settings.get("hidden_act", "silu") in ("silu", "swish"), "silu")
    return ModelConfig(
        vocab_size=settings.integer("vocab_size"),
        width=width,
        mlp_width=settings.integer("intermediate_size"),
        layers=settings.integer("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=context,
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        rope=read_rope(settings, head_dim, context),
        tied_head=settings.flag("tie_word_embeddings"),
    )
