"""Flax NNX models. `layers/` has what families share, and `families/` has one file for each family.

A model knows nothing of pages or scheduling: each layer reaches the KV cache through the `Memory` that it is given.
"""

from mirjax.models.axes import Axis, Fused
from mirjax.models.config import Experts, Layer, ModelConfig, Rope, VisionConfig
from mirjax.models.families.bert import Bert, BertConfig
from mirjax.models.families.llama import read as read_llama
from mirjax.models.families.llama import with_windows
from mirjax.models.families.t5 import T5, T5Config
from mirjax.models.layers.core import (
    Attention,
    GatedMLP,
    LayerNorm,
    Linear,
    Memory,
    Place,
    QKNormAttention,
    RMSNorm,
    ZeroCenteredRMSNorm,
    geglu,
    swiglu,
)
from mirjax.models.layers.decoder import Block, Decoder
from mirjax.models.layers.experts import GatedExperts, SharedExperts
from mirjax.models.layers.rope import read_rope
from mirjax.models.model import Abilities, Family, Model
from mirjax.models.registry import empty_model, family_of, model_config, register_model
from mirjax.models.settings import Settings
from mirjax.models.weight import Layout, Scope, Weight, partition_specs, weights_of

# The models that have `hidden` and `logits`, which the engine's step calls.
Generator = Decoder | T5

__all__ = [
    "T5",
    "Abilities",
    "Attention",
    "Axis",
    "Bert",
    "BertConfig",
    "Block",
    "Decoder",
    "Experts",
    "Family",
    "Fused",
    "GatedExperts",
    "GatedMLP",
    "Generator",
    "Layer",
    "LayerNorm",
    "Layout",
    "Linear",
    "Memory",
    "Model",
    "ModelConfig",
    "Place",
    "QKNormAttention",
    "RMSNorm",
    "Rope",
    "Scope",
    "Settings",
    "SharedExperts",
    "T5Config",
    "VisionConfig",
    "Weight",
    "ZeroCenteredRMSNorm",
    "empty_model",
    "family_of",
    "geglu",
    "model_config",
    "partition_specs",
    "read_llama",
    "read_rope",
    "register_model",
    "swiglu",
    "weights_of",
    "with_windows",
]
