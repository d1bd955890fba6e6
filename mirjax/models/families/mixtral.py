"""Mixtral: Mistral with SwiGLU experts in every layer."""

import dataclasses
import re

from mirjax.models.config import Experts, Layer, ModelConfig
from mirjax.models.families.llama import DEFAULTS, read_shared, with_one_window
from mirjax.models.layers.decoder import Block, Decoder
from mirjax.models.layers.experts import GatedExperts
from mirjax.models.model import Family
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope

_DEFAULTS = DEFAULTS | {
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
# The files' names for an expert's projections. transformers renames them, and `block_sparse_moe`, as it loads.
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_STORED = {ours: theirs for theirs, ours in _PROJECTIONS.items()}
_OF_AN_EXPERT = re.compile(r"(?<=\.experts\.)([^.]+\.)(\w+)(?=\.weight$)")


def read(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(_DEFAULTS)
    config = with_one_window(read_shared(settings), settings)
    experts = Experts.read(settings, count=8, chosen=2, width=config.mlp_width, renormalize=True)
    layers = (dataclasses.replace(layer, experts=experts) for layer in config.layers)
    return dataclasses.replace(config, layers=tuple(layers))


class MixtralBlock(Block):
    def __init__(self, scope: Scope, config: ModelConfig, layer: Layer) -> None:
        super().__init__(scope, config, layer)
        assert layer.experts is not None
        self.mlp = GatedExperts(scope / "mlp", config.width, layer.experts)


class Mixtral(Decoder):
    block = MixtralBlock

    @staticmethod
    def stored_name(name: str) -> str:
        return _renamed(Decoder.stored_name(name).replace(".block_sparse_moe.", ".mlp."), _PROJECTIONS)

    def public_name(self, name: str) -> str:
        return _renamed(name.replace(".mlp.", ".block_sparse_moe."), _STORED)

    def module_name(self, name: str) -> str:
        return name


def _renamed(name: str, projections: dict[str, str]) -> str:
    return _OF_AN_EXPERT.sub(lambda match: match[1] + projections.get(match[2], match[2]), name)


ARCHITECTURES = {"MixtralForCausalLM": Family(read, Mixtral)}
