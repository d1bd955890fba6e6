"""The quantised matmul. It checks its arguments, picks a back end and runs it under `jax.jit`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.quantized import xla
from mirjax_kernels.quantized.checks import check_quantized
from mirjax_kernels.quantized.selection import QUANTIZED_MATMUL, backend, matmul_shape
from mirjax_kernels.quantized.weight import Quantized


@functools.partial(jax.jit, static_argnames=("implementation", "interpret"))
def quantized_matmul(
    x: Float[Array, "rows inputs"],
    weight: Quantized,
    *,
    layer: int | Int[Array, ""] | None = None,
    implementation: str = "auto",
    interpret: bool = False,
) -> Float32[Array, "rows outputs"]:
    """Multiplies the rows by a quantised matrix, in `weight.dtype` and with sums in float32.

    Args:
        layer: Indexes a leading axis of the weight. A layer sliced out beforehand would be copied whole.
            As in JAX, a negative one counts from the end, and the nearest stands in for one that is out of range.
        implementation: `auto`, `xla`, `pallas_tpu` or `pallas_gpu`. Only `auto` ever falls back. It leaves to `xla`
            the weights that XLA reads in place.
        interpret: Runs a Pallas kernel in its interpreter, on any device.

    Returns:
        The products. No row has any effect on another, even if it is NaN. Only `x` has a gradient.
    """
    if not isinstance(weight, Quantized):
        raise TypeError(f"weight must be a Quantized, but is a {type(weight).__name__}; use jnp.dot for floats")
    if len(weight.shape) != (2 if layer is None else 3):
        axes = "inputs, outputs" if layer is None else "layers, inputs, outputs"
        raise ValueError(f"weight must be [{axes}], but is {weight.shape}")
    check_quantized("weight", weight)
    if x.ndim != 2 or not len(x) or x.shape[1] != weight.inputs:
        raise ValueError(f"x must be [rows, {weight.inputs}] and not empty, but is {x.shape}")
    if implementation == "auto" and xla.reads_in_place(weight.packing):
        implementation = "xla"
    choice = QUANTIZED_MATMUL.choose(implementation, matmul_shape(weight), interpret=interpret)
    if layer is not None:
        layer = jnp.asarray(layer, jnp.int32)
        layer = jnp.clip(jnp.where(layer < 0, layer + len(weight), layer), 0, len(weight) - 1)
    return _multiply(choice.name, interpret, x.astype(weight.dtype), jax.lax.stop_gradient(weight), layer)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _multiply(name: str, interpret: bool, x: Array, weight: Quantized, layer: Array | None) -> Array:
    return backend(name).multiply(x, weight, layer=layer, interpret=interpret)


@functools.partial(_multiply.defjvp, symbolic_zeros=True)
def _tangent(name: str, interpret: bool, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """XLA multiplies the tangent. It unpacks the weight again in the backward pass, so only the codes are kept."""
    x, weight, layer = primals

    @jax.checkpoint
    def multiply(x: Array) -> Array:
        return xla.by_chunks(x, weight if layer is None else weight[layer])

    return _multiply(name, interpret, *primals), jax.jvp(multiply, (x,), tangents[:1])[1]
