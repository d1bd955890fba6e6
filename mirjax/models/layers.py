"""The layers that families share. Matmuls and attention run in the weights' dtype, and all else in float32."""

import functools
from collections.abc import Mapping
from typing import Protocol, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax.models.rope import Rotation, rotate
from mirjax.models.settings import ModelConfig
from mirjax.models.weight import Scope

Hidden = Float[Array, "tokens width"]
Heads = Float[Array, "tokens heads dim"]
LayerIndex = int | Int[Array, ""]
_STRIP = 64


class Memory(Protocol):
    """What layers remember of earlier tokens. It is a pytree, and each call returns its next value."""

    def attend(self, layer: LayerIndex, q: Heads, k: Heads, v: Heads, *, scale: float) -> tuple[Heads, Self]:
        """Remembers `k` and `v`, and attends causally within each token's own sequence."""


def matmul(x: Float[Array, "tokens in"], weight: Array, *, axis: int = 0) -> Float[Array, "tokens out"]:
    """Contracts with `axis` of the weight. Accelerators would round float32 inputs at the default precision."""
    precision = lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
    dot = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    x = x.astype(weight.dtype)

    def whole() -> Array:
        return dot("ti,oi->to" if axis else "ti,io->to", x, weight)

    def in_strips() -> Array:
        """A CPU reads the weight for one row a fifth sooner if each core takes strips that lie together."""
        return dot("sti,sio->sto", x.reshape(-1, 1, _STRIP), weight.reshape(-1, _STRIP, weight.shape[1])).sum(0)

    if len(x) == 1 and axis == 0 and len(weight) % _STRIP == 0:
        return lax.platform_dependent(cpu=in_strips, default=whole)
    return whole()


class Linear(nnx.Module):
    """One matmul for all the named projections of one input, with their outputs side by side."""

    def __init__(self, scope: Scope, width: int, outputs: Mapping[str, int], *, bias: bool = False) -> None:
        self.kernel = scope.weight({f"{name}.weight": (n, width) for name, n in outputs.items()}, transposed=True)
        self.bias = scope.weight({f"{name}.bias": (n,) for name, n in outputs.items()}) if bias else None

    def __call__(self, x: Hidden) -> Hidden:
        y = matmul(x, self.kernel[...])
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, scope: Scope, width: int, epsilon: float) -> None:
        self.scale, self.epsilon = scope.weight({"weight": (width,)}), epsilon

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon) * self.scale[...]


class Attention(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig) -> None:
        self.heads, self.kv_heads, self.dim = config.heads, config.kv_heads, config.head_dim
        q, kv = self.heads * self.dim, self.kv_heads * self.dim
        self.qkv = Linear(scope, config.width, {"q_proj": q, "k_proj": kv, "v_proj": kv}, bias=config.qkv_bias)
        self.output = Linear(scope, q, {"o_proj": config.width}, bias=config.output_bias)
        self.q_norm = RMSNorm(scope / "q_norm", self.dim, config.norm_epsilon) if config.qk_norm else None
        self.k_norm = RMSNorm(scope / "k_norm", self.dim, config.norm_epsilon) if config.qk_norm else None

    def __call__(self, x: Hidden, rotation: Rotation, memory: Memory, layer: LayerIndex) -> tuple[Hidden, Memory]:
        # Without the barrier, a TPU folds the reshape into the matmul, and copies every layer's kernel to do so.
        heads = lax.optimization_barrier(self.qkv(x)).reshape(len(x), -1, self.dim)
        q, k, v = jnp.split(heads, [self.heads, self.heads + self.kv_heads], axis=1)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = (each.astype(self.qkv.kernel.dtype) for each in (rotate(q, rotation), rotate(k, rotation), v))
        out, memory = memory.attend(layer, q, k, v, scale=self.dim**-0.5)
        return self.output(out.reshape(len(x), -1)), memory


class GatedMLP(nnx.Module):
    """SwiGLU (arXiv 2002.05202)."""

    def __init__(self, scope: Scope, config: ModelConfig) -> None:
        inner = config.mlp_width
        self.gate_up = Linear(scope, config.width, {"gate_proj": inner, "up_proj": inner}, bias=config.mlp_bias)
        self.down = Linear(scope, inner, {"down_proj": config.width}, bias=config.mlp_bias)

    def __call__(self, x: Hidden) -> Hidden:
        gate, up = jnp.split(self.gate_up(x), 2, axis=-1)
        return self.down(jax.nn.silu(gate) * up)


class Block(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig) -> None:
        self.attention_norm = RMSNorm(scope / "input_layernorm", config.width, config.norm_epsilon)
        self.attention = Attention(scope / "self_attn", config)
        self.mlp_norm = RMSNorm(scope / "post_attention_layernorm", config.width, config.norm_epsilon)
        self.mlp = GatedMLP(scope / "mlp", config)

    def __call__(self, x: Hidden, rotation: Rotation, memory: Memory, layer: LayerIndex) -> tuple[Hidden, Memory]:
        attended, memory = self.attention(self.attention_norm(x), rotation, memory, layer)
        x = x + attended
        return x + self.mlp(self.mlp_norm(x)), memory
