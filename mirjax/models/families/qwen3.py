"""Qwen3: Qwen2 with a norm on each head of Q and K in place of the biases."""

import dataclasses

from mirjax.models.families.qwen2 import DEFAULTS, read_windowed
from mirjax.models.settings import ModelConfig, Settings


def read(settings: Settings) -> ModelConfig:
    bias = settings.flag("attention_bias")
    shared = read_windowed(settings.with_defaults(DEFAULTS | {"head_dim": 128}))
    return dataclasses.replace(shared, qkv_bias=bias, output_bias=bias, qk_norm=True)
