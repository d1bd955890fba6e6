"""What transformers makes of a `config.json`, with no weights."""

import copy
import importlib

import transformers

from support.judge import needs_torch


@needs_torch
def rope_of(values, layer_type=None):
    """The frequencies and the scale of the rotary embedding that transformers builds for a config."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(values))
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    (name,) = (name for name in vars(module) if name.endswith("RotaryEmbedding") and "Vision" not in name)
    rotary, prefix = getattr(module, name)(config), f"{layer_type}_" if layer_type else ""
    return getattr(rotary, f"{prefix}inv_freq").numpy(), getattr(rotary, f"{prefix}attention_scaling")
