"""Mistral: Llama's layers, with a sliding window in all of them unless `sliding_window` is null."""

from mirjax.models.config import ModelConfig
from mirjax.models.families.llama import DEFAULTS, read_shared, with_windows
from mirjax.models.layers.decoder import Decoder
from mirjax.models.model import Family
from mirjax.models.settings import Settings

_DEFAULTS = DEFAULTS | {
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}


def read(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(_DEFAULTS)
    return with_windows(read_shared(settings), settings, lambda _: settings.get("sliding_window") is not None)


ARCHITECTURES = dict.fromkeys(("MistralForCausalLM", "MinistralForCausalLM"), Family(read, Decoder))
