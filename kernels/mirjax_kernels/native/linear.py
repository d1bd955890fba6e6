"""A CPU matmul whose weight has a checkpoint's layout, with a row for each output."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int, Shaped

from mirjax_kernels.native.library import library

_NATIVE_DTYPES = "float32", "bfloat16", "float16", "int8"
# The C++ kernel takes tokens in panels of at most this many, and needs scratch memory to rearrange them.
_PANEL = 32


@functools.partial(jax.jit, static_argnames="invariant")
def native_linear(
    x: Float[Array, "tokens inputs"],
    weight: Shaped[Array, "*layers outputs inputs"],
    layer: Int[Array, ""] | None = None,
    *,
    invariant: bool = False,
) -> Float32[Array, "tokens outputs"]:
    """`x @ weight.T` on a CPU, in float32 whatever the weight's dtype. Only `x` has a gradient.

    Rows of zeros at the end of `x` are taken for padding: they cost nothing, and give zeros whatever the weight holds.
    With a `layer`, the weight is a stack, of which that one is read in place. The nearest stands in for one outside it.
    With `invariant`, a few rows get the bits that they would have among many, and take as long as 32 do.
    """
    stack, axes = (weight[None], "outputs, inputs") if layer is None else (weight, "layers, outputs, inputs")
    if x.ndim != 2 or stack.ndim != 3 or x.shape[1] != stack.shape[2] or not x.shape[1] * len(stack):
        raise ValueError(f"x must be [tokens, inputs] and weight [{axes}], but are {x.shape}, {weight.shape}")
    if weight.dtype.name not in _NATIVE_DTYPES:
        raise ValueError(f"weight must be one of {', '.join(_NATIVE_DTYPES)}, but is {weight.dtype}")
    rows = jnp.pad(x.astype(jnp.float32), ((0, max(_PANEL - len(x), 0) if invariant else 0), (0, 0)))
    return _multiply(rows, weight, jnp.int32(0 if layer is None else layer).reshape(()))[: len(x)]


@jax.custom_jvp
def _multiply(x: Array, weight: Array, layer: Array) -> Array:
    shapes = (len(x), weight.shape[-2]), (-(-len(x) // _PANEL) * _PANEL, x.shape[1])
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    call = jax.ffi.ffi_call(library("linear").target, results, vmap_method="sequential")
    return call(x, weight, layer)[0]


@functools.partial(_multiply.defjvp, symbolic_zeros=True)
def _tangent(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """The weight counts as frozen, as it is under a LoRA adapter. XLA multiplies the tangent."""
    x, weight, layer = primals
    if not isinstance(tangents[1], jax.custom_derivatives.SymbolicZero):
        raise ValueError("the native matmul gives its weight no gradient; differentiate only what is not frozen")
    matrix = (weight[jnp.clip(layer, 0, len(weight) - 1)] if weight.ndim == 3 else weight).astype(jnp.float32)
    return _multiply(x, weight, layer), jnp.einsum("ti,oi->to", tangents[0], matrix, precision="highest")
