"""Gumbel noise from the Threefry-2x32 generator (Salmon et al., 2011), with the same numbers as `jax.random`.

The rounds are unrolled here so that they fuse into one kernel. On a CPU, JAX runs them as a loop of small kernels,
which is slower to run and to compile.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

Key = UInt32[Array, "rows 2"]
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def fold_in(key: Key, number: Int[Array, " rows"]) -> Key:
    """`jax.random.fold_in` for each row."""
    return jnp.where(np.array([True, False]), *_threefry(key, number[:, None].astype(jnp.uint32)))


def gumbel(key: Key, count: int) -> Float[Array, "rows count"]:
    """`count` standard Gumbel variates for each row's key."""
    left, right = _threefry(key, lax.broadcasted_iota(jnp.uint32, (1, count), 1))
    uniform = ((left ^ right) >> 9).astype(jnp.float32) * 2.0**-23
    return -jnp.log(-jnp.log(jnp.maximum(uniform, np.finfo(np.float32).tiny)))


def _threefry(key: Key, counter: Array) -> tuple[Array, Array]:
    words = key[:, :1], key[:, 1:], key[:, :1] ^ key[:, 1:] ^ _PARITY
    left, right = words[0], counter + words[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            left = lax.add(left, right)
            rotated = lax.shift_left(right, np.uint32(bits)), lax.shift_right_logical(right, np.uint32(32 - bits))
            right = lax.bitwise_xor(left, lax.bitwise_or(*rotated))
        left, right = lax.add(left, words[group % 3]), lax.add(right, words[(group + 1) % 3] + group)
    return left, right
