"""Logit processing and sampling on the device. Every option is an array, so none ever compiles."""

from mirjax.sampling.options import OPTIONS, Options, needs_slot, options_row
from mirjax.sampling.processor import LogitsContext, Processor, check_processor
from mirjax.sampling.sample import Sample, likeliest, no_sample, sample, scores
from mirjax.sampling.slots import Slots, slot_contents

__all__ = [
    "OPTIONS",
    "LogitsContext",
    "Options",
    "Processor",
    "Sample",
    "Slots",
    "check_processor",
    "likeliest",
    "needs_slot",
    "no_sample",
    "options_row",
    "sample",
    "scores",
    "slot_contents",
]
