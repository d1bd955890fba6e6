"""Turns plans into arrays and runs them on the device."""

from mirjax.runtime.device import Placement
from mirjax.runtime.encoder_only import EncoderOnlyRunner
from mirjax.runtime.output import Output, Outputs, Started
from mirjax.runtime.resident import Weights
from mirjax.runtime.runner import Runner
from mirjax.runtime.spec_decode import DraftModelProposer, NgramProposer, SpeculativeRunner

# Each has `start`, and the `parts` that hold its models.
AnyRunner = Runner | SpeculativeRunner | EncoderOnlyRunner

__all__ = [
    "AnyRunner",
    "DraftModelProposer",
    "EncoderOnlyRunner",
    "NgramProposer",
    "Output",
    "Outputs",
    "Placement",
    "Runner",
    "SpeculativeRunner",
    "Started",
    "Weights",
]
