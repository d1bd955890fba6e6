"""`add_lora` against its formula, a row at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mirjax_kernels import LoraRows, LoraWeights, add_lora, native_library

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


@pytest.fixture(params=["xla", "native", "dense"])
def implementation(request):
    if request.param == "native" and (native_library().problem or jax.default_backend() != "cpu"):
        pytest.skip("the C++ kernels do not run here")
    return request.param


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
def test_each_row_gets_its_own_adapter_or_none(implementation, dtype, tolerance):
    (y, x, weights), rows = case(dtype), LoraRows.of(ADAPTERS, 3)
    found = add_lora(y, x, weights, rows, layer=np.int32(1), implementation=implementation)
    np.testing.assert_allclose(found, formula(y, x, weights, 1), atol=tolerance)
    np.testing.assert_array_equal(np.asarray(found)[[1, 5]], y[[1, 5]])


def test_a_row_of_nan_and_an_unused_adapter_harm_no_other(implementation):
    y, x, weights = jax.tree.map(np.array, case())
    expected = formula(y, x, weights, 0)
    x[3], weights.a[0, 1] = np.nan, np.nan
    weights = jax.tree.map(lambda stack: stack[0], weights)
    found = add_lora(y, x, weights, LoraRows.of(ADAPTERS, 3), implementation=implementation)
    np.testing.assert_allclose(np.delete(found, 3, 0), np.delete(expected, 3, 0), atol=1e-5)


def test_weights_that_do_not_fit_are_refused():
    y, x, weights = case()
    with pytest.raises(ValueError, match="by parts \\* rank"):
        add_lora(y[:, 1:], x, weights, LoraRows.of(ADAPTERS, 3), layer=np.int32(0))
