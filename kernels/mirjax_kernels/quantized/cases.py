"""Random quantised matrices, for the start-up check of `auto`, for benchmarks and for tests."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mirjax_kernels.quantized.weight import CODE_DTYPES, Packing, Quantized

# Random codes repeat with this period. It is prime, so that a matrix's rows differ.
_RANDOM_BYTES = 1_048_573
# The rough size of a random code of each format.
_CODE_SIZES = {"int8": 96, "fp8": 128, "int4": 6, "mxfp4": 3}


def quantized_shapes(packing: Packing, shape: Sequence[int], dtype: Any) -> Quantized:
    """Matrices of `[*stack, inputs, outputs]` with no values. MXFP4's scales are padded as the loader pads them."""
    *stack, inputs, outputs = shape

    def array(rows: int, dtype: Any) -> Any:
        return jax.ShapeDtypeStruct((*stack, rows, outputs), dtype)

    groups = inputs // (packing.group or inputs)
    scales = array(groups + -groups % 32 if packing.format == "mxfp4" else groups, packing.scale_dtype)
    zeros = array(groups, np.int8) if packing.has_zeros else None
    return Quantized(array(inputs * packing.bits // 8, CODE_DTYPES[packing.format]), scales, zeros, np.dtype(dtype))


def random_quantized(rng: np.random.Generator, packing: Packing, shape: Sequence[int], dtype: Any) -> Quantized:
    """Matrices in NumPy whose products are about as large as their inputs. Spare rows of scales hold NaN."""
    shapes, inputs = quantized_shapes(packing, shape, dtype), shape[-2]
    size = 1 / (_CODE_SIZES[packing.format] * inputs**0.5)
    codes: Any = rng.integers(0, 256, min(math.prod(shapes.codes.shape), _RANDOM_BYTES), np.uint8)
    if packing.format == "fp8":
        codes[codes % 128 == 127] = 0  # Those are NaN.
    codes = np.resize(codes, shapes.codes.shape).view(shapes.codes.dtype)
    scales: Any
    if packing.format == "mxfp4":
        exponent = 127 + round(math.log2(size))
        scales = rng.integers(exponent - 2, exponent + 2, shapes.scales.shape, np.uint8)
        scales[..., inputs // shapes.group :, :] = 255
    else:
        scales = ((0.5 + rng.random(shapes.scales.shape, np.float32)) * size).astype(shapes.scales.dtype)
    zeros: Any = None
    if packing.has_zeros:
        zeros = rng.integers(*((0, 16) if packing.bits == 4 else (-128, 128)), shapes.scales.shape, np.int8)
    return Quantized(codes, scales, zeros, shapes.dtype)
