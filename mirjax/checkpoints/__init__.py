"""Reads Hugging Face checkpoints, from the hub or a folder."""

from mirjax.checkpoints.load import load_weights
from mirjax.checkpoints.source import Source
from mirjax.checkpoints.tensors import Tensors

__all__ = ["Source", "Tensors", "load_weights"]
