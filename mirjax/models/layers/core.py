"""The layers of a dense transformer: linear projections, norms, attention, the MLP, embedding lookup and logits.

Tokens of all requests are packed on one axis, with no batch axis. Matmuls and attention take their inputs in the
weights' dtype, and everything else is float32.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.config.parallel import TENSOR_AXIS, Split
from mirjax.models.axes import Axis, Dimension, local_heads
from mirjax.models.config import ModelConfig
from mirjax.models.int8 import Int8
from mirjax.models.layers.rope import Rotation, rotate
from mirjax.models.layers.scan import LayerOf
from mirjax.models.layers.sites import no_sites
from mirjax.models.lora_sites import LoraSite
from mirjax.models.weight import TRANSPOSED, Layout, Matmul, Scope
from mirjax_kernels import native_linear

Hidden = Float[Array, "tokens width"]
Heads = Float[Array, "tokens heads dim"]
LayerIndex = int | Int[Array, ""]
# The first rows, or the lengths, of sequences that are packed end to end.
Segments = Int[Array, " segments"]
_STRIP = 64


class Memory(Protocol):
    """The KV cache and recurrent state, as a layer sees them. It is a pytree, and each call returns its next value.

    The engine's is paged. Training and encoders pass one that caches nothing.
    """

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
        """Writes `k` and `v` to the KV cache, and runs causal attention within each token's sequence.

        Args:
            layer: The layer's index among those with this `window`.
            window: The sliding window, the query's token included. It selects one of the model's cache specs.
            sinks: A learned logit for each head, which takes part in the softmax and has no value.
            kept_q: In a sliding context, the queries as rotated for the first keys, which are never evicted.
        """

    def recur(
        self,
        layer: LayerIndex,
        x: Float[Array, "tokens channels"],
        log_decay: Float[Array, "tokens heads"],
        beta: Float[Array, "tokens heads"],
        conv_weight: Float[Array, "taps channels"],
    ) -> tuple[Heads, Self]:
        """Runs a causal convolution and then the gated delta rule, from the state of each token's sequence.

        Args:
            layer: The layer's index among the recurrent layers.
            x: Q, K and V concatenated, before the convolution.
            log_decay: The log of each value head's decay factor.
            beta: The delta rule's step size.
        """


def observe(memory: Any, layer: LayerIndex, x: Hidden) -> tuple[Hidden, Any]:
    """A hook on the residual stream. A memory with an `observe` method reads or edits it there.

    Layer 0 is the embeddings, and layer `n` is the output of block `n - 1`.
    """
    return memory.observe(layer, x) if hasattr(memory, "observe") else (x, memory)


class MoeBackend(NamedTuple):
    """The kernel for the experts' grouped matmuls. A memory may choose one with an attribute `moe_backend`."""

    implementation: str = "xla"
    interpret: bool = False


class Place(NamedTuple):
    """What a block needs besides its input and the memory: its tokens' positions, and its own place in the model.

    Attributes:
        rotation: RoPE's cosines and sines for each token, or None in a layer with no RoPE.
        kept_rotation: In a sliding context, the same for the queries that attend to the first keys.
        live: False for padding, which is routed to no expert.
        cache_index: The layer's index among those with the same cache spec.
        repeat: The iteration of the `lax.scan` over layers. It indexes the weights that the scan leaves stacked.
        training: The block is rematerialised in the backward pass, and no weight is left stacked.
        sites: A layer passes a value through this under a name, so that it can be read or replaced.
    """

    rotation: Rotation | None
    kept_rotation: Rotation | None
    live: Bool[Array, " tokens"] | None
    cache_index: LayerIndex = 0
    repeat: Int[Array, ""] | None = None
    training: bool = False
    moe_backend: MoeBackend = MoeBackend()
    sites: Callable[[str, Array], Array] = no_sites


def matmul(x: Float[Array, "tokens in"], weight: Array | Int8, *, axis: int = 0) -> Float[Array, "tokens out"]:
    """Contracts `x` with `axis` of the weight, and accumulates in float32."""
    if isinstance(weight, Int8):
        return weight.product(x, axis, functools.partial(matmul, axis=axis))
    # At the default precision, accelerators round float32 inputs.
    precision = lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
    dot = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    x = x.astype(weight.dtype)

    def whole() -> Array:
        return dot("ti,oi->to" if axis else "ti,io->to", x, weight)

    def in_strips() -> Array:
        """For one token, a CPU is a fifth faster if each core reads contiguous strips of the weight."""
        return dot("sti,sio->sto", x.reshape(-1, 1, _STRIP), weight.reshape(-1, _STRIP, weight.shape[1])).sum(0)

    if len(x) == 1 and axis == 0 and len(weight) % _STRIP == 0:
        return lax.platform_dependent(cpu=in_strips, default=whole)
    return whole()


def project(x: Float[Array, "tokens in"], weight: Array | Int8 | LayerOf, layout: Layout) -> Float[Array, "tokens out"]:
    """Multiplies by a `projected` weight, with the matmul that its layout names."""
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
    """One or more of a checkpoint's linear projections of the same input, fused into one matmul.

    Args:
        width: The input size. An `Axis` makes the layer row-parallel: it all-reduces, so its output is whole.
        outputs: Each projection's name and output size. An `Axis` makes it column-parallel. The results are
            concatenated in this order.
        precise: It is never quantised, as suits a router.

    Attributes:
        lora: Set by a trainer or a step that has adapters. Its `add` puts their output on the projection's.
    """

    lora: Any = None

    def __init__(
        self,
        scope: Scope,
        width: Dimension,
        outputs: Mapping[str, Dimension],
        *,
        bias: bool = False,
        precise: bool = False,
    ) -> None:
        self.row_parallel = not isinstance(width, int) and scope.split.tensor > 1
        self.kernel = scope.weight(
            {f"{name}.weight": (size, width) for name, size in outputs.items()},
            TRANSPOSED,
            summed=None if precise else (-2, width),
            projected=True,
        )
        self.bias = scope.weight({f"{name}.bias": (size,) for name, size in outputs.items()}) if bias else None

    @property
    def lora_sites(self) -> tuple[LoraSite, ...]:
        layout = self.kernel.layout
        if any(isinstance(axis, Axis) for axis in layout.stack):
            return ()
        parts = tuple((name.removesuffix(".weight"), outputs) for name, (outputs, _) in layout.parts)
        return (LoraSite(layout.parts[0][1][1], parts, layout),)

    def __call__(self, x: Hidden) -> Hidden:
        y = project(x, self.kernel.get_value(), self.kernel.layout)
        if self.lora is not None:
            y = self.lora.add(y, x, self.kernel.dtype)
        if self.row_parallel:
            y = lax.psum(y, TENSOR_AXIS)
        return y if self.bias is None else y + self.bias[...]


class NormConfig(Protocol):
    @property
    def norm_epsilon(self) -> float: ...


class RMSNorm(nnx.Module):
    """`x / rms(x) * weight`, over the last axis (arXiv 1910.07467)."""

    def __init__(self, scope: Scope, width: int, config: NormConfig) -> None:
        self.scale, self.epsilon = scope.weight({"weight": (width,)}), config.norm_epsilon

    def gain(self) -> Float[Array, " width"]:
        return self.scale[...]

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        gain = self.gain()
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon) * gain


class ZeroCenteredRMSNorm(RMSNorm):
    """`x / rms(x) * (1 + weight)`, as in Gemma and Qwen3-Next."""

    def gain(self) -> Float[Array, " width"]:
        return self.scale[...].astype(jnp.float32) + 1.0


class LayerNorm(nnx.Module):
    """`(x - mean) / std * weight + bias`, over the last axis (arXiv 1607.06450)."""

    def __init__(self, scope: Scope, width: int, epsilon: float) -> None:
        self.scale, self.bias = scope.weight({"weight": (width,)}), scope.weight({"bias": (width,)})
        self.epsilon = epsilon

    def __call__(self, x: Hidden) -> Hidden:
        x = x - jnp.mean(x, axis=-1, keepdims=True)
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon) * self.scale[...] + self.bias[...]


class Attention(nnx.Module):
    """Grouped-query self-attention with RoPE. A variant overrides `project` or `attend`, or replaces a `Linear`."""

    profile_name: ClassVar[str] = "attention"

    def __init__(self, scope: Scope, config: ModelConfig, window: int | None) -> None:
        _, self.kv_heads = local_heads(scope.split, config.heads, config.kv_heads)
        self.head_dim, self.scale, self.window = config.head_dim, config.attention_scale, window
        q, kv = Axis("heads", config.heads, config.head_dim), Axis("kv_heads", config.kv_heads, config.head_dim)
        self.qkv = Linear(scope, config.width, {"q_proj": q, "k_proj": kv, "v_proj": kv}, bias=config.qkv_bias)
        self.output = Linear(scope, q, {"o_proj": config.width}, bias=config.output_bias)

    def __call__(self, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
        q, k, v = self.project(x)
        attended, memory = self.attend(q, k, v, place, memory)
        return self.output(attended.reshape(len(x), -1)), memory

    def project(self, x: Hidden) -> tuple[Heads, Heads, Heads]:
        """The queries, keys and values of this device's heads, before RoPE."""
        # Without the barrier, a TPU folds the reshape into the matmul, and copies every layer's kernel to do so.
        heads = lax.optimization_barrier(self.qkv(x)).reshape(len(x), -1, self.head_dim)
        q, k, v = jnp.split(heads, [heads.shape[1] - 2 * self.kv_heads, heads.shape[1] - self.kv_heads], axis=1)
        return q, k, v

    def attend(
        self, q: Heads, k: Heads, v: Heads, place: Place, memory: Memory, **options: Any
    ) -> tuple[Heads, Memory]:
        """Applies RoPE, and attends through the KV cache. `options` go to `Memory.attend`."""
        dtype = self.qkv.kernel.dtype
        if self.window is not None:
            options["window"] = self.window
        if place.kept_rotation is not None:
            options["kept_q"] = rotate(q, place.kept_rotation).astype(dtype)
        if place.rotation is not None:
            q, k = rotate(q, place.rotation), rotate(k, place.rotation)
        q, k, v = q.astype(dtype), k.astype(dtype), v.astype(dtype)
        return memory.attend(place.cache_index, q, k, v, scale=self.scale, **options)


class QKNormAttention(Attention):
    """Attention with a `norm` on each query head and key head, before RoPE."""

    def __init__(self, scope: Scope, config: ModelConfig, window: int | None, norm: type[RMSNorm] = RMSNorm) -> None:
        super().__init__(scope, config, window)
        self.q_norm = norm(scope / "q_norm", config.head_dim, config)
        self.k_norm = norm(scope / "k_norm", config.head_dim, config)

    def project(self, x: Hidden) -> tuple[Heads, Heads, Heads]:
        q, k, v = super().project(x)
        return self.q_norm(q), self.k_norm(k), v


def swiglu(x: Float[Array, "tokens 2*inner"]) -> Float[Array, "tokens inner"]:
    """`silu(gate) * up`, of the two concatenated (arXiv 2002.05202)."""
    gate, up = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * up


def geglu(x: Float[Array, "tokens 2*inner"]) -> Float[Array, "tokens inner"]:
    """`gelu(gate) * up`, of the two concatenated, with GELU's tanh approximation."""
    gate, up = jnp.split(x, 2, axis=-1)
    return jax.nn.gelu(gate, approximate=True) * up


class GatedMLP(nnx.Module):
    """`down_proj(activation([gate_proj(x), up_proj(x)]))`, with an intermediate size of `width`."""

    def __init__(
        self, scope: Scope, config: ModelConfig, width: int, activation: Callable[[Array], Array] = swiglu
    ) -> None:
        self.activation, inner = activation, Axis("mlp", width)
        self.gate_up = Linear(scope, config.width, {"gate_proj": inner, "up_proj": inner}, bias=config.mlp_bias)
        self.down = Linear(scope, inner, {"down_proj": config.width}, bias=config.mlp_bias)

    def __call__(self, x: Hidden, place: Place) -> Hidden:
        return self.down(self.activation(self.gate_up(x)))


@jax.named_scope("embed")
def look_up(table: Float[Array, "local_vocab width"], tokens: Int[Array, " tokens"], split: Split) -> Hidden:
    """Embeds tokens in float32, from a table that is sharded by vocabulary. A negative token's row is undefined."""
    if split.tensor == 1:
        return table[tokens].astype(jnp.float32)
    rows = tokens - lax.axis_index(TENSOR_AXIS) * len(table)
    local = jnp.where(((rows >= 0) & (rows < len(table)))[:, None], table[rows].astype(jnp.float32), 0)
    return lax.psum(local, TENSOR_AXIS)


def gather_logits(
    local: Float[Array, "tokens local_vocab"], vocab_size: int, split: Split
) -> Float[Array, "tokens vocab"]:
    """All-gathers logits that are sharded by vocabulary, and drops the padding."""
    return local if split.tensor == 1 else lax.all_gather(local, TENSOR_AXIS, axis=1, tiled=True)[:, :vocab_size]
