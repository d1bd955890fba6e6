"""The grouped matmul on a CPU, by the C++ in `native/grouped.h` and `native/quantized.h`.

XLA would copy each matrix before it multiplied it.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.attention.native import unsupported_device
from mirjax_kernels.grouped.weights import ExpertWeights, GroupedShape
from mirjax_kernels.native.library import library
from mirjax_kernels.quantized.native import multiply_groups
from mirjax_kernels.quantized.strips import BLOCK, Strips
from mirjax_kernels.quantized.weight import MXFP4, Quantized

__all__ = ["multiply", "unsupported_device", "unsupported_shape"]

_DTYPES = "float32", "bfloat16", "float16"


def unsupported_shape(shape: GroupedShape, *, interpret: bool) -> str | None:
    """Why the kernel cannot run this shape, or None if it can."""
    if shape.dtype.name not in _DTYPES:
        return f"it takes {', '.join(_DTYPES)}, not {shape.dtype}"
    if shape.packing is None or shape.packing == MXFP4:
        return library("grouped").problem
    if not Strips.takes(shape.packing):
        return f"it takes groups of a multiple of {BLOCK} inputs, not of {shape.packing.group}"
    return library("quantized").problem


def multiply(
    x: Float[Array, "rows inputs"],
    weights: ExpertWeights,
    group_sizes: Int[Array, " groups"],
    *,
    layer: Int[Array, ""] | None,
    typical_size: float,
    interpret: bool,
) -> Float32[Array, "rows outputs"]:
    """Multiplies in float32, whatever the dtypes. A row's bits depend only on itself and its matrix."""
    kernel, scales = weights.kernel, jnp.zeros((0, 0))
    if isinstance(kernel, Quantized) and kernel.packing != MXFP4:
        return multiply_groups(x, kernel if isinstance(kernel, Strips) else Strips.of(kernel), group_sizes, layer)
    if isinstance(kernel, Quantized):
        plain = kernel.plain()
        kernel, scales = plain.codes, plain.scales
    result = jax.ShapeDtypeStruct((len(x), weights.outputs), jnp.float32)
    call = jax.ffi.ffi_call(library("grouped").target, result, vmap_method="sequential")
    return call(x.astype(jnp.float32), kernel, scales, group_sizes, jnp.int32(0) if layer is None else layer)
