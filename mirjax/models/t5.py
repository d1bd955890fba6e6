"""T5 (arXiv 1910.10683) and Flan-T5: an encoder that runs once for a source, and a decoder over packed tokens."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.config.parallel import Split
from mirjax.kv_cache.specs import AttentionSpec, CrossSpec
from mirjax.models.axes import UNSPLIT, Axis, held_heads
from mirjax.models.layers import Hidden, Linear, project
from mirjax.models.repeated import Repeated
from mirjax.models.t5_config import EMBEDDING, T5Config, read, stored_name
from mirjax.models.t5_layers import CrossMemory, DecoderBlock, EncoderBlock, Norm, RelativeBias, Segments
from mirjax.models.vocabulary import look_up, whole_logits
from mirjax.models.weight import Scope, Weight, bytes_of

__all__ = ["T5", "T5Config", "read", "stored_name"]

LayerHeads = Float[Array, "layers rows heads dim"]


class SourceEncoder(nnx.Module):
    """It also holds the decoder's cross K and V projections, since they too run once for a source."""

    def __init__(self, scope: Scope, config: T5Config, *, scan_layers: bool) -> None:
        self.config, self.split, inner = config, scope.split, Axis("heads", config.heads, config.head_dim)
        self.embedding = scope.weight({EMBEDDING: (Axis("vocab", config.vocab_size), config.width)}, projected=True)
        self.bias = RelativeBias(scope / "encoder", config, causal=False)
        block = functools.partial(EncoderBlock, config=config)
        self.stack = Repeated(scope / "encoder.block", config.encoder_layers, block, scan_layers=scan_layers)
        self.norm = Norm(scope / "encoder.final_layer_norm", config)
        cross = scope / "decoder.block" / range(config.decoder_layers) / "layer.1.EncDecAttention"
        self.keys, self.values = Linear(cross, config.width, {"k": inner}), Linear(cross, config.width, {"v": inner})

    def input_shapes(self, rows: int) -> tuple[jax.ShapeDtypeStruct]:
        return (jax.ShapeDtypeStruct((rows,), jnp.int32),)

    def __call__(
        self, inputs: tuple[Int[Array, " rows"]], starts: Segments, lens: Segments
    ) -> tuple[LayerHeads, LayerHeads]:
        """Every decoder layer's K and V for packed sources. The rows of padding mean nothing."""
        (tokens,) = inputs
        x = self.norm(self.stack(look_up(self.embedding[...], tokens, self.split), starts, lens, self.bias()))

        def heads(kernel: Array) -> Float[Array, "rows heads dim"]:
            projected = project(x, kernel, self.keys.kernel.layout)
            return projected.astype(kernel.dtype).reshape(len(x), -1, self.config.head_dim)

        return lax.map(heads, self.keys.kernel[...]), lax.map(heads, self.values.kernel[...])


class T5(nnx.Module):
    """It is built with shapes in place of weights. With `scan_layers`, the layers of a stack share their code."""

    stored_name = staticmethod(stored_name)

    def __init__(self, config: T5Config, dtype: np.dtype, *, scan_layers: bool, split: Split = UNSPLIT) -> None:
        self.config, self.split, scope = config, split, Scope(dtype, split)
        self.encoder = SourceEncoder(scope, config, scan_layers=scan_layers)
        self.bias = RelativeBias(scope / "decoder", config, causal=True)
        block = functools.partial(DecoderBlock, config=config)
        self.stack = Repeated(scope / "decoder.block", config.decoder_layers, block, scan_layers=scan_layers)
        self.norm = Norm(scope / "decoder.final_layer_norm", config)
        vocab = Axis("vocab", config.vocab_size)
        self.head = None if config.tied_head else Linear(scope, config.width, {"lm_head": vocab})

    def public_name(self, name: str) -> str:
        return "shared.weight" if name == EMBEDDING else name

    @property
    def embedding(self) -> Weight:
        return self.encoder.embedding

    @property
    def cache_specs(self) -> tuple[AttentionSpec, CrossSpec]:
        config = self.config
        sizes = config.decoder_layers, *held_heads(self.split, config.heads, config.kv_heads), config.head_dim
        return AttentionSpec(*sizes), CrossSpec(*sizes)

    @property
    def weight_bytes(self) -> int:
        return bytes_of(self)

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
        """The last layer's output. It takes a `Decoder`'s arguments, but only the memory's distances place a token."""
        # Without the barrier, a CPU widens a whole bfloat16 table ahead of the decode loop.
        table, tokens = lax.optimization_barrier((self.embedding[...], tokens))
        return self.stack((look_up(table, tokens, self.split), memory), self.bias())

    @jax.named_scope("logits")
    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        x = self.norm(hidden) * self.config.head_scale
        own = project(x, self.embedding[...], self.embedding.layout) if self.head is None else self.head(x)
        return whole_logits(own, self.config.vocab_size, self.split)
