"""Logit processing and sampling on the device. Every option is an array, so none ever compiles."""

from mirjax.sampling.options import OPTIONS, Options, needs_slot, options_row
from mirjax.sampling.sample import Sample, sample
from mirjax.sampling.slots import Slots, slot_contents

__all__ = ["OPTIONS", "Options", "Sample", "Slots", "needs_slot", "options_row", "sample", "slot_contents"]
