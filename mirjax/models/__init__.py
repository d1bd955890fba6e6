"""Flax NNX models. `layers/` has what families share, and `families/` has one file for each family.

A model knows nothing of pages or scheduling: each layer reaches the KV cache through the `Memory` that it is given.
"""

from mirjax.models.axes import Axis, Fused
from mirjax.models.config import (
    AttentionLayer,
    Experts,
    GroupedExperts,
    Latent,
    LatentLayer,
    Layer,
    ModelConfig,
    Rope,
    VisionConfig,
)
from mirjax.models.families.bert import Bert, BertConfig
from mirjax.models.families.llama import read as read_llama
from mirjax.models.families.llama import rope_by_layer_type, with_window_rope, with_windows
from mirjax.models.families.t5 import T5, T5Config
from mirjax.models.layers.attention import AllHeadsNorm, Attention, QKNormAttention, SharedKVAttention, head_axes
from mirjax.models.layers.core import (
    GatedMLP,
    LayerNorm,
    Linear,
    Memory,
    Place,
    RMSNorm,
    ZeroCenteredRMSNorm,
    geglu,
    rms_normalize,
    soft_cap,
    swiglu,
)
from mirjax.models.layers.decoder import Block, Decoder, SandwichBlock
from mirjax.models.layers.embedding import Embedding
from mirjax.models.layers.experts import (
    GatedExperts,
    GroupRoutedExperts,
    Mixture,
    Projection,
    SharedExperts,
    SigmoidRoutedExperts,
)
from mirjax.models.layers.latent import LatentAttention
from mirjax.models.layers.mlp import MLP, read_activation
from mirjax.models.layers.rope import read_rope, rope_attention_gain
from mirjax.models.model import Abilities, Family, Model
from mirjax.models.prefixes import Prefixes
from mirjax.models.registry import empty_model, family_of, model_config, register_model
from mirjax.models.settings import Settings
from mirjax.models.weight import Layout, Scope, Weight, partition_specs, weights_of

# The models that have `hidden` and `logits`, which the engine's step calls.
Generator = Decoder | T5

__all__ = [
    "MLP",
    "T5",
    "Abilities",
    "AllHeadsNorm",
    "Attention",
    "AttentionLayer",
    "Axis",
    "Bert",
    "BertConfig",
    "Block",
    "Decoder",
    "Embedding",
    "Experts",
    "Family",
    "Fused",
    "GatedExperts",
    "GatedMLP",
    "Generator",
    "GroupRoutedExperts",
    "GroupedExperts",
    "Latent",
    "LatentAttention",
    "LatentLayer",
    "Layer",
    "LayerNorm",
    "Layout",
    "Linear",
    "Memory",
    "Mixture",
    "Model",
    "ModelConfig",
    "Place",
    "Prefixes",
    "Projection",
    "QKNormAttention",
    "RMSNorm",
    "Rope",
    "SandwichBlock",
    "Scope",
    "Settings",
    "SharedExperts",
    "SharedKVAttention",
    "SigmoidRoutedExperts",
    "T5Config",
    "VisionConfig",
    "Weight",
    "ZeroCenteredRMSNorm",
    "empty_model",
    "family_of",
    "geglu",
    "head_axes",
    "model_config",
    "partition_specs",
    "read_activation",
    "read_llama",
    "read_rope",
    "register_model",
    "rms_normalize",
    "rope_attention_gain",
    "rope_by_layer_type",
    "soft_cap",
    "swiglu",
    "weights_of",
    "with_window_rope",
    "with_windows",
]
