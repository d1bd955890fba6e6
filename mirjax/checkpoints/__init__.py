"""Loads and exports weights: Hugging Face checkpoints, and arrays keyed by those checkpoints' tensor names."""

from mirjax.checkpoints.catalogue import Catalogue
from mirjax.checkpoints.conversion import convert
from mirjax.checkpoints.export import tensors_of
from mirjax.checkpoints.load import WeightSource, check_weights, load_weights, open_weights
from mirjax.checkpoints.source import Source
from mirjax.checkpoints.tensors import Tensors

__all__ = [
    "Catalogue",
    "Source",
    "Tensors",
    "WeightSource",
    "check_weights",
    "convert",
    "load_weights",
    "open_weights",
    "tensors_of",
]
