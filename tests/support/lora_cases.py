"""Random adapters for `add_lora`, and its formula a row at a time."""

import jax.numpy as jnp
import numpy as np

from mirjax_kernels import LoraWeights

ADAPTERS = np.array([2, -1, 0, 2, 2, 5, 0, 2, 2, 2, 2], np.int32)
OUTPUTS, INPUTS, RANK = (37, 8, 70), 45, 5


def case(dtype="float32"):
    generator = np.random.default_rng(0)

    def normal(*shape, dtype=dtype):
        return np.asarray(jnp.asarray(generator.normal(size=shape) / 4, dtype))

    weights = LoraWeights(normal(2, 3, INPUTS, 3 * RANK), tuple(normal(2, 3, RANK, size) for size in OUTPUTS))
    return normal(len(ADAPTERS), sum(OUTPUTS), dtype="float32"), normal(len(ADAPTERS), INPUTS), weights


def formula(y, x, weights, layer):
    expected = y.astype(np.float64)
    for row, adapter in enumerate(ADAPTERS):
        if 0 <= adapter < 3:
            inner = np.split(x[row].astype(np.float64) @ weights.a[layer, adapter].astype(np.float64), 3)
            parts = zip(inner, weights.b, strict=True)
            expected[row] += np.concatenate([part @ b[layer, adapter].astype(np.float64) for part, b in parts])
    return expected
