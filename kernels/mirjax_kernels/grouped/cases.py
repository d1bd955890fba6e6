"""Random groups, padded with NaN to expose mistakes, for the start-up check of `auto` and for tests."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mirjax_kernels.grouped.weights import ExpertWeights, GroupedShape
from mirjax_kernels.quantized.cases import random_quantized


def random_case(
    shape: GroupedShape, sizes: Sequence[int], *, spare_rows: int = 0, seed: int = 0
) -> tuple[np.ndarray, ExpertWeights, np.ndarray]:
    """`(x, weights, group_sizes)`, whose products are of about unit size.

    The `spare_rows` after the last group hold NaN. So do the floats of an empty group, and spare rows of scales.
    """
    rng, group_sizes = np.random.default_rng(seed), np.array(sizes, np.int32)
    x = rng.standard_normal((group_sizes.sum() + spare_rows, shape.inputs), np.float32)
    x[group_sizes.sum() :] = np.nan
    matrices = shape.groups, shape.inputs, shape.outputs
    kernel: Any
    if shape.packing is None:
        kernel = (rng.standard_normal(matrices, np.float32) * shape.inputs**-0.5).astype(shape.dtype)
        kernel[group_sizes == 0] = np.nan
    else:
        kernel = random_quantized(rng, shape.packing, matrices, shape.dtype)
        if shape.format != "mxfp4":
            kernel.scales[group_sizes == 0] = np.nan
    return x.astype(shape.dtype), ExpertWeights(kernel), group_sizes
