"""Gemma 2: a sliding window in every other layer, sandwich norms, and soft caps on attention scores and logits."""

import dataclasses

from jaxtyping import Array, Float

from mirjax.models.config import Layer, ModelConfig
from mirjax.models.families.llama import read_shared, with_windows
from mirjax.models.layers.attention import Attention
from mirjax.models.layers.core import GatedMLP, Hidden, ZeroCenteredRMSNorm, geglu, soft_cap
from mirjax.models.layers.decoder import Decoder, SandwichBlock
from mirjax.models.model import Family
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope

DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
}
_DEFAULTS = DEFAULTS | {
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma2Config(ModelConfig):
    attention_cap: float | None
    logit_cap: float | None


def read(outer: Settings) -> ModelConfig:
    settings = outer.with_defaults(_DEFAULTS)
    # transformers leaves the mask causal, so its answer would depend on the attention kernel.
    bidirectional = settings.flag("use_bidirectional_attention")
    settings.require(
        "use_bidirectional_attention", not bidirectional, "false in Gemma 2; set is_causal to false instead"
    )
    config = with_windows(read_gemma(settings, outer), settings, lambda number: number % 2 == 0)
    return Gemma2Config(
        **vars(config) | {"attention_scale": settings.number("query_pre_attn_scalar", 256) ** -0.5},
        attention_cap=read_cap(settings, "attn_logit_softcapping"),
        logit_cap=read_cap(settings, "final_logit_softcapping"),
    )


def read_gemma(settings: Settings, outer: Settings) -> ModelConfig:
    """Reads what every Gemma has in common. `outer` is the whole config, of which `settings` may be the text part."""
    settings.choice("hidden_activation", "gelu_pytorch_tanh")
    # Gemma does not use `hidden_act`, which some of its configs still carry.
    config, bias = read_shared(settings.replace(hidden_act=None)), settings.flag("attention_bias")
    return dataclasses.replace(
        config,
        tied_head=outer.flag("tie_word_embeddings", True),
        embedding_scale=config.width**0.5,
        qkv_bias=bias,
        output_bias=bias,
        overflows_float16=True,
    )


def read_cap(settings: Settings, name: str) -> float | None:
    return None if settings.get(name) is None else settings.number(name)


class Gemma2Block(SandwichBlock):
    def __init__(self, scope: Scope, config: Gemma2Config, layer: Layer) -> None:
        super().__init__(scope, config, ZeroCenteredRMSNorm)
        self.attention = Attention(scope / "self_attn", config, layer.window, soft_cap=config.attention_cap)
        self.mlp = GatedMLP(scope / "mlp", config, config.mlp_width, geglu)


class Gemma2(Decoder):
    block = Gemma2Block
    config: Gemma2Config

    def setup(self, scope: Scope) -> None:
        self.norm = ZeroCenteredRMSNorm(scope / "model.norm", self.config.width, self.config)

    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        return soft_cap(super().logits(hidden), self.config.logit_cap)


ARCHITECTURES = {"Gemma2ForCausalLM": Family(read, Gemma2)}
