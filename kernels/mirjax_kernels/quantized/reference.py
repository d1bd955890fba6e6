"""What a quantised matrix stands for, in NumPy and float64. It shares no arithmetic with the back ends."""

import numpy as np

from mirjax_kernels.quantized.weight import Quantized

_MXFP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def dequantize_reference(weight: Quantized) -> np.ndarray:
    """One matrix, `[inputs, outputs]`."""
    weight = weight.plain()
    codes, scales, packing = np.asarray(weight.codes), np.asarray(weight.scales).astype(np.float64), weight.packing
    if packing.bits == 4:
        codes = np.stack([codes % 16, codes // 16], axis=1).reshape(weight.shape)
    group_of_inputs = np.arange(weight.inputs) // weight.group
    if packing.format == "mxfp4":
        return _MXFP4_VALUES[codes] * np.exp2(scales[group_of_inputs] - 127)
    middle = 8 if packing.format == "int4" else 0
    zeros = middle if weight.zeros is None else np.asarray(weight.zeros)[group_of_inputs]
    return (codes.astype(np.float64) - zeros) * scales[group_of_inputs]
