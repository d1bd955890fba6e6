"""The grouped matmul in float64: what `grouped_matmul` must equal."""

import numpy as np
from numpy.typing import ArrayLike

from mirjax_kernels.grouped.weights import ExpertWeights

_MXFP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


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
    kernel = np.asarray(weights.kernel[group])
    if weights.scales is None:
        return kernel.astype(np.float64)
    scales = np.asarray(weights.scales[group], np.float64)
    if weights.format == "mxfp4":
        kernel = _MXFP4_VALUES[np.stack([kernel & 15, kernel >> 4], axis=1)].reshape(weights.inputs, -1)
        scales = np.exp2(scales - 127)
    return kernel * scales.repeat(weights.inputs_per_scale, axis=0)[: weights.inputs]
