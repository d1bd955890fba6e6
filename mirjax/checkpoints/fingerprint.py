"""A fingerprint of weights that no device need hold whole.

A tensor's checksum is a sum over its values, each scrambled and then multiplied by an odd factor for its place on
every axis. So the checksums of its blocks add up to its own, however it is cut. It shows mistakes, but not forgery.
"""

import functools
import hashlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

from mirjax.models import Model
from mirjax.models.axes import Indices

LANES = 2
_VERSION = 1
# A fingerprint's first bytes stand for the tensors alone. Snapshots name weights by them, so they must never change.
TENSOR_BYTES, FINGERPRINT_BYTES = 16, 32


def fingerprint(model: Model, checksums: Mapping[str, UInt32[np.ndarray, " lanes"]]) -> bytes:
    """Of all that decides the model's output, given the checksum of each tensor in the dtype of its weight."""
    pairs = sorted((name, each.tolist()) for name, each in checksums.items())
    tensors = hashlib.sha256(repr((model.embedding.dtype.name, pairs)).encode()).digest()[:TENSOR_BYTES]
    return (tensors + hashlib.sha256(repr((_VERSION, model.config)).encode()).digest())[:FINGERPRINT_BYTES]


def factors(block: Sequence[Indices]) -> list[UInt32[np.ndarray, "lanes held"]]:
    """For each axis of a block of a tensor. A place of -1 does not count."""
    salts = _scrambled(np.arange(1, 1 + len(block) * LANES, dtype=np.uint32)).reshape(-1, LANES, 1)
    return [
        (_scrambled(_scrambled(places.astype(np.uint32)) + salt) | 1) * (places >= 0)
        for places, salt in zip(block, salts, strict=True)
    ]


def checksum(block: Array, factors: Sequence[UInt32[Array, "lanes held"]]) -> UInt32[Array, " lanes"]:
    bits = _scrambled(lax.bitcast_convert_type(block, jnp.dtype(f"uint{8 * block.dtype.itemsize}")).astype(jnp.uint32))

    def weighted(lane: int) -> Array:
        spread = (lax.broadcast_in_dim(each[lane], block.shape, (axis,)) for axis, each in enumerate(factors))
        return functools.reduce(operator.mul, spread) * bits

    # One reduction for all lanes, since a CPU would write the products out ahead of a plain sum.
    lanes, zeros = tuple(map(weighted, range(LANES))), (np.uint32(0),) * LANES
    return jnp.stack(lax.reduce(lanes, zeros, lambda a, b: tuple(map(operator.add, a, b)), range(block.ndim)))


def _scrambled(bits: Any) -> Any:
    """One to one, and the high bits reach the low ones, which a product alone would never do."""
    bits = (bits ^ bits >> 16) * np.uint32(0x9E3779B1)
    return bits ^ bits >> 15
