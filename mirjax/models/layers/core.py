"""The layers of a dense transformer: linear projections, norms, the gated MLP, embedding lookup and logits.

Tokens of all requests are packed on one axis, with no batch axis. Matmuls and attention take their inputs in the
weights' dtype, and everything else is float32.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.config.parallel import TENSOR_AXIS, Split
from mirjax.models.axes import Axis, Dimension
from mirjax.models.config import ModelConfig
from mirjax.models.hooks.sites import MLP_ACT, MLP_OUT, Pattern, Sites
from mirjax.models.layers.rope import Rotation
from mirjax.models.layers.scan import LayerOf
from mirjax.models.lora_sites import LoraSite
from mirjax.models.weight import TRANSPOSED, Layout, Matmul, Scope
from mirjax.types.errors import InvalidArgumentError
from mirjax_kernels import Quantized, native_linear, quantized_matmul
from mirjax_kernels.quantized import native
from mirjax_kernels.quantized.strips import Strips
from mirjax_kernels.quantized.xla import multiply_digits

Hidden = Float[Array, "tokens width"]
Heads = Float[Array, "tokens heads dim"]
LayerIndex = int | Int[Array, ""]
# The first rows, or the lengths, of sequences that are packed end to end.
Segments = Int[Array, " segments"]
_STRIP = 64


class Memory(Protocol):
    """The KV cache and recurrent state, as a layer sees them. It is a pytree, and each call returns its next value.

    The engine's is paged. Training and encoders pass one that caches nothing. One with an attribute `hooks` runs those
    at the model's sites.
    """

    def attend(
        self,
        layer: LayerIndex,
        q: Heads,
        k: Heads | None,
        v: Heads | None,
        *,
        scale: float,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: Float[Array, " heads"] | None = None,
        kept_q: Heads | None = None,
    ) -> tuple[Heads, Self]:
        """Writes `k` and `v` to the KV cache, and runs causal attention within each token's sequence.

        Args:
            layer: The layer's index among those with this `window`.
            k, v: None in a layer that shares the K and V of an earlier one, whose index `layer` then is.
            window: The sliding window, the query's token included. It selects one of the model's cache specs.
            soft_cap: Bounds the scaled scores, as `soft_cap` does.
            sinks: A learned logit for each head, which takes part in the softmax and has no value.
            kept_q: In a sliding context, the queries as rotated for the first keys, which are never evicted.
        """

    def attend_latent(
        self, layer: LayerIndex, q: Heads, latents: Float[Array, "tokens dim"], *, rank: int, scale: float
    ) -> tuple[Heads, Self]:
        """Writes `latents` to the cache, and attends to them as every head's keys.

        The first `rank` channels of a latent are also its value.
        """

    def pattern(self, layer: LayerIndex, q: Heads, k: Heads | None, v: Heads | None, **options: Any) -> Pattern:
        """The attention weights of the call of `attend` with these arguments that has just returned this memory."""

    def latent_pattern(self, layer: LayerIndex, q: Heads, latents: Array, *, rank: int, scale: float) -> Pattern:
        """The same for `attend_latent`."""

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
        positions: Each token's position. In a sliding context, they stop at the last one in view.
        layer_inputs: What the model's `layer_inputs` computed from the tokens, if it has such a layer.
        number: The layer's index in the model. It is traced under `lax.scan`.
        cache_index: The layer's index among those with the same cache spec.
        repeat: The iteration of the `lax.scan` over layers. It indexes the weights that the scan leaves stacked.
        training: The block is rematerialised in the backward pass, and no weight is left stacked.
        sites: A layer passes a value through this under a name, so that it can be read or replaced.
    """

    rotation: Rotation | None
    kept_rotation: Rotation | None
    live: Bool[Array, " tokens"] | None
    positions: Int[Array, "*axes tokens"] | None = None
    layer_inputs: Any = None
    number: LayerIndex = 0
    cache_index: LayerIndex = 0
    repeat: Int[Array, ""] | None = None
    training: bool = False
    moe_backend: MoeBackend = MoeBackend()
    sites: Sites = Sites()

    def inside_mlp(self) -> "Place":
        """For a part of a block's MLP, such as a shared expert, whose activation and output are not the block's."""
        return self._replace(sites=self.sites.without(MLP_ACT, MLP_OUT))


def matmul(x: Float[Array, "tokens in"], weight: Array, *, axis: int = 0) -> Float[Array, "tokens out"]:
    """Contracts `x` with `axis` of the weight, and accumulates in float32."""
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


def project(
    x: Float[Array, "tokens in"], weight: Array | Quantized | LayerOf, layout: Layout
) -> Float[Array, "tokens out"]:
    """Multiplies by a `projected` weight, with the matmul that its layout names."""
    weight, layer = (weight.stack, weight.index) if isinstance(weight, LayerOf) else (weight, None)
    if not isinstance(weight, Quantized):
        if layout.native:
            return native_linear(x, weight, layer, invariant=layout.invariant)
        return matmul(x, weight, axis=layout.input_axis)
    if isinstance(weight, Strips):
        return native.multiply(x, weight, layer)
    if layout.matmul is Matmul.INTEGER:
        return multiply_digits(x, weight if layer is None else weight[layer])
    return quantized_matmul(x, weight, layer=layer, **layout.backend._asdict())


class Linear(nnx.Module):
    """One or more of a checkpoint's linear projections of the same input, fused into one matmul.

    Args:
        width: The input size. An `Axis` makes the layer row-parallel: it all-reduces, so its output is whole.
        outputs: Each projection's name and output size. An `Axis` makes it column-parallel. The results are
            concatenated in this order.
        precise: It is never quantised, as suits a router.
        input_major: The checkpoint stores the one projection as `[inputs, outputs]`, as GPT-2's `Conv1D` does.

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
        input_major: bool = False,
    ) -> None:
        if input_major and len(outputs) > 1:
            raise InvalidArgumentError(f"an input_major Linear has one output, but got {list(outputs)}; use one each")
        self.row_parallel = not isinstance(width, int) and scope.split.tensor > 1
        self.kernel = scope.weight(
            {f"{name}.weight": (width, size) if input_major else (size, width) for name, size in outputs.items()},
            None if input_major else TRANSPOSED,
            summed=None if precise else (-2, width),
            projected=True,
            input_major=input_major,
        )
        self.bias = scope.weight({f"{name}.bias": (size,) for name, size in outputs.items()}) if bias else None

    @property
    def lora_sites(self) -> tuple[LoraSite, ...]:
        layout = self.kernel.layout
        return () if any(isinstance(axis, Axis) for axis in layout.stack) else (LoraSite.of_matrix(layout),)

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


def rms_normalize(x: Float[Array, "... width"], epsilon: float) -> Float[Array, "... width"]:
    """`x / rms(x)`, over the last axis."""
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


def soft_cap(x: Array, cap: float | None) -> Array:
    """`cap * tanh(x / cap)`, which stays within ±`cap` (Gemma 2, arXiv 2408.00118). None changes nothing."""
    return x if cap is None else cap * jnp.tanh(x / cap)


class RMSNorm(nnx.Module):
    """`x / rms(x) * weight`, over the last axis (arXiv 1910.07467)."""

    def __init__(self, scope: Scope, width: int, config: NormConfig) -> None:
        self.scale, self.epsilon = scope.weight({"weight": (width,)}), config.norm_epsilon

    def gain(self) -> Float[Array, " width"]:
        return self.scale[...]

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        gain = self.gain()
        return rms_normalize(x, self.epsilon) * gain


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
        return rms_normalize(x, self.epsilon) * self.scale[...] + self.bias[...]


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
        self.activation, self.inner_width, inner = activation, width, Axis("mlp", width)
        self.gate_up = Linear(scope, config.width, {"gate_proj": inner, "up_proj": inner}, bias=config.mlp_bias)
        self.down = Linear(scope, inner, {"down_proj": config.width}, bias=config.mlp_bias)

    def __call__(self, x: Hidden, place: Place) -> Hidden:
        inner = place.sites(MLP_ACT, self.activation(self.gate_up(x)), size=self.inner_width)
        return place.sites(MLP_OUT, self.down(inner))


@jax.named_scope("embed")
def look_up(
    table: Float[Array, "local_vocab width"] | Quantized, tokens: Int[Array, " tokens"], split: Split
) -> Hidden:
    """Embeds tokens in float32, from a table that is sharded by vocabulary. A negative token's row is undefined."""
    rows = tokens if split.tensor == 1 else tokens - lax.axis_index(TENSOR_AXIS) * len(table)
    local = table.rows(rows) if isinstance(table, Quantized) else table[rows].astype(jnp.float32)
    if split.tensor == 1:
        return local
    return lax.psum(jnp.where(((rows >= 0) & (rows < len(table)))[:, None], local, 0), TENSOR_AXIS)


def gather_logits(
    local: Float[Array, "tokens local_vocab"], vocab_size: int, split: Split
) -> Float[Array, "tokens vocab"]:
    """All-gathers logits that are sharded by vocabulary, and drops the padding."""
    return local if split.tensor == 1 else lax.all_gather(local, TENSOR_AXIS, axis=1, tiled=True)[:, :vocab_size]
