"""Random groups, padded with NaN to expose mistakes, for the start-up check of `auto` and for tests."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mirjax_kernels.grouped.weights import MXFP4_BLOCK, ExpertWeights, GroupedShape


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
    empty = (group_sizes == 0)[:, None, None]
    arrays: tuple[Any, ...]
    if shape.format == "float":
        kernel = rng.standard_normal(matrices, np.float32) * shape.inputs**-0.5
        arrays = (np.where(empty, np.nan, kernel).astype(shape.dtype),)
    elif shape.format == "int8":
        scales = rng.uniform(0.5, 1, (shape.groups, 1, shape.outputs)) / 64 * shape.inputs**-0.5
        arrays = rng.integers(-127, 128, matrices, np.int8), np.where(empty, np.nan, scales).astype(np.float32)
    else:
        blocks, exponent = shape.inputs // MXFP4_BLOCK, 127 - round(np.log2(3 * shape.inputs**0.5))
        scales = rng.integers(exponent - 2, exponent + 2, (shape.groups, blocks, shape.outputs), np.uint8)
        codes = rng.integers(0, 256, (shape.groups, shape.inputs // 2, shape.outputs), np.uint8)
        arrays = codes, np.pad(scales, [(0, 0), (0, -blocks % 32), (0, 0)], constant_values=255)
    return x.astype(shape.dtype), ExpertWeights(*arrays), group_sizes
