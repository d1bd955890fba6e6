"""The random numbers of `jax.random` under Threefry-2x32 (Salmon et al., 2011), written out.

On a CPU, JAX runs its rounds as a loop of small kernels, which is slower to run and to compile than one kernel.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

Key = UInt32[Array, "rows 2"]
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def fold_in(key: Key, number: Int[Array, " rows"]) -> Key:
    return jnp.where(np.array([True, False]), *_encrypt(key, number[:, None].astype(jnp.uint32)))


def gumbel(key: Key, count: int) -> Float[Array, "rows count"]:
    left, right = _encrypt(key, lax.broadcasted_iota(jnp.uint32, (1, count), 1))
    uniform = ((left ^ right) >> 9).astype(jnp.float32) * 2.0**-23
    return -jnp.log(-jnp.log(jnp.maximum(uniform, np.finfo(np.float32).tiny)))


def _encrypt(key: Key, counter: Array) -> tuple[Array, Array]:
    words = key[:, :1], key[:, 1:], key[:, :1] ^ key[:, 1:] ^ _PARITY
    left, right = words[0], counter + words[1]
    for group in range(1, 6):
        for turn in _ROTATIONS[(group - 1) % 2]:
            left = lax.add(left, right)
            turned = lax.shift_left(right, np.uint32(turn)), lax.shift_right_logical(right, np.uint32(32 - turn))
            right = lax.bitwise_xor(left, lax.bitwise_or(*turned))
        left, right = lax.add(left, words[group % 3]), lax.add(right, words[(group + 1) % 3] + group)
    return left, right
