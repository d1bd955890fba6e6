"""Large arrays of zeros on a CPU, which cost no time and no memory until they are used."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mirjax_kernels.native.library import library

# A smaller array may hold no whole huge page.
FEWEST_BYTES = 2**22


def lazy_zeros(like: jax.ShapeDtypeStruct) -> Array:
    """`jnp.zeros`, for one CPU device. On Linux, a large array lies in huge pages that are mapped on first use."""
    size = jnp.dtype(like.dtype).itemsize
    if math.prod(like.shape) * size < FEWEST_BYTES or library("zeros").problem:
        return jnp.zeros(like.shape, like.dtype)
    # With no side effect, XLA would make equal arrays once, and copy them.
    call = jax.ffi.ffi_call(library("zeros").target, jax.ShapeDtypeStruct(like.shape, like.dtype), has_side_effect=True)
    return call(jnp.int32(size))
