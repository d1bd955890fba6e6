"""The quantised matmul's back ends, and the cases on which `auto` checks one before it trusts it."""

import functools
from typing import Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.grouped.weights import GroupedShape
from mirjax_kernels.quantized.cases import random_quantized
from mirjax_kernels.quantized.reference import dequantize_reference
from mirjax_kernels.quantized.weight import Quantized
from mirjax_kernels.selection import Op

# A decode, two larger ones and a prefill, for which a kernel may take different tiles.
CHECKED_ROWS = 3, 29, 50, 261
# The outputs that are compared: enough to meet every place in a tile, without a whole matrix in float64.
_CHECKED_OUTPUTS = 1024


class Backend(Protocol):
    """What the module of each implementation defines, beside what `Op` asks for."""

    def multiply(
        self, x: Float[Array, "rows inputs"], weight: Quantized, *, layer: Int[Array, ""] | None, interpret: bool
    ) -> Float32[Array, "rows outputs"]:
        """`quantized_matmul` with checked arguments, `x` in the weight's dtype and `layer` in range."""


def backend(name: str) -> Backend:
    return cast(Backend, QUANTIZED_MATMUL.backend(name))


def matmul_shape(weight: Quantized) -> GroupedShape:
    """All that decides whether a back end can multiply by this weight. It counts as one group."""
    return GroupedShape(1, weight.inputs, weight.outputs, jnp.dtype(weight.dtype), weight.packing)


def _disagreement(name: str, shape: GroupedShape, device: jax.Device, interpret: bool) -> str | None:
    """Compares the back end with the reference, on the second layer of a stack of the real size."""
    assert shape.packing is not None
    rng, tolerance = np.random.default_rng(0), max(1e-4, 8 * float(jnp.finfo(shape.dtype).eps))
    stack = random_quantized(rng, shape.packing, (2, shape.inputs, shape.outputs), shape.dtype)
    outputs = rng.permutation(shape.outputs)[:_CHECKED_OUTPUTS]
    matrix = dequantize_reference(jax.tree.map(lambda array: array[1][:, outputs], stack))
    multiply = jax.jit(functools.partial(backend(name).multiply, interpret=interpret))
    stack = jax.device_put(stack, device)
    for rows in CHECKED_ROWS:
        x = rng.standard_normal((rows, shape.inputs), np.float32).astype(shape.dtype)
        found = np.asarray(multiply(jax.device_put(x, device), stack, layer=np.int32(1)))
        error = np.abs(found[:, outputs] - x.astype(np.float64) @ matrix).max()
        if not error <= tolerance:
            return f"its output differs from the reference by {error:.3g} on {rows} rows"
    return None


QUANTIZED_MATMUL = Op(
    "quantized_matmul", "mirjax_kernels.quantized", ("xla", "pallas_tpu", "pallas_gpu"), _disagreement
)
