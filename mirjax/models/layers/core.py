"""The layers that families share. Matmuls and attention run in the weights' dtype, and all else in float32."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.config.parallel import TENSOR_AXIS, Split
from mirjax.models.axes import Axis, Dimension, held_heads
from mirjax.models.int8 import Int8
from mirjax.models.layers.activations import geglu, swiglu
from mirjax.models.layers.rope import Rotation, rotate
from mirjax.models.layers.scan import LayerOf
from mirjax.models.settings import ModelConfig
from mirjax.models.weight import TRANSPOSED, Layout, Matmul, Scope
from mirjax_kernels import native_linear

Hidden = Float[Array, "tokens width"]
Heads = Float[Array, "tokens heads dim"]
LayerIndex = int | Int[Array, ""]
_STRIP = 64


class Memory(Protocol):
    """What layers remember of earlier tokens. It is a pytree, and each call returns its next value."""

    def attend(
        self,
        layer: LayerIndex,
        q: Heads,
        k: Heads,
        v: Heads,
        *,
        scale: float,
        window: int | None = None,
        sinks: Float[Array, " heads"] | None = None,
        kept_q: Heads | None = None,
    ) -> tuple[Heads, Self]:
        """Remembers `k` and `v`, and attends causally within each token's own sequence.

        Args:
            layer: The index among the layers with this `window`.
            window: A query sees so many of the latest keys, its own included. It names one of the model's cache specs.
            sinks: A logit for each head, which takes its share of the softmax and has no value.
            kept_q: The queries as they meet the first keys, which a sliding context keeps.
        """

    def recur(
        self,
        layer: LayerIndex,
        x: Float[Array, "tokens channels"],
        log_decay: Float[Array, "tokens heads"],
        beta: Float[Array, "tokens heads"],
        conv_weight: Float[Array, "taps channels"],
    ) -> tuple[Heads, Self]:
        """Runs a causal convolution and then the gated delta rule, from the state of each token's own sequence.

        Args:
            layer: The index among the recurrent layers.
            x: Q, K and V side by side, before the convolution.
            log_decay: The log of the share of its state that each value head keeps.
            beta: How far the state moves to the token's value.
        """


def observe(memory: Any, layer: LayerIndex, x: Hidden) -> tuple[Hidden, Any]:
    """A memory may have this method too, to see or change the embeddings (layer 0) and each block's output."""
    return memory.observe(layer, x) if hasattr(memory, "observe") else (x, memory)


class MoeBackend(NamedTuple):
    """The back end of the experts' grouped matmuls. A memory may name one in its attribute `moe_backend`."""

    implementation: str = "xla"
    interpret: bool = False


class Place(NamedTuple):
    """Where a layer's tokens are in their sequences, and where the layer is in the model.

    Under `lax.scan`, `repeat` counts the trips, and so indexes any weights that the scan leaves stacked. In
    `training` it leaves none so, and the backward pass computes each layer again from its input.
    """

    rotation: Rotation
    kept_rotation: Rotation | None
    live: Bool[Array, " tokens"] | None
    index_in_memory: LayerIndex = 0
    repeat: Int[Array, ""] | None = None
    training: bool = False
    moe_backend: MoeBackend = MoeBackend()


def matmul(x: Float[Array, "tokens in"], weight: Array | Int8, *, axis: int = 0) -> Float[Array, "tokens out"]:
    """Contracts with `axis` of the weight. Accelerators would round float32 inputs at the default precision."""
    if isinstance(weight, Int8):
        return weight.product(x, axis, functools.partial(matmul, axis=axis))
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


def project(x: Float[Array, "tokens in"], weight: Array | Int8 | LayerOf, layout: Layout) -> Float[Array, "tokens out"]:
    """By a weight that is `projected`, whichever way it lies."""
    weight, layer = (weight.stack, weight.index) if isinstance(weight, LayerOf) else (weight, None)
    if layout.matmul is Matmul.INTEGER and isinstance(weight, Int8):
        return weight.integer_product(x)
    if not layout.native:
        return matmul(x, weight, axis=0 if layout.pattern == TRANSPOSED else 1)
    if isinstance(weight, Int8):
        scales = weight.scales if layer is None else weight.scales[layer]
        return native_linear(x, weight.codes, layer) * scales.reshape(-1)
    return native_linear(x, weight, layer)


class Linear(nnx.Module):
    """One matmul for all the named projections of one input, with their outputs side by side.

    Where the input is cut, the devices add up their products, and each has the whole output. A `precise` one is
    never quantised.
    """

    def __init__(
        self,
        scope: Scope,
        width: Dimension,
        outputs: Mapping[str, Dimension],
        *,
        bias: bool = False,
        precise: bool = False,
    ) -> None:
        self.partial = not isinstance(width, int) and scope.split.tensor > 1
        self.kernel = scope.weight(
            {f"{name}.weight": (n, width) for name, n in outputs.items()},
            TRANSPOSED,
            summed=None if precise else (-2, width),
            projected=True,
        )
        self.bias = scope.weight({f"{name}.bias": (n,) for name, n in outputs.items()}) if bias else None

    def __call__(self, x: Hidden) -> Hidden:
        y = project(x, self.kernel.get_value(), self.kernel.layout)
        y = lax.psum(y, TENSOR_AXIS) if self.partial else y
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, scope: Scope, width: int, config: ModelConfig, *, offset: bool = True) -> None:
        self.scale = scope.weight({"weight": (width,)})
        self.epsilon, self.offset = config.norm_epsilon, config.norm_offset if offset else 0.0

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        scale = self.scale[...].astype(jnp.float32) + self.offset if self.offset else self.scale[...]
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon) * scale


class LayerNorm(nnx.Module):
    def __init__(self, scope: Scope, width: int, epsilon: float) -> None:
        self.scale, self.bias = scope.weight({"weight": (width,)}), scope.weight({"bias": (width,)})
        self.epsilon = epsilon

    def __call__(self, x: Hidden) -> Hidden:
        x = x - jnp.mean(x, axis=-1, keepdims=True)
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon) * self.scale[...] + self.bias[...]


class Attention(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig, window: int | None) -> None:
        (_, self.kv_heads), self.dim = held_heads(scope.split, config.heads, config.kv_heads), config.head_dim
        self.scale, self.window, self.gated = config.attention_scale, window, config.gated_attention
        q, kv = Axis("heads", config.heads, self.dim), Axis("kv_heads", config.kv_heads, self.dim)
        outputs = {"q_proj": Axis("heads", config.heads, 2 * self.dim) if self.gated else q, "k_proj": kv, "v_proj": kv}
        self.qkv = Linear(scope, config.width, outputs, bias=config.qkv_bias)
        self.output = Linear(scope, q, {"o_proj": config.width}, bias=config.output_bias)
        self.q_norm = RMSNorm(scope / "q_norm", self.dim, config) if config.qk_norm else None
        self.k_norm = RMSNorm(scope / "k_norm", self.dim, config) if config.qk_norm else None
        self.sinks = scope.weight({"sinks": (Axis("heads", config.heads),)}) if config.sinks else None

    def __call__(self, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
        # Without the barrier, a TPU folds the reshape into the matmul, and copies every layer's kernel to do so.
        heads = lax.optimization_barrier(self.qkv(x)).reshape(len(x), -1, self.dim)
        q, k, v = jnp.split(heads, [heads.shape[1] - 2 * self.kv_heads, heads.shape[1] - self.kv_heads], axis=1)
        q, gate = (q[:, ::2], q[:, 1::2]) if self.gated else (q, None)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        dtype = self.qkv.kernel.dtype
        options: dict[str, Any] = {} if self.window is None else {"window": self.window}
        if self.sinks is not None:
            options["sinks"] = self.sinks[...]
        if place.kept_rotation is not None:
            options["kept_q"] = rotate(q, place.kept_rotation).astype(dtype)
        q, k, v = (each.astype(dtype) for each in (rotate(q, place.rotation), rotate(k, place.rotation), v))
        out, memory = memory.attend(place.index_in_memory, q, k, v, scale=self.scale, **options)
        out = out if gate is None else out * jax.nn.sigmoid(gate)
        return self.output(out.reshape(len(x), -1)), memory


class GatedMLP(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig, width: int) -> None:
        self.activation, inner = geglu if config.gelu else swiglu, Axis("mlp", width)
        self.gate_up = Linear(scope, config.width, {"gate_proj": inner, "up_proj": inner}, bias=config.mlp_bias)
        self.down = Linear(scope, inner, {"down_proj": config.width}, bias=config.mlp_bias)

    def __call__(self, x: Hidden, place: Place) -> Hidden:
        return self.down(self.activation(self.gate_up(x)))


@jax.named_scope("embed")
def look_up(table: Float[Array, "held width"], tokens: Int[Array, " tokens"], split: Split) -> Hidden:
    """Each token's row in float32. That of a negative token means nothing."""
    if split.tensor == 1:
        return table[tokens].astype(jnp.float32)
    rows = tokens - lax.axis_index(TENSOR_AXIS) * len(table)
    own = jnp.where(((rows >= 0) & (rows < len(table)))[:, None], table[rows].astype(jnp.float32), 0)
    return lax.psum(own, TENSOR_AXIS)


def whole_logits(own: Float[Array, "tokens held"], vocab_size: int, split: Split) -> Float[Array, "tokens vocab"]:
    return own if split.tensor == 1 else lax.all_gather(own, TENSOR_AXIS, axis=1, tiled=True)[:, :vocab_size]
