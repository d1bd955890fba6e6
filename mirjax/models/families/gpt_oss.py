"""gpt-oss: learned sinks, a window in every other layer, and experts that are published in MXFP4."""

import dataclasses

from mirjax.models.families.llama import read_shared, with_windows
from mirjax.models.layers.activations import ClampedSwiGLU
from mirjax.models.settings import Experts, ModelConfig, Settings
from mirjax_kernels import MXFP4_BLOCK

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def read(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(_DEFAULTS).replace(rope_parameters=settings.get("rope_parameters", _YARN))
    shared = with_windows(read_shared(settings), settings, lambda number: number % 2 == 0)
    mxfp4, bias = settings.quantization == "mxfp4", settings.flag("attention_bias", True)
    for name in ("hidden_size", "intermediate_size") if mxfp4 else ():
        settings.require(name, settings.integer(name) % MXFP4_BLOCK == 0, f"a multiple of {MXFP4_BLOCK} in MXFP4")
    clamp = ClampedSwiGLU(settings.number("swiglu_alpha", 1.702), settings.number("swiglu_limit", 7))
    experts = Experts.read(settings, chosen=4, width=shared.mlp_width, renormalize=True, clamp=clamp, mxfp4=mxfp4)
    layers = tuple(dataclasses.replace(layer, experts=experts) for layer in shared.layers)
    return dataclasses.replace(shared, layers=layers, qkv_bias=bias, output_bias=bias, sinks=True)
