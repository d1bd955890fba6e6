"""Runs each kernel on the real device where there is one, and in its interpreter elsewhere."""

import contextlib

import jax
import jax.numpy as jnp
import pytest

from mirjax_kernels import AttentionShape
from mirjax_kernels.attention.selection import backend

# The error allowed against float64, for values of unit scale: a few roundings of the output's dtype.
TOLERANCE = {"float32": 2e-5, "bfloat16": 2e-2, "float16": 2.5e-3}
# What a kernel must support. It must refuse the rest, so that a kernel cannot opt out of the suite.
DTYPES = {
    "xla": {"float32", "bfloat16", "float16"},
    "native": {"float32", "bfloat16", "float16"},
    "pallas_tpu": {"float32", "bfloat16"},
    "pallas_gpu": {"bfloat16", "float16"},
}
# The query heads, K/V heads, head size and window of each kind of layer in the published Gemma 4 models.
GEMMA4_LAYERS = [
    *[(8, 1, 256, 512), (8, 2, 256, 512), (16, 8, 256, 1024), (32, 16, 256, 1024)],
    *[(8, 1, 512, None), (8, 2, 512, None), (16, 2, 512, None), (32, 4, 512, None)],
]


def shape_for(implementation, spans, heads=4, kv_heads=2, head_dim=64, page_size=16, dtype=None):
    dtype = jnp.dtype(dtype or ("bfloat16" if implementation == "pallas_gpu" else "float32"))
    max_pages = max(context for _, context in spans) // page_size + 2
    return AttentionShape(heads, kv_heads, head_dim, page_size, dtype, len(spans) + 1, max_pages)


def needs_interpreter(implementation):
    interpret = backend(implementation).unsupported_device(jax.devices()[0]) is not None
    if interpret and implementation == "native":
        pytest.skip("the native kernel runs where the CPU is the default device")
    if interpret and implementation == "pallas_gpu" and jax.__version_info__ < (0, 12):
        pytest.skip("the Mosaic GPU interpreter needs jax 0.12")
    return interpret


def refused_unless_supported(implementation, dtype):
    if dtype is None or dtype in DTYPES.get(implementation, DTYPES["xla"]):
        return contextlib.nullcontext()
    return pytest.raises(ValueError, match=dtype)


def options_for(implementation, shape):
    return {"implementation": implementation, "interpret": needs_interpreter(implementation)}
