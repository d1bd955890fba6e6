"""Turns plans into arrays and runs them on the device."""

from mirjax.runtime.device import Placement
from mirjax.runtime.drafts import DraftModelRunner, LookupRunner
from mirjax.runtime.encoder_only import EncoderOnlyRunner
from mirjax.runtime.output import Output
from mirjax.runtime.runner import Runner

# Each has `run`, `compile`, `compilations`, `allocate`, `drop_caches` and `close`.
AnyRunner = Runner | LookupRunner | DraftModelRunner | EncoderOnlyRunner

__all__ = ["AnyRunner", "DraftModelRunner", "EncoderOnlyRunner", "LookupRunner", "Output", "Placement", "Runner"]
