"""The grouped matmul on a CPU, by the C++ in `native/grouped.h`. XLA would copy each matrix before it multiplied it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.attention.native import unsupported_device
from mirjax_kernels.grouped.weights import ExpertWeights, GroupedShape
from mirjax_kernels.native.library import library

__all__ = ["multiply", "unsupported_device", "unsupported_shape"]

_DTYPES = "float32", "bfloat16", "float16"


def unsupported_shape(shape: GroupedShape, *, interpret: bool) -> str | None:
    """Why the kernel cannot run this shape, or None if it can."""
    if shape.dtype.name not in _DTYPES:
        return f"it takes {', '.join(_DTYPES)}, not {shape.dtype}"
    return library().problem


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
    scales = jnp.zeros((0, 0)) if weights.scales is None else weights.scales
    result = jax.ShapeDtypeStruct((len(x), weights.outputs), jnp.float32)
    call = jax.ffi.ffi_call(library().target("grouped_matmul"), result, vmap_method="sequential")
    return call(x.astype(jnp.float32), weights.kernel, scales, group_sizes, jnp.int32(0) if layer is None else layer)
