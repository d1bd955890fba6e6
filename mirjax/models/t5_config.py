"""What a T5 checkpoint's `config.json` says, and what its tensors are called."""

import dataclasses
from typing import ClassVar

from mirjax.models.activations import ACTIVATIONS
from mirjax.models.settings import MOST_LAYERS, Settings

EMBEDDING = "model.embed_tokens.weight"
_SHARED = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_UNUSED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
_CONTEXT, _FURTHEST = 2048, 1 << 16
_DEFAULTS = {"vocab_size": 32128, "d_model": 512, "d_kv": 64, "d_ff": 2048, "num_layers": 6, "num_heads": 8}
_ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
    "head_dim": "d_kv",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Config:
    """All that decides the model's function, apart from its weights.

    Attributes:
        context: The limit for a source and for an output, each. Relative positions set none of their own.
        start_token: The decoder's first input.
        buckets: So many learned biases cover the distances up to `max_distance`.
        head_scale: Multiplies the head's input.
    """

    vocab_size: int
    width: int
    mlp_width: int
    encoder_layers: int
    decoder_layers: int
    heads: int
    head_dim: int
    context: int
    start_token: int
    buckets: int
    max_distance: int
    norm_epsilon: float
    gated: bool
    tied_head: bool
    head_scale: float
    overflows_float16: bool = True
    vision: ClassVar[None] = None

    @property
    def kv_heads(self) -> int:
        return self.heads

    @property
    def activation_width(self) -> int:
        """About how many float32 values a token needs at once. A source's needs every layer's cross K and V."""
        attention = self.heads * self.head_dim
        return max(7 * attention, 4 * self.decoder_layers * attention, 3 * self.mlp_width) + 2 * self.width


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5VariantConfig(T5Config):
    """A T5 whose MLP has another activation than the published ones: ReLU, or `gelu_new` under a gate."""

    activation: str


def activation_of(config: T5Config) -> str:
    """A name in `ACTIVATIONS`."""
    if isinstance(config, T5VariantConfig):
        return config.activation
    return "gelu_new" if config.gated else "relu"


def read(settings: Settings) -> T5Config:
    settings = settings.with_defaults(_DEFAULTS)
    settings.require("is_causal", settings.get("is_causal") is None, "absent, since T5 has both kinds of attention")
    # transformers fills this in before it applies the aliases.
    decoder_layers = settings.integer("num_decoder_layers", settings.integer("num_layers"))
    settings = settings.with_aliases(_ALIASES)
    vocab_size, width = settings.integer("vocab_size"), settings.integer("d_model")
    layers = {"num_layers": settings.integer("num_layers"), "num_decoder_layers": decoder_layers}
    gated, activation = _read_mlp(settings)
    for name, count in layers.items():
        settings.require(name, count <= MOST_LAYERS, f"at most {MOST_LAYERS}")
    buckets = settings.integer("relative_attention_num_buckets", 32)
    max_distance = settings.integer("relative_attention_max_distance", 128)
    settings.require("relative_attention_num_buckets", buckets >= 4, "at least 4")
    in_range = buckets // 2 < max_distance <= _FURTHEST
    settings.require("relative_attention_max_distance", in_range, f"from {buckets // 2 + 1} to {_FURTHEST}")
    # transformers 5 writes that every head is tied, even one that it stores, and says apart whether it is scaled.
    tied = settings.flag("tie_word_embeddings", True)
    config = T5Config(
        vocab_size=vocab_size,
        width=width,
        mlp_width=settings.integer("d_ff"),
        encoder_layers=layers["num_layers"],
        decoder_layers=layers["num_decoder_layers"],
        heads=settings.integer("num_heads"),
        head_dim=settings.integer("d_kv"),
        context=max(settings.integer("n_positions", _CONTEXT), _CONTEXT),
        start_token=settings.token("decoder_start_token_id", settings.count("pad_token_id", 0), vocab_size),
        buckets=buckets,
        max_distance=max_distance,
        norm_epsilon=settings.number("layer_norm_epsilon", 1e-6),
        gated=gated,
        tied_head=tied,
        head_scale=width**-0.5 if settings.flag("scale_decoder_outputs", tied) else 1.0,
    )
    return config if activation == activation_of(config) else T5VariantConfig(**vars(config), activation=activation)


def _read_mlp(settings: Settings) -> tuple[bool, str]:
    """Whether it is gated, and its activation. `feed_forward_proj` only gives the defaults of two other keys."""
    names = (*ACTIVATIONS, *(f"gated-{name}" for name in ACTIVATIONS))
    stated = settings.choice("feed_forward_proj", *names)
    implied = "gelu_new" if stated == "gated-gelu" else stated.removeprefix("gated-")
    activation = settings.choice("dense_act_fn", implied, *(name for name in ACTIVATIONS if name != implied))
    return settings.flag("is_gated_act", stated.startswith("gated-")), activation


def stored_name(name: str) -> str:
    """The one embedding is stored under any of three names. Old checkpoints also hold a bias that nothing reads."""
    if name in _SHARED:
        return EMBEDDING
    return f"unused.{name}" if name == _UNUSED else name
