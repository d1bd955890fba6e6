"""Codes and scales as floats, in element-wise steps that XLA can fuse into a matmul or a reduction.

Nothing here reorders elements. So 4-bit codes give two matrices, and it is the small activations that are shuffled.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float16, Float32, Int8, Shaped, UInt8

from mirjax_kernels.quantized.weight import INT4_ZERO, Format, Packing, Quantized, decode_fp4

_FLOAT16_MASK = np.uint16(0b1_00011_1000000000).view(np.int16)


def is_scaled_last(packing: Packing) -> bool:
    """Whether the scales can be applied to the products. The codes, less their zero points, are exact in any float."""
    return packing.group is None


def split_inputs(x: Float[Array, "rows inputs"], packing: Packing) -> list[Float[Array, "rows code_rows"]]:
    """The columns of `x` that go with each of `decode`'s results."""
    return [x] if packing.bits == 8 else [x[:, 0::2], x[:, 1::2]]


def decode(
    format: Format, codes: Shaped[Array, "*shape"], zeros: Int8[Array, "*#shape"] | None, dtype: Any, *, gpu: bool
) -> list[Float[Array, "*shape"]]:
    """The codes' values less their zero points. In 4 bits, those of the even inputs and then those of the odd ones.

    Args:
        gpu: Allows subnormal floats, which a TPU lacks.
    """
    parts = [codes]
    if format == "mxfp4" and gpu:
        parts = _decode_fp4_by_subnormals(codes)
    elif format == "mxfp4":
        parts = [decode_fp4(codes.astype(jnp.int32) >> shift) for shift in (0, 4)]
    elif format == "int4":
        parts = [codes & 15, codes >> 4]
    values = [part.astype(dtype) for part in parts]
    if zeros is not None:
        return [part - zeros.astype(dtype) for part in values]
    return [part - INT4_ZERO for part in values] if format == "int4" else values


def factors(scales: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The scales as floats. Those of MXFP4 are bare exponents."""
    return (scales.astype(jnp.uint16) << 7).view(jnp.bfloat16) if scales.dtype == jnp.uint8 else scales


def product(x: Float[Array, "rows inputs"], weight: Quantized, *, gpu: bool = False) -> Float32[Array, "rows outputs"]:
    """Multiplies by one matrix in the dtype of `x`, and sums in float32. A device may write the whole matrix out."""
    weight = weight.plain()
    packing, groups = weight.packing, weight.inputs // weight.group
    if is_scaled_last(packing):
        matrices = decode(packing.format, weight.codes, weight.zeros, x.dtype, gpu=gpu)
    else:
        # Without the barrier, a TPU copies every expert's scales to drop the spare rows.
        scales = factors(weight.scales) if gpu else lax.optimization_barrier(factors(weight.scales).astype(jnp.float32))
        # A product of MXFP4 is exact in bfloat16. Any other is rounded once, from float32.
        wide = jnp.bfloat16 if gpu and packing.format == "mxfp4" else jnp.float32
        zeros = None if weight.zeros is None else weight.zeros[:, None]
        values = decode(packing.format, weight.codes.reshape(groups, -1, weight.outputs), zeros, wide, gpu=gpu)
        matrices = [(part * scales[:groups, None]).reshape(weight.codes.shape).astype(x.dtype) for part in values]
    first, *rest = map(dot, split_inputs(x, packing), matrices)
    total = sum(rest, first)
    return total * weight.scales if is_scaled_last(packing) else total


def dot(x: Float[Array, "rows inputs"], matrix: Float[Array, "inputs outputs"]) -> Float32[Array, "rows outputs"]:
    return jnp.dot(x, matrix, precision=precision_for(x), preferred_element_type=jnp.float32)


def precision_for(x: Array) -> lax.Precision | None:
    """The highest precision for float32 operands, which an accelerator would otherwise round."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def _decode_fp4_by_subnormals(codes: UInt8[Array, "*shape"]) -> list[Float16[Array, "*shape"]]:
    """The values in the low four bits, and in the high. XLA fuses no shift into a matmul, and no step that narrows."""

    def high_values(signed: Array) -> Array:
        # The sign is extended, and the other three bits become the lowest two of a float16's exponent and the first
        # of its fraction. So the code for a half is subnormal here too, and only the exponent's bias differs.
        bits = (signed.astype(jnp.int16) * 32) & _FLOAT16_MASK
        return bits.view(jnp.float16) * 2**14

    signed = codes.view(jnp.int8)
    return [high_values(signed * 16), high_values(signed)]
