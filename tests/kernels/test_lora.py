"""`add_lora` against its formula, a row at a time."""

import jax
import numpy as np
import pytest

from mirjax_kernels import LoraRows, add_lora, native_library
from support.lora_cases import ADAPTERS, case, formula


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
