"""The quantised matmul on a CPU, dense and grouped, by the C++ in `native/quantized.h`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.native.library import library
from mirjax_kernels.quantized.strips import BLOCK, Strips

Rows = Float[Array, "rows inputs"]
Products = Float32[Array, "rows outputs"]
Layer = Int[Array, ""] | None
# A block of rounded activations has a scale and a sum beside its codes.
_ROUNDED_BLOCK_WORDS = BLOCK // 4 + 2


@jax.jit
def multiply(x: Rows, weight: Strips, layer: Layer = None) -> Products:
    """`x @ weight`, or with one `layer` of a stack, which is read in place. Only `x` has a gradient.

    A row's bits depend on no other row. Rows of zeros at the end are taken for padding, and cost nothing.
    """
    return _multiply(x.astype(jnp.float32), weight, layer)


def multiply_groups(x: Rows, weight: Strips, group_sizes: Int[Array, " groups"], layer: Layer) -> Products:
    """As `grouped_matmul`. With no `group_sizes` at all, the weight is one matrix for all rows."""
    x = jnp.pad(x.astype(jnp.float32), [(0, 0), (0, -weight.inputs % BLOCK)])
    rounded_blocks = x.size // BLOCK if weight.rounds_activations else 0
    results = (
        jax.ShapeDtypeStruct((len(x), weight.outputs), jnp.float32),
        jax.ShapeDtypeStruct((rounded_blocks, _ROUNDED_BLOCK_WORDS), jnp.int32),
    )
    call = jax.ffi.ffi_call(library("quantized").target, results, vmap_method="sequential")
    return call(x, group_sizes, jnp.int32(0 if layer is None else layer), *jax.tree.leaves(weight))[0]


@jax.custom_jvp
def _multiply(x: Array, weight: Strips, layer: Layer) -> Array:
    return multiply_groups(x, weight, jnp.zeros(0, jnp.int32), layer)


@functools.partial(_multiply.defjvp, symbolic_zeros=True)
def _tangent(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """XLA multiplies the tangent, which passes straight through any rounding of the activations."""
    x, weight, layer = primals
    matrix = (weight if layer is None else weight[layer]).plain().astype(jnp.float32)
    return _multiply(x, weight, layer), jnp.dot(tangents[0], matrix, precision="highest")
