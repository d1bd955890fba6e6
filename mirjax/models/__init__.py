"""Flax NNX models. They know nothing of pages: each layer calls the `Memory` that it is handed."""

from mirjax.models.bert import Bert, BertConfig
from mirjax.models.decoder import Decoder
from mirjax.models.layers import Memory
from mirjax.models.registry import Family, Generator, Model, family_of, model_config
from mirjax.models.settings import ModelConfig, Settings, VisionConfig
from mirjax.models.sizes import expert_sizes, tensor_sizes
from mirjax.models.t5 import T5, T5Config
from mirjax.models.vision import ImageEncoder
from mirjax.models.weight import Layout, Weight, partition_specs, weights_of

__all__ = [
    "T5",
    "Bert",
    "BertConfig",
    "Decoder",
    "Family",
    "Generator",
    "ImageEncoder",
    "Layout",
    "Memory",
    "Model",
    "ModelConfig",
    "Settings",
    "T5Config",
    "VisionConfig",
    "Weight",
    "expert_sizes",
    "family_of",
    "model_config",
    "partition_specs",
    "tensor_sizes",
    "weights_of",
]
