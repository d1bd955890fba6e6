"""Logit processing and sampling on the device.

`options` packs a request's `SamplingParams` into arrays. `sample` then applies the biases and penalties (`slots`), the
bans (`rules`) and any grammar's mask, and picks a token (`draw`).
"""

from mirjax.sampling.options import OPTIONS, Options, needs_slot, options_row
from mirjax.sampling.processor import LogitsContext, Processor, check_processor
from mirjax.sampling.sample import Sample, log_softmax, no_sample, sample, top_logprobs
from mirjax.sampling.slots import Slots, slot_contents

__all__ = [
    "OPTIONS",
    "LogitsContext",
    "Options",
    "Processor",
    "Sample",
    "Slots",
    "check_processor",
    "log_softmax",
    "needs_slot",
    "no_sample",
    "options_row",
    "sample",
    "slot_contents",
    "top_logprobs",
]
