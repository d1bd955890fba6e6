"""Ministral 3: Mistral with queries that grow with their position, as in Llama 4."""

import dataclasses

import jax.numpy as jnp

from mirjax.models.config import Layer, ModelConfig
from mirjax.models.families import mistral
from mirjax.models.families.llama import read_shared, with_one_window
from mirjax.models.layers.attention import Attention
from mirjax.models.layers.core import Heads, Memory, Place
from mirjax.models.layers.decoder import Block, Decoder
from mirjax.models.layers.rope import rope_settings
from mirjax.models.model import Family
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope

_DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 34,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ministral3Config(ModelConfig):
    """The query at position `p` is multiplied by `1 + query_gain * log(1 + p // query_period)`."""

    query_gain: float
    query_period: int


def read(outer: Settings) -> ModelConfig:
    """Also reads a multimodal Mistral 3, for text alone. Its text model may be a plain Mistral, with no such gain."""
    settings = outer.text_model
    if settings is not outer and settings.choice("model_type", "mistral", "ministral3") == "mistral":
        config, gain, period = mistral.read(settings), 0.0, 1
    else:
        settings = settings.with_defaults(_DEFAULTS).replace(rope_parameters=settings.get("rope_parameters", _YARN))
        config, rope = with_one_window(read_shared(settings), settings), rope_settings(settings)
        gain = 0.0 if rope.get("llama_4_scaling_beta") == 0 else rope.number("llama_4_scaling_beta")
        period = rope.integer("original_max_position_embeddings", settings.get("max_position_embeddings"))
    config = dataclasses.replace(config, tied_head=outer.flag("tie_word_embeddings", settings is not outer))
    return Ministral3Config(**vars(config), query_gain=gain, query_period=period)


class Ministral3Attention(Attention):
    def __init__(self, scope: Scope, config: Ministral3Config, window: int | None) -> None:
        super().__init__(scope, config, window)
        self.gain, self.period = config.query_gain, config.query_period

    def attend(
        self, q: Heads, k: Heads, v: Heads, place: Place, memory: Memory, **options: object
    ) -> tuple[Heads, Memory]:
        assert place.positions is not None
        periods = jnp.maximum(place.positions, 0) // self.period
        return super().attend(q * (1 + self.gain * jnp.log1p(periods))[:, None, None], k, v, place, memory, **options)


class Ministral3Block(Block):
    def __init__(self, scope: Scope, config: Ministral3Config, layer: Layer) -> None:
        super().__init__(scope, config, layer)
        self.attention = Ministral3Attention(scope / "self_attn", config, layer.window)


class Ministral3(Decoder):
    block = Ministral3Block


ARCHITECTURES = dict.fromkeys(("Ministral3ForCausalLM", "Mistral3ForConditionalGeneration"), Family(read, Ministral3))
