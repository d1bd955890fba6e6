"""Flax NNX models. They know nothing of pages: each layer calls the `Memory` that it is handed."""

from mirjax.models.axes import Axis
from mirjax.models.bert import Bert, BertConfig
from mirjax.models.bidirectional import BidirectionalDecoder
from mirjax.models.block import Block
from mirjax.models.decoder import Decoder
from mirjax.models.encoder import Encoder
from mirjax.models.layers import Attention, GatedMLP, LayerNorm, Linear, Memory, Place, RMSNorm
from mirjax.models.llama import read as read_llama
from mirjax.models.registry import Family, Generator, Model, family_of, model_config, register_model
from mirjax.models.settings import Layer, ModelConfig, Settings, VisionConfig
from mirjax.models.sizes import expert_sizes, tensor_sizes
from mirjax.models.t5 import T5, T5Config
from mirjax.models.vision import ImageEncoder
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
