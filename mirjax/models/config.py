"""A decoder's hyperparameters. Which layers it is made of is up to its family's `Block` and `Decoder`.

The class and field names here are hashed into the fingerprint of the weights, which snapshots and batch outputs store.
So a family that needs another field subclasses one of these, and the existing fields stay as they are.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

from jaxtyping import Array

from mirjax.kv_cache.specs import RecurrentSpec
from mirjax.models.settings import Settings

MOST_LAYERS = 1024


@dataclasses.dataclass(frozen=True)
class Rope:
    """The parameters of a rotary position embedding.

    Attributes:
        frequencies: Radians per position, for each pair of a head's channels. Further channels are not rotated.
        scale: Multiplies the rotated queries and keys, as YaRN's attention factor does.
        axes: For multimodal RoPE, which axis of the position (time, row or column) each pair reads.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0
    axes: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class LongRope(Rope):
    """LongRoPE (arXiv 2402.13753), which has `short` frequencies for a context of up to `short_context` tokens."""

    short: Rope
    short_context: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts:
    """The sizes of a mixture-of-experts layer.

    Attributes:
        count: The number of routed experts.
        chosen: The experts per token (top-k).
        width: An expert's intermediate size.
        renormalize: The chosen experts' routing weights are scaled to sum to 1.
        shared_width: The intermediate size of a shared expert, or 0 for none.
        clamp: The clamped activation of gpt-oss's experts.
        mxfp4: The checkpoint stores the experts in MXFP4.
    """

    count: int
    chosen: int
    width: int
    renormalize: bool
    shared_width: int = 0
    clamp: Callable[[Array], Array] | None = None
    mxfp4: bool = False

    @staticmethod
    def read(settings: Settings, *, count: int = 128, chosen: int, **fields: Any) -> "Experts":
        """Reads `num_experts` or `num_local_experts`, and `num_experts_per_tok`. The arguments are their defaults."""
        count = settings.integer("num_local_experts" if settings.get("num_experts") is None else "num_experts", count)
        chosen = settings.integer("num_experts_per_tok", chosen)
        settings.require("num_experts_per_tok", chosen <= count, f"at most the {count} experts")
        return Experts(count=count, chosen=chosen, **fields)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedExperts(Experts):
    """Experts in `groups` of equal size. A token takes its experts from its best `chosen_groups`.

    Attributes:
        scale: Multiplies the routing weights.
    """

    groups: int
    chosen_groups: int
    scale: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Latent:
    """The sizes of multi-head latent attention.

    Attributes:
        rank: The channels that a token's keys and values are compressed to.
        query_rank: The same for its queries, or None if they are not compressed.
        key_dim, value_dim: The channels of a head's key and of its value that are made from the compressed ones.
        rotary_dim: The key's further channels, which take RoPE and which all heads share.
        interleaved: RoPE pairs neighbouring channels, and not channel `i` with channel `i + half`.
        norm_epsilon: That of the norms on the compressed channels.
    """

    rank: int
    query_rank: int | None
    key_dim: int
    value_dim: int
    rotary_dim: int
    interleaved: bool = True
    norm_epsilon: float = 1e-6

    @property
    def width(self) -> int:
        """The values that a layer caches for a token."""
        return self.rank + self.rotary_dim


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """The sizes of a Gated DeltaNet layer. If `interleaved`, the checkpoint groups its projections by key head."""

    spec: RecurrentSpec
    interleaved: bool


@dataclasses.dataclass(frozen=True)
class Layer:
    """The hyperparameters that may differ between layers. Equal layers must be built alike, as they share a scan.

    Attributes:
        rope: The layer's rotary embedding, or None for none.
        window: The sliding window in tokens, the query's included, or None for full attention.
        experts: Set in a mixture-of-experts layer.
        recurrence: Set in a layer that keeps a recurrent state in place of a KV cache.
    """

    rope: Rope | None
    window: int | None = None
    experts: Experts | None = None
    recurrence: Recurrence | None = None

    # It is a field only in an `AttentionLayer`.
    shares_kv = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionLayer(Layer):
    """A layer with its own shape of heads. Layers with the same window must agree in that.

    Attributes:
        shares_kv: It caches nothing, and reads the K and V of the latest layer before it with the same window.
    """

    kv_heads: int
    head_dim: int
    shares_kv: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentLayer(Layer):
    """A layer with multi-head latent attention. It has no window, and a model has only these, or none."""

    latent: Latent


@dataclasses.dataclass(frozen=True)
class BidirectionalLayer(Layer):
    """A layer with no causal mask, whose `window` reaches that far on both sides. A model has only these, or none."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """The hyperparameters of an image encoder.

    Attributes:
        image_token: The placeholder token that one of the encoder's outputs replaces.
        patch_shape: A patch's channels, its frames if it has any, and its height and width in pixels.
        merge: A square of `merge` by `merge` patches becomes one token.
        side: The learned position embeddings cover `side` by `side` patches.
        rope: A 2D rotary embedding for images of any size. Without it, the encoder reads tiles of one size.
    """

    image_token: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    norm_epsilon: float
    patch_shape: tuple[int, ...]
    merge: int
    side: int
    rope: Rope | None = None

    @property
    def merged(self) -> int:
        """The patches per token."""
        return self.merge**2

    @property
    def patch_values(self) -> int:
        return math.prod(self.patch_shape)

    @property
    def rotates_by_grid(self) -> bool:
        """Whether the decoder uses multimodal RoPE, which places an image's tokens by row and column."""
        return self.rope is not None

    @property
    def fixed_rows(self) -> int | None:
        """The patches in a tile, or None if images may have any size."""
        return None if self.rotates_by_grid else self.side**2

    @property
    def activation_width(self) -> int:
        """An estimate of the peak activations per patch, in float32 values."""
        return self.patch_values + 2 * self.width + max(6 * self.width, 2 * self.mlp_width)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The hyperparameters of a decoder-only model.

    Attributes:
        width: The hidden size.
        mlp_width: The intermediate size of a dense MLP.
        layers: One entry for each block.
        context: The longest sequence that the model supports.
        tied_head: The LM head is the embedding table.
        attention_scale: Multiplies the attention logits.
        embedding_scale: Multiplies the token embeddings.
        qkv_bias, output_bias, mlp_bias: Which projections have a bias.
        overflows_float16: The published weights give activations beyond float16's range.
        vision: The image encoder, if there is one.
    """

    vocab_size: int
    width: int
    mlp_width: int
    layers: tuple[Layer, ...]
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_epsilon: float
    tied_head: bool
    attention_scale: float
    embedding_scale: float = 1.0
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    overflows_float16: bool = False
    vision: VisionConfig | None = None

    @property
    def causal(self) -> bool:
        return not isinstance(self.layers[0], BidirectionalLayer)

    def of_layer(self, layer: Layer) -> Self:
        """The config with the shape of this layer's heads."""
        if not isinstance(layer, AttentionLayer):
            return self
        return dataclasses.replace(self, kv_heads=layer.kv_heads, head_dim=layer.head_dim)

    @property
    def activation_width(self) -> int:
        """An estimate of the peak activations per token, in float32 values."""
        widths = []
        for layer in set(self.layers):
            shape = self.of_layer(layer)
            widths.append(2 * (shape.heads + shape.kv_heads) * shape.head_dim)
            if isinstance(layer, LatentLayer):
                widths.append(3 * self.heads * layer.latent.width)
            if layer.recurrence:
                widths.append(6 * layer.recurrence.spec.channels)
            if layer.experts:
                widths.append(2 * layer.experts.chosen * self.width + 3 * layer.experts.width)
            else:
                widths.append(3 * self.mlp_width)
        return max(widths) + 2 * self.width
