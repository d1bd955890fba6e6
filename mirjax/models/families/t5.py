"""T5 (arXiv 1910.10683) and Flan-T5: an encoder that runs once for a prompt, and a decoder with cross-attention.

No projection has a bias, attention logits are not scaled, and positions enter only as a relative bias.
"""

import dataclasses
import functools
from typing import ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.config.parallel import Split
from mirjax.kv_cache.specs import AttentionSpec, CrossSpec
from mirjax.models.axes import UNSPLIT, Axis, local_heads
from mirjax.models.config import MOST_LAYERS
from mirjax.models.layers.core import (
    Heads,
    Hidden,
    LayerIndex,
    Linear,
    RMSNorm,
    Segments,
    gather_logits,
    look_up,
    project,
)
from mirjax.models.layers.mlp import ACTIVATIONS
from mirjax.models.layers.scan import Repeated
from mirjax.models.model import Abilities, Family, Model
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope, Weight
from mirjax_kernels.attention.packed import packed_attention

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
    """T5's hyperparameters.

    Attributes:
        context: The limit on the source and on the output, separately. Relative positions set no limit themselves.
        start_token: The decoder's first input.
        buckets: The number of learned relative biases, which cover the distances up to `max_distance`.
        gated: The MLP is gated, as in Flan-T5.
        head_scale: Multiplies the LM head's input.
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
        """An estimate of the peak activations per token, in float32 values, with all layers' cross K and V."""
        attention = self.heads * self.head_dim
        return max(7 * attention, 4 * self.decoder_layers * attention, 3 * self.mlp_width) + 2 * self.width


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5VariantConfig(T5Config):
    """A T5 whose MLP has another activation than the published ones: ReLU, or `gelu_new` under a gate."""

    activation: str


def activation_of(config: T5Config) -> str:
    """The MLP's activation, as a key of `ACTIVATIONS`."""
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
    # transformers 5 writes that every head is tied, even one that it stores, and has another key for the scaling.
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
    """Whether the MLP is gated, and its activation. `feed_forward_proj` only gives the defaults of two other keys."""
    names = (*ACTIVATIONS, *(f"gated-{name}" for name in ACTIVATIONS))
    stated = settings.choice("feed_forward_proj", *names)
    implied = "gelu_new" if stated == "gated-gelu" else stated.removeprefix("gated-")
    activation = settings.choice("dense_act_fn", implied, *(name for name in ACTIVATIONS if name != implied))
    return settings.flag("is_gated_act", stated.startswith("gated-")), activation


def stored_name(name: str) -> str:
    """Maps the shared embedding's three names to one, and sets aside an unused bias of old checkpoints."""
    if name in _SHARED:
        return EMBEDDING
    return f"unused.{name}" if name == _UNUSED else name


Bias = Float[Array, "heads distances"]


class CrossMemory(Protocol):
    """The KV caches of an encoder-decoder: one for self-attention, and one for cross-attention."""

    def attend(
        self, layer: LayerIndex, q: Heads, k: Heads, v: Heads, *, scale: float, bias: Bias
    ) -> tuple[Heads, Self]:
        """Writes `k` and `v` to the KV cache, and runs causal attention with a relative position `bias`."""

    def cross(self, layer: LayerIndex, q: Heads, *, scale: float) -> Heads:
        """Attends to the encoder's output for each token's request."""


class RelativeBias(nnx.Module):
    """The attention bias for each head and distance. A stack's first layer stores it, and all its layers use it."""

    def __init__(self, stack: Scope, config: T5Config, *, causal: bool) -> None:
        name = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        self.table = stack.weight({name: (config.buckets, Axis("heads", config.heads))})
        self.reach, self.causal = config.max_distance, causal

    def __call__(self) -> Bias:
        return self.table[...][distance_buckets(self.table.shape[0], self.reach, causal=self.causal)].T


def distance_buckets(count: int, reach: int, *, causal: bool) -> Int[np.ndarray, " distances"]:
    """The bucket of each key from `reach` before its query to `reach` after.

    Of one side's buckets, half hold one distance each, and the rest widen geometrically.
    """
    side, distances = count if causal else count // 2, np.arange(reach + 1)
    near = side // 2
    # Each step rounds to float32, as in training: that decides the distances which lie on a bucket's edge.
    logs = np.log(np.float32(np.maximum(distances, near) / near), dtype=np.float64).astype(np.float32)
    far = near + (logs / np.float32(np.log(reach / near)) * (side - near)).astype(int)
    before = np.where(distances < near, distances, np.minimum(far, side - 1))
    return np.concatenate([before[::-1], np.zeros(reach, int) if causal else side + before[1:]])


class Projections(nnx.Module):
    """The norm and the projections around one attention. `inputs` names the input projections, as in "qkv"."""

    def __init__(self, scope: Scope, kind: str, inputs: str, config: T5Config) -> None:
        heads = Axis("heads", config.heads, config.head_dim)
        self.heads, self.dim = heads.local_count(scope.split), config.head_dim
        self.norm = RMSNorm(scope / "layer_norm", config.width, config)
        self.inputs = Linear(scope / kind, config.width, dict.fromkeys(inputs, heads))
        self.output = Linear(scope / kind, heads, {"o": config.width})

    def split(self, x: Hidden) -> tuple[Heads, ...]:
        # Without the barrier, a TPU folds the reshape into the matmul, and copies every layer's kernel to do so.
        heads = lax.optimization_barrier(self.inputs(self.norm(x))).astype(self.inputs.kernel.dtype)
        return tuple(jnp.unstack(heads.reshape(len(x), -1, self.heads, self.dim), axis=1))

    def merge(self, heads: Heads) -> Hidden:
        return self.output(heads.reshape(len(heads), -1))


class MLP(nnx.Module):
    """The feed-forward sublayer, with its norm."""

    def __init__(self, scope: Scope, config: T5Config) -> None:
        self.gated, names = config.gated, ("wi_0", "wi_1") if config.gated else ("wi",)
        self.activation = activation_of(config)
        self.norm, inner = RMSNorm(scope / "layer_norm", config.width, config), Axis("mlp", config.mlp_width)
        self.up = Linear(scope / "DenseReluDense", config.width, dict.fromkeys(names, inner))
        self.down = Linear(scope / "DenseReluDense", inner, {"wo": config.width})

    @jax.named_scope("mlp")
    def __call__(self, x: Hidden) -> Hidden:
        inner, activation = self.up(self.norm(x)), ACTIVATIONS[self.activation]
        if not self.gated:
            return self.down(activation(inner))
        gate, value = jnp.split(inner, 2, axis=-1)
        return self.down(activation(gate) * value)


class EncoderBlock(nnx.Module):
    def __init__(self, scope: Scope, config: T5Config) -> None:
        self.attention = Projections(scope / "layer.0", "SelfAttention", "qkv", config)
        self.mlp = MLP(scope / "layer.1", config)

    def __call__(self, x: Hidden, index: LayerIndex, starts: Segments, lens: Segments, bias: Bias) -> Hidden:
        with jax.named_scope("attention"):
            q, k, v = self.attention.split(x)
            x = x + self.attention.merge(packed_attention(q, k, v, starts, lens, scale=1.0, bias=bias))
        return x + self.mlp(x)


class DecoderBlock(nnx.Module):
    def __init__(self, scope: Scope, config: T5Config) -> None:
        self.attention = Projections(scope / "layer.0", "SelfAttention", "qkv", config)
        self.cross = Projections(scope / "layer.1", "EncDecAttention", "q", config)
        self.mlp = MLP(scope / "layer.2", config)

    def __call__(self, carry: tuple[Hidden, CrossMemory], index: LayerIndex, bias: Bias) -> tuple[Hidden, CrossMemory]:
        x, memory = carry
        with jax.named_scope("attention"):
            q, k, v = self.attention.split(x)
            attended, memory = memory.attend(index, q, k, v, scale=1.0, bias=bias)
            x = x + self.attention.merge(attended)
        with jax.named_scope("cross_attention"):
            (q,) = self.cross.split(x)
            x = x + self.cross.merge(memory.cross(index, q, scale=1.0))
        return x + self.mlp(x), memory


LayerHeads = Float[Array, "layers rows heads dim"]


class SourceEncoder(nnx.Module):
    """The encoder, with the decoder's cross K and V projections, since those too run once for a source."""

    def __init__(self, scope: Scope, config: T5Config, *, scan_layers: bool) -> None:
        self.config, self.split, inner = config, scope.split, Axis("heads", config.heads, config.head_dim)
        self.embedding = scope.weight({EMBEDDING: (Axis("vocab", config.vocab_size), config.width)}, projected=True)
        self.bias = RelativeBias(scope / "encoder", config, causal=False)
        block = functools.partial(EncoderBlock, config=config)
        self.stack = Repeated(scope / "encoder.block", config.encoder_layers, block, scan_layers=scan_layers)
        self.norm = RMSNorm(scope / "encoder.final_layer_norm", config.width, config)
        cross = scope / "decoder.block" / range(config.decoder_layers) / "layer.1.EncDecAttention"
        self.keys, self.values = Linear(cross, config.width, {"k": inner}), Linear(cross, config.width, {"v": inner})

    def input_shapes(self, rows: int) -> tuple[jax.ShapeDtypeStruct]:
        return (jax.ShapeDtypeStruct((rows,), jnp.int32),)

    def __call__(
        self, inputs: tuple[Int[Array, " rows"]], starts: Segments, lens: Segments
    ) -> tuple[LayerHeads, LayerHeads]:
        """Every decoder layer's cross K and V for packed sources. Rows of padding are undefined."""
        (tokens,) = inputs
        x = self.norm(self.stack(look_up(self.embedding[...], tokens, self.split), starts, lens, self.bias()))

        def heads(kernel: Array) -> Float[Array, "rows heads dim"]:
            projected = project(x, kernel, self.keys.kernel.layout)
            return projected.astype(kernel.dtype).reshape(len(x), -1, self.config.head_dim)

        return lax.map(heads, self.keys.kernel[...]), lax.map(heads, self.values.kernel[...])


class T5(Model):
    """The encoder-decoder. The engine calls `encoder` once for a source, and `hidden` and `logits` in every step."""

    config: T5Config
    stored_name = staticmethod(stored_name)

    def __init__(self, config: T5Config, dtype: np.dtype, *, scan_layers: bool, split: Split = UNSPLIT) -> None:
        super().__init__(config, dtype, scan_layers=scan_layers, split=split)
        scope = Scope(dtype, split)
        self.encoder = SourceEncoder(scope, config, scan_layers=scan_layers)
        self.bias = RelativeBias(scope / "decoder", config, causal=True)
        block = functools.partial(DecoderBlock, config=config)
        self.stack = Repeated(scope / "decoder.block", config.decoder_layers, block, scan_layers=scan_layers)
        self.norm = RMSNorm(scope / "decoder.final_layer_norm", config.width, config)
        vocab = Axis("vocab", config.vocab_size)
        self.head = None if config.tied_head else Linear(scope, config.width, {"lm_head": vocab})

    @classmethod
    def abilities_for(cls, config: T5Config) -> Abilities:
        return Abilities(generate=True, score=True, encoder_decoder=True, relative_bias=True)

    def public_name(self, name: str) -> str:
        return "shared.weight" if name == EMBEDDING else name

    @property
    def embedding(self) -> Weight:
        return self.encoder.embedding

    @property
    def cache_specs(self) -> tuple[AttentionSpec, CrossSpec]:
        config = self.config
        sizes = config.decoder_layers, *local_heads(self.split, config.heads, config.kv_heads), config.head_dim
        return AttentionSpec(*sizes), CrossSpec(*sizes)

    def hidden(
        self,
        tokens: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
        memory: CrossMemory,
        kept_positions: Int[Array, " tokens"] | None = None,
        *,
        live: Bool[Array, " tokens"] | None = None,
        features: object = None,
    ) -> tuple[Hidden, CrossMemory]:
        """The decoder's forward pass. Of the arguments of `Decoder.hidden`, it reads only `tokens` and `memory`."""
        # Without the barrier, a CPU converts a whole bfloat16 table to float32 ahead of the decode loop.
        table, tokens = lax.optimization_barrier((self.embedding[...], tokens))
        return self.stack((look_up(table, tokens, self.split), memory), self.bias())

    @jax.named_scope("logits")
    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        x = self.norm(hidden) * self.config.head_scale
        local = project(x, self.embedding[...], self.embedding.layout) if self.head is None else self.head(x)
        return gather_logits(local, self.config.vocab_size, self.split)


ARCHITECTURES = {"T5ForConditionalGeneration": Family(read, T5)}
