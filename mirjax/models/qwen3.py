"""Qwen3: Llama with a norm on each head of Q and K."""

import dataclasses

from mirjax.models.llama import read_shared
from mirjax.models.qwen2 import require_full_attention
from mirjax.models.settings import ModelConfig, Settings


def read(settings: Settings) -> ModelConfig:
    require_full_attention(settings)
    bias = settings.flag("attention_bias")
    shared = read_shared(settings, context=32768, head_dim=128)
    return dataclasses.replace(shared, qkv_bias=bias, output_bias=bias, qk_norm=True)
