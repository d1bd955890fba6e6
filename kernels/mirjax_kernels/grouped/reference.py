"""The grouped matmul in float64: what `grouped_matmul` must equal."""

import numpy as np
from numpy.typing import ArrayLike

from mirjax_kernels.grouped.weights import ExpertWeights
from mirjax_kernels.quantized.reference import dequantize_reference
from mirjax_kernels.quantized.weight import Quantized


def grouped_reference(x: ArrayLike, weights: ExpertWeights, group_sizes: ArrayLike) -> np.ndarray:
    """Takes and returns what `grouped_matmul` does, in NumPy."""
    rows, sizes = np.asarray(x, np.float64), np.asarray(group_sizes)
    out, ends = np.zeros((len(rows), weights.outputs)), np.cumsum(sizes)
    for group in np.flatnonzero(sizes).tolist():
        members = slice(ends[group] - sizes[group], ends[group])
        bias = 0 if weights.bias is None else np.asarray(weights.bias[group], np.float64)
        out[members] = rows[members] @ dequantize(weights, group) + bias
    return out


def dequantize(weights: ExpertWeights, group: int) -> np.ndarray:
    """One group's matrix, `[inputs, outputs]`, in float64."""
    kernel = weights.kernel[group]
    return dequantize_reference(kernel) if isinstance(kernel, Quantized) else np.asarray(kernel).astype(np.float64)
