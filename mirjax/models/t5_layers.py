"""T5's layers. None has a bias vector, and attention is not scaled."""

from typing import Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax.models.activations import ACTIVATIONS
from mirjax.models.axes import Axis
from mirjax.models.layers import Heads, Hidden, LayerIndex, Linear, RMSNorm
from mirjax.models.t5_config import T5Config, activation_of
from mirjax.models.weight import Scope
from mirjax_kernels.attention.packed import packed_attention

Bias = Float[Array, "heads distances"]
Segments = Int[Array, " segments"]


class CrossMemory(Protocol):
    """What a decoder remembers of its own tokens, and of its source."""

    def attend(
        self, layer: LayerIndex, q: Heads, k: Heads, v: Heads, *, scale: float, bias: Bias
    ) -> tuple[Heads, Self]:
        """Remembers `k` and `v`, and attends causally, with `bias` by the distance from query to key."""

    def cross(self, layer: LayerIndex, q: Heads, *, scale: float) -> Heads:
        """Attends to the whole of each token's own source."""


class Norm(RMSNorm):
    def __init__(self, scope: Scope, config: T5Config) -> None:
        self.scale = scope.weight({"weight": (config.width,)})
        self.epsilon, self.offset = config.norm_epsilon, 0.0


class RelativeBias(nnx.Module):
    """The first layer of a stack stores it, and all its layers use it."""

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
    """The norm and the matmuls around one attention. `inputs` names those that come before it."""

    def __init__(self, scope: Scope, kind: str, inputs: str, config: T5Config) -> None:
        heads = Axis("heads", config.heads, config.head_dim)
        self.heads, self.dim = heads.held(scope.split), config.head_dim
        self.norm = Norm(scope / "layer_norm", config)
        self.inputs = Linear(scope / kind, config.width, dict.fromkeys(inputs, heads))
        self.output = Linear(scope / kind, heads, {"o": config.width})

    def split(self, x: Hidden) -> tuple[Heads, ...]:
        # Without the barrier, a TPU folds the reshape into the matmul, and copies every layer's kernel to do so.
        heads = lax.optimization_barrier(self.inputs(self.norm(x))).astype(self.inputs.kernel.dtype)
        return tuple(jnp.unstack(heads.reshape(len(x), -1, self.heads, self.dim), axis=1))

    def merge(self, heads: Heads) -> Hidden:
        return self.output(heads.reshape(len(heads), -1))


class MLP(nnx.Module):
    def __init__(self, scope: Scope, config: T5Config) -> None:
        self.gated, names = config.gated, ("wi_0", "wi_1") if config.gated else ("wi",)
        self.activation = activation_of(config)
        self.norm, inner = Norm(scope / "layer_norm", config), Axis("mlp", config.mlp_width)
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
