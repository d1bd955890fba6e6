"""What the engine needs of a model that only embeds."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from mirjax.config.parallel import Split
from mirjax.models.layers.core import Heads, Hidden, LayerIndex, MoeBackend
from mirjax.models.layers.decoder import Decoder
from mirjax.models.settings import BidirectionalLayer, ModelConfig, Settings
from mirjax.models.weight import bytes_of
from mirjax_kernels.attention.packed import packed_attention

Segments = Int[Array, " segments"]


class Encoder(nnx.Module):
    """Reads whole texts, packed end to end. It keeps no KV cache, and has no head."""

    config: Any
    split: Split
    cache_specs: tuple[()] = ()

    def stored_name(self, name: str) -> str:
        """The name that the model knows a checkpoint's tensor by."""
        raise NotImplementedError

    def public_name(self, name: str) -> str:
        return name

    @property
    def weight_bytes(self) -> int:
        return bytes_of(self)

    def encode(
        self,
        tokens: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
        starts: Segments,
        lens: Segments,
        moe_backend: MoeBackend | None = None,
    ) -> Hidden:
        """The last hidden state of texts that each count `positions` from 0. The rows of padding mean nothing."""
        raise NotImplementedError


_MASKED = -1e30


def read_direction(config: ModelConfig, settings: Settings) -> ModelConfig:
    """Applies `is_causal`, which transformers acts on in every family of decoder."""
    text = settings.text_model
    if text is not settings:
        settings.require("is_causal", settings.get("is_causal") is None, "absent here; move it into text_config")
    # With a null, transformers' answer depends on the attention kernel and on the padding.
    text.require("is_causal", isinstance(text.values.get("is_causal", True), bool), "true or false")
    if text.flag("is_causal", True):
        return config
    text.require("is_causal", not config.sinks, "true in a model with attention sinks")
    text.require("is_causal", config.vision is None, "true in a model with an image encoder")
    recurrent = any(layer.recurrence for layer in config.layers)
    text.require("is_causal", not recurrent, "true in a model with recurrent layers")
    return bidirectional(config)


def bidirectional(config: ModelConfig) -> ModelConfig:
    return dataclasses.replace(config, layers=tuple(BidirectionalLayer(**vars(layer)) for layer in config.layers))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedMemory:
    """Attends in both directions within each packed text, and keeps no KV cache."""

    starts: Segments
    lens: Segments
    moe_backend: MoeBackend = dataclasses.field(metadata={"static": True})

    def attend(
        self, layer: LayerIndex, q: Heads, k: Heads, v: Heads, *, scale: float, window: int | None = None
    ) -> tuple[Heads, "PackedMemory"]:
        heads = q.shape[1]
        k, v = (jnp.repeat(x, heads // x.shape[1], axis=1) for x in (k, v))
        bias = None if window is None or window >= len(q) - 1 else _window_bias(heads, window)
        return packed_attention(q, k, v, self.starts, self.lens, scale=scale, bias=bias), self


def _window_bias(heads: int, window: int) -> Float[Array, "heads distances"]:
    """A relative bias that masks keys more than `window` away. Its two ends stand for all greater distances."""
    bias = np.pad(np.zeros(2 * window + 1, np.float32), 1, constant_values=_MASKED)
    return jnp.broadcast_to(bias, (heads, len(bias)))


class BidirectionalDecoder(Encoder):
    """Runs a decoder's layers as the engine runs BERT: over whole texts, with no KV cache and no sampling."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.split, self.config = decoder, decoder.split, decoder.config

    @property
    def embedding(self) -> Any:
        return self.decoder.embedding

    def stored_name(self, name: str) -> str:
        return self.decoder.stored_name(name)

    def encode(
        self,
        tokens: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
        starts: Segments,
        lens: Segments,
        moe_backend: MoeBackend | None = None,
    ) -> Hidden:
        memory: Any = PackedMemory(starts, lens, moe_backend or MoeBackend())
        live = jnp.arange(len(tokens)) < lens.sum()
        return self.decoder.norm(self.decoder.hidden(tokens, positions, memory, live=live)[0])
