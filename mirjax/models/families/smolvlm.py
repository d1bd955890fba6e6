"""SmolVLM and Idefics3: Llama, behind a SigLIP encoder that reads an image in square tiles."""

import dataclasses

from mirjax.models.config import MOST_LAYERS, ModelConfig, VisionConfig
from mirjax.models.families import llama
from mirjax.models.layers.core import Hidden, Linear
from mirjax.models.layers.decoder import Decoder
from mirjax.models.layers.vision import ImageEncoder, PatchGrid, VisionNames, nest_text_model
from mirjax.models.model import Family
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope

_NAMES = VisionNames(
    patches="embeddings.patch_embedding",
    positions="embeddings.position_embedding",
    layers="encoder.layers",
    norm="layer_norm",
    final_norm="post_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp="mlp.fc",
)


def read(outer: Settings) -> ModelConfig:
    outer.require("text_config", outer.get("text_config") is not None, "an object")
    settings = outer.section("text_config")
    settings.choice("model_type", "llama")
    text = llama.read_published(settings)
    return dataclasses.replace(text, tied_head=outer.flag("tie_word_embeddings"), vision=_read_vision(outer, text))


def _read_vision(outer: Settings, text: ModelConfig) -> VisionConfig:
    settings, merge = outer.section("vision_config"), outer.integer("scale_factor", 2)
    width, heads = settings.integer("hidden_size", 1152), settings.integer("num_attention_heads", 16)
    layers, patch = settings.integer("num_hidden_layers", 12), settings.integer("patch_size", 32)
    side = settings.integer("image_size", 224) // patch
    settings.require("num_hidden_layers", layers <= MOST_LAYERS, f"at most {MOST_LAYERS}")
    settings.require("num_attention_heads", width % heads == 0, f"a divisor of the width, {width}")
    settings.require("image_size", side > 0, f"at least a patch of {patch}")
    settings.require("num_channels", settings.integer("num_channels", 3) == 3, "3")
    settings.choice("hidden_act", "gelu_pytorch_tanh")
    outer.require("scale_factor", side % merge == 0, f"a divisor of the {side} patches on a tile's side")
    return VisionConfig(
        image_token=outer.token("image_token_id", 128257, text.vocab_size),
        width=width,
        mlp_width=settings.integer("intermediate_size", 3072),
        layers=layers,
        heads=heads,
        norm_epsilon=settings.number("layer_norm_eps", 1e-6),
        patch_shape=(3, patch, patch),
        merge=merge,
        side=side,
    )


class TileEncoder(ImageEncoder):
    """SigLIP and a linear connector. A tile has exactly the patches that the position embeddings cover."""

    def __init__(self, scope: Scope, config: VisionConfig, outputs: int) -> None:
        super().__init__(scope / "model.vision_model", config, _NAMES)
        name = "model.connector.modality_projection.proj"
        self.connector = Linear(scope, config.merged * config.width, {name: outputs})

    def embed_positions(self, grid: PatchGrid) -> tuple[Hidden, None]:
        return self.table[...][grid[:, 0] * self.config.side + grid[:, 1]], None

    def to_text_width(self, x: Hidden) -> Hidden:
        return self.connector(x)


class SmolVLM(Decoder):
    """Llama's blocks and final norm, and a `TileEncoder` unless it is loaded for text alone."""

    def setup(self, scope: Scope) -> None:
        super().setup(scope)
        if self.config.vision:
            self.encoder = TileEncoder(scope, self.config.vision, self.config.width)

    def public_name(self, name: str) -> str:
        return nest_text_model(name, "text_model") if self.config.vision else name


ARCHITECTURES = dict.fromkeys(
    ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"), Family(read, SmolVLM)
)
