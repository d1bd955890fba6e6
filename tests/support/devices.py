"""Runs each kernel on the real device where there is one, and in its interpreter elsewhere."""

import jax
import pytest

from mirjax_kernels.attention.selection import backend

# What a kernel must support. Only the rest may be skipped, so that a kernel cannot opt out of the suite.
DTYPES = {
    "xla": {"float32", "bfloat16", "float16"},
    "pallas_tpu": {"float32", "bfloat16"},
    "pallas_gpu": {"bfloat16", "float16"},
}


def needs_interpreter(implementation):
    interpret = backend(implementation).unsupported_device(jax.devices()[0]) is not None
    if interpret and implementation == "pallas_gpu" and jax.__version_info__ < (0, 12):
        pytest.skip("the Mosaic GPU interpreter needs jax 0.12")
    return interpret


def options_for(implementation, shape):
    if shape.dtype.name not in DTYPES[implementation]:
        pytest.skip(f"{implementation} has no {shape.dtype.name}")
    return {"implementation": implementation, "interpret": needs_interpreter(implementation)}
