"""A decoder-only transformer over packed tokens."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax.cache_spec import AttentionSpec
from mirjax.models.layers import Block, Hidden, Linear, Memory, RMSNorm, matmul
from mirjax.models.rope import rotation
from mirjax.models.settings import ModelConfig
from mirjax.models.weight import Scope


class Decoder(nnx.Module):
    """It is built with shapes in place of weights. With `scan_layers`, one block holds every layer's weights."""

    def __init__(self, config: ModelConfig, dtype: np.dtype, *, scan_layers: bool) -> None:
        self.config, self.scan_layers = config, scan_layers
        scope = Scope(dtype)
        self.embedding = scope.weight({"model.embed_tokens.weight": (config.vocab_size, config.width)})
        if scan_layers:
            scopes = [dataclasses.replace(scope, stack=config.layers) / "model.layers.{}"]
        else:
            scopes = [scope / f"model.layers.{layer}" for layer in range(config.layers)]
        self.blocks = nnx.List([Block(each, config) for each in scopes])
        self.norm = RMSNorm(scope / "model.norm", config.width, config.norm_epsilon)
        self.head = None if config.tied_head else Linear(scope, config.width, {"lm_head": config.vocab_size})

    @property
    def cache_specs(self) -> tuple[AttentionSpec, ...]:
        return (AttentionSpec(self.config.layers, self.config.heads, self.config.kv_heads, self.config.head_dim),)

    def hidden(
        self, tokens: Int[Array, " tokens"], positions: Int[Array, " tokens"], memory: Memory
    ) -> tuple[Hidden, Memory]:
        """The last layer's output for each token."""
        # Without the barrier, a CPU widens a whole bfloat16 table ahead of the decode loop.
        table, tokens = lax.optimization_barrier((self.embedding[...], tokens))
        x, turn = table[tokens].astype(jnp.float32), rotation(self.config.rope, positions)
        if not self.scan_layers:
            for layer, block in enumerate(self.blocks):
                x, memory = block(x, turn, memory, layer)
            return x, memory
        graph, stack = nnx.split(self.blocks[0])

        def run(carry: tuple[Hidden, Memory], own: tuple[nnx.State, Array]) -> tuple[tuple[Hidden, Memory], None]:
            (x, memory), (weights, layer) = carry, own
            return nnx.merge(graph, weights)(x, turn, memory, layer), None

        return lax.scan(run, (x, memory), (stack, jnp.arange(self.config.layers)))[0]

    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        x = self.norm(hidden)
        return matmul(x, self.embedding[...], axis=1) if self.head is None else self.head(x)
