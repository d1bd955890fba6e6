"""Gemma 3's text model: five sliding-window layers to one of full attention, a RoPE for each, and sandwich norms."""

import dataclasses

from mirjax.models.config import Layer, ModelConfig
from mirjax.models.families.gemma2 import DEFAULTS, read_gemma
from mirjax.models.families.llama import rope_by_layer_type, with_window_rope, with_windows
from mirjax.models.layers.attention import QKNormAttention
from mirjax.models.layers.bidirectional import bidirectional
from mirjax.models.layers.core import GatedMLP, ZeroCenteredRMSNorm, geglu
from mirjax.models.layers.decoder import Decoder, SandwichBlock
from mirjax.models.model import Family
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope

# A multimodal checkpoint's `text_config` states only what differs from these.
_DEFAULTS = DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072}


def read(outer: Settings) -> ModelConfig:
    settings = outer.text_model.with_defaults(_DEFAULTS)
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        settings.require(name, settings.get(name) is None, "null, as in every published Gemma 3")

    full, local = rope_by_layer_type(
        settings, settings.number("rope_theta", 1e6), settings.number("rope_local_base_freq", 1e4)
    )
    period = settings.integer("sliding_window_pattern", 6)
    config = with_windows(read_gemma(full, outer), settings, lambda number: (number + 1) % period > 0)
    scale = settings.number("query_pre_attn_scalar", 256) ** -0.5
    config = dataclasses.replace(with_window_rope(config, local), attention_scale=scale)
    if not settings.flag("use_bidirectional_attention"):
        return config
    # In either of these cases transformers' mask and its attention kernel disagree.
    settings.require("use_bidirectional_attention", outer.text_model is outer, "false in a multimodal Gemma 3")
    settings.require("is_causal", not settings.flag("is_causal"), "false with use_bidirectional_attention")
    # Here `sliding_window` counts both sides.
    layers = (
        layer if layer.window is None else dataclasses.replace(layer, window=layer.window // 2)
        for layer in config.layers
    )
    return bidirectional(dataclasses.replace(config, layers=tuple(layers)))


class Gemma3Block(SandwichBlock):
    """Attention with QK-norm and a GeGLU MLP, each with a zero-centred RMSNorm before it and after it."""

    def __init__(self, scope: Scope, config: ModelConfig, layer: Layer) -> None:
        super().__init__(scope, config, ZeroCenteredRMSNorm)
        self.attention = QKNormAttention(scope / "self_attn", config, layer.window, ZeroCenteredRMSNorm)
        self.mlp = GatedMLP(scope / "mlp", config, config.mlp_width, geglu)


class Gemma3(Decoder):
    block = Gemma3Block

    def setup(self, scope: Scope) -> None:
        self.norm = ZeroCenteredRMSNorm(scope / "model.norm", self.config.width, self.config)


ARCHITECTURES = dict.fromkeys(("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"), Family(read, Gemma3))
