"""Flax NNX models. They know nothing of pages: each layer calls the `Memory` that it is handed."""

from mirjax.models.decoder import Decoder
from mirjax.models.layers import Memory
from mirjax.models.registry import model_config
from mirjax.models.settings import ModelConfig, Settings, VisionConfig
from mirjax.models.vision import ImageEncoder
from mirjax.models.weight import Layout, Weight, weights_of

__all__ = [
    "Decoder",
    "ImageEncoder",
    "Layout",
    "Memory",
    "ModelConfig",
    "Settings",
    "VisionConfig",
    "Weight",
    "model_config",
    "weights_of",
]
