"""A CPU matmul whose weight has a checkpoint's layout, with a row for each output."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int, Shaped

from mirjax_kernels.native.library import library

_NATIVE_DTYPES = "float32", "bfloat16", "float16", "int8"
# The C++ kernel takes tokens in panels of at most this many, and needs scratch memory to rearrange them.
_PANEL = 32


@jax.jit
def native_linear(
    x: Float[Array, "tokens inputs"],
    weight: Shaped[Array, "*layers outputs inputs"],
    layer: Int[Array, ""] | None = None,
) -> Float32[Array, "tokens outputs"]:
    """`x @ weight.T` on a CPU, in float32 whatever the weight's dtype. It has no gradient.

    Rows of zeros at the end of `x` are taken for padding: they cost nothing, and give zeros whatever the weight holds.
    With a `layer`, the weight is a stack, of which that one is read in place. The nearest stands in for one outside it.
    """
    if (problem := library().problem) is not None:
        raise ValueError(f"the native kernels cannot run here: {problem}")
    stack, axes = (weight[None], "outputs, inputs") if layer is None else (weight, "layers, outputs, inputs")
    if x.ndim != 2 or stack.ndim != 3 or x.shape[1] != stack.shape[2] or not x.shape[1] * len(stack):
        raise ValueError(f"x must be [tokens, inputs] and weight [{axes}], but are {x.shape}, {weight.shape}")
    if weight.dtype.name not in _NATIVE_DTYPES:
        raise ValueError(f"weight must be one of {', '.join(_NATIVE_DTYPES)}, but is {weight.dtype}")
    shapes = (len(x), stack.shape[1]), (-(-len(x) // _PANEL) * _PANEL, x.shape[1])
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    call = jax.ffi.ffi_call(library().target("linear"), results, vmap_method="sequential")
    return call(x.astype(jnp.float32), weight, jnp.int32(0 if layer is None else layer).reshape(()))[0]
