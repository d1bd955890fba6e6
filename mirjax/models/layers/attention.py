"""Grouped-query self-attention, and the variants that several families share."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from mirjax.config.parallel import TENSOR_AXIS
from mirjax.models.axes import Axis, local_heads
from mirjax.models.config import ModelConfig
from mirjax.models.hooks.sites import ATTN_OUT, HEAD_OUT
from mirjax.models.layers.core import Heads, Hidden, Linear, Memory, Place, RMSNorm
from mirjax.models.layers.rope import rotate
from mirjax.models.weight import Scope


def head_axes(config: ModelConfig) -> tuple[Axis, Axis]:
    """The dimension of the queries, and that of the keys or the values."""
    return Axis("heads", config.heads, config.head_dim), Axis("kv_heads", config.kv_heads, config.head_dim)


def combine_heads(attended: Heads, heads: int, output: Linear, place: Place) -> Hidden:
    """Applies the `output` projection to this device's share of so many `heads`, between their two hook sites."""
    attended = place.sites(HEAD_OUT, attended, size=heads)
    return place.sites(ATTN_OUT, output(attended.reshape(len(attended), -1)))


class Attention(nnx.Module):
    """Grouped-query self-attention with RoPE. A variant overrides `project` or `attend`, or replaces a `Linear`.

    With a `soft_cap`, the scaled scores stay within ±`soft_cap`.
    """

    profile_name: ClassVar[str] = "attention"

    def __init__(self, scope: Scope, config: ModelConfig, window: int | None, *, soft_cap: float | None = None) -> None:
        _, self.kv_heads = local_heads(scope.split, config.heads, config.kv_heads)
        self.all_heads, self.head_dim, self.scale = config.heads, config.head_dim, config.attention_scale
        self.window, self.soft_cap = window, soft_cap
        q, kv = head_axes(config)
        self.qkv = Linear(scope, config.width, {"q_proj": q, "k_proj": kv, "v_proj": kv}, bias=config.qkv_bias)
        self.output = Linear(scope, q, {"o_proj": config.width}, bias=config.output_bias)

    def __call__(self, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
        q, k, v = self.project(x)
        attended, memory = self.attend(q, k, v, place, memory)
        return combine_heads(attended, self.all_heads, self.output, place), memory

    def projected_heads(self, x: Hidden) -> Heads:
        """The output of `qkv`, head by head."""
        # Without the barrier, a TPU folds the reshape into the matmul, and copies every layer's kernel to do so.
        return lax.optimization_barrier(self.qkv(x)).reshape(len(x), -1, self.head_dim)

    def project(self, x: Hidden) -> tuple[Heads, Heads, Heads]:
        """The queries, keys and values of this device's heads, before RoPE."""
        heads = self.projected_heads(x)
        q, k, v = jnp.split(heads, [heads.shape[1] - 2 * self.kv_heads, heads.shape[1] - self.kv_heads], axis=1)
        return q, k, v

    def attend(
        self, q: Heads, k: Heads, v: Heads, place: Place, memory: Memory, **options: Any
    ) -> tuple[Heads, Memory]:
        """Applies RoPE, and attends through the KV cache. `options` go to `Memory.attend`."""
        dtype = self.qkv.kernel.dtype
        if self.window is not None:
            options["window"] = self.window
        if self.soft_cap is not None:
            options["soft_cap"] = self.soft_cap
        if place.kept_rotation is not None:
            options["kept_q"] = rotate(q, place.kept_rotation).astype(dtype)
        if (rotation := place.rotation) is not None:
            q, k = jax.tree.map(lambda heads: rotate(heads, rotation), (q, k))  # A layer that shares K has None.
        q, k, v = jax.tree.map(lambda heads: heads.astype(dtype), (q, k, v))
        arguments, options = (place.cache_index, q, k, v), {"scale": self.scale, **options}
        attended, memory = memory.attend(*arguments, **options)
        return place.sites.attention(attended, self.all_heads, lambda: memory.pattern(*arguments, **options)), memory


class QKNormAttention(Attention):
    """Attention with a `norm` on each query head and key head, before RoPE."""

    def __init__(self, scope: Scope, config: ModelConfig, window: int | None, norm: type[RMSNorm] = RMSNorm) -> None:
        super().__init__(scope, config, window)
        self.q_norm = norm(scope / "q_norm", config.head_dim, config)
        self.k_norm = norm(scope / "k_norm", config.head_dim, config)

    def project(self, x: Hidden) -> tuple[Heads, Heads, Heads]:
        q, k, v = super().project(x)
        return self.q_norm(q), self.k_norm(k), v


class SharedKVAttention(Attention):
    """Attention with no K and V of its own, for a layer that `shares_kv`. It reads those of an earlier layer."""

    def __init__(self, scope: Scope, config: ModelConfig, window: int | None) -> None:
        super().__init__(scope, config, window)
        self.qkv = Linear(scope, config.width, {"q_proj": head_axes(config)[0]}, bias=config.qkv_bias)

    def project(self, x: Hidden) -> tuple[Heads, Any, Any]:
        return self.projected_heads(x), None, None


class AllHeadsNorm(nnx.Module):
    """An RMSNorm over all the heads of `axis` together, which other devices may hold some of."""

    def __init__(self, scope: Scope, axis: Axis, config: ModelConfig) -> None:
        self.scale, self.epsilon = scope.weight({"weight": (axis,)}), config.norm_epsilon
        self.sharded = scope.split.tensor > 1

    def __call__(self, x: Heads) -> Heads:
        mean_square = jnp.mean(x * x, axis=(1, 2), keepdims=True)
        if self.sharded:
            mean_square = lax.pmean(mean_square, TENSOR_AXIS)
        return x * lax.rsqrt(mean_square + self.epsilon) * self.scale[...].reshape(x.shape[1:])
