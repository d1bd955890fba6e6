"""Turns plans into arrays and runs them on the device."""

from mirjax.runtime.device import Placement
from mirjax.runtime.encoder_only import EncoderOnlyRunner
from mirjax.runtime.output import Output, Started
from mirjax.runtime.resident import Weights
from mirjax.runtime.runner import Runner
from mirjax.runtime.spec_decode import DraftModelRunner, LookupRunner

# Each has `start`, and the `parts` that hold its models.
AnyRunner = Runner | LookupRunner | DraftModelRunner | EncoderOnlyRunner

__all__ = [
    "AnyRunner",
    "DraftModelRunner",
    "EncoderOnlyRunner",
    "LookupRunner",
    "Output",
    "Placement",
    "Runner",
    "Started",
    "Weights",
]
