"""Flax NNX models. They know nothing of pages: each layer calls the `Memory` that it is handed."""

from mirjax.models.axes import Axis
from mirjax.models.families.bert import Bert, BertConfig
from mirjax.models.families.llama import read as read_llama
from mirjax.models.families.t5 import T5, T5Config
from mirjax.models.layers.core import Attention, GatedMLP, LayerNorm, Linear, Memory, Place, RMSNorm
from mirjax.models.layers.decoder import Block, Decoder
from mirjax.models.layers.encoder import BidirectionalDecoder, Encoder
from mirjax.models.layers.vision import ImageEncoder
from mirjax.models.registry import Family, Generator, Model, family_of, model_config, register_model
from mirjax.models.settings import Layer, ModelConfig, Settings, VisionConfig
from mirjax.models.sizes import expert_sizes, tensor_sizes
from mirjax.models.weight import Layout, Scope, Weight, partition_specs, weights_of

__all__ = [
    "T5",
    "Attention",
    "Axis",
    "Bert",
    "BertConfig",
    "BidirectionalDecoder",
    "Block",
    "Decoder",
    "Encoder",
    "Family",
    "GatedMLP",
    "Generator",
    "ImageEncoder",
    "Layer",
    "LayerNorm",
    "Layout",
    "Linear",
    "Memory",
    "Model",
    "ModelConfig",
    "Place",
    "RMSNorm",
    "Scope",
    "Settings",
    "T5Config",
    "VisionConfig",
    "Weight",
    "expert_sizes",
    "family_of",
    "model_config",
    "partition_specs",
    "read_llama",
    "register_model",
    "tensor_sizes",
    "weights_of",
]
