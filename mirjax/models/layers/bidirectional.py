"""Bidirectional attention in a decoder, as in gte-Qwen2 and EmbeddingGemma. Such a model only embeds."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mirjax.models.config import BidirectionalLayer, Layer, LongRope, ModelConfig
from mirjax.models.layers.core import Heads, LayerIndex, MoeBackend, Segments
from mirjax.models.model import Abilities
from mirjax.models.settings import Settings
from mirjax_kernels.attention.packed import packed_attention

_MASKED = -1e30


def read_direction(config: ModelConfig, settings: Settings, abilities: Abilities) -> ModelConfig:
    """Applies `is_causal`, which transformers honours in every decoder family."""
    text = settings.text_model
    if text is not settings:
        settings.require("is_causal", settings.get("is_causal") is None, "absent here; move it into text_config")
    # With a null, transformers' answer depends on the attention kernel and on the padding.
    text.require("is_causal", isinstance(text.values.get("is_causal", True), bool), "true or false")
    if text.flag("is_causal", True):
        return config
    text.require("is_causal", not abilities.attention_sinks, "true in a model with attention sinks")
    text.require("is_causal", not abilities.images, "true in a model with an image encoder")
    text.require("is_causal", not abilities.recurrent, "true in a model with recurrent layers")
    long_rope = any(isinstance(layer.rope, LongRope) for layer in config.layers)
    text.require("is_causal", not long_rope, "true in a model with LongRoPE")
    plain = all(type(layer) in (Layer, BidirectionalLayer) for layer in config.layers)
    text.require("is_causal", plain, "true in a family with its own subclass of Layer")
    return bidirectional(config)


def bidirectional(config: ModelConfig) -> ModelConfig:
    """The same config with no causal mask."""
    return dataclasses.replace(config, layers=tuple(BidirectionalLayer(**vars(layer)) for layer in config.layers))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedMemory:
    """A `Memory` with no KV cache, which attends in both directions within each packed text."""

    starts: Segments
    lens: Segments
    moe_backend: MoeBackend = dataclasses.field(metadata={"static": True})

    def attend(
        self,
        layer: LayerIndex,
        q: Heads,
        k: Heads,
        v: Heads,
        *,
        scale: float,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> tuple[Heads, "PackedMemory"]:
        heads = q.shape[1]
        k, v = (jnp.repeat(x, heads // x.shape[1], axis=1) for x in (k, v))
        bias = None if window is None or window >= len(q) - 1 else _window_bias(heads, window)
        return packed_attention(q, k, v, self.starts, self.lens, scale=scale, soft_cap=soft_cap, bias=bias), self


def _window_bias(heads: int, window: int) -> Float[Array, "heads distances"]:
    """A relative bias that masks keys more than `window` away. Its two ends stand for all greater distances."""
    bias = np.pad(np.zeros(2 * window + 1, np.float32), 1, constant_values=_MASKED)
    return jnp.broadcast_to(bias, (heads, len(bias)))
