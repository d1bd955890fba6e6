"""How the recurrent state lies in memory."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32


class DeltaState(NamedTuple):
    """A pool of slots, each with all that one layer remembers of one request.

    `conv` holds the last `taps - 1` inputs of the convolution end to end, oldest first. On an axis of their own,
    a TPU would pad so few rows.
    """

    conv: Float32[Array, "slots history"]
    recurrent: Float32[Array, "slots value_heads value_dim key_dim"]


def delta_state_shapes(
    slots: int, key_heads: int, value_heads: int, key_dim: int, value_dim: int, taps: int
) -> DeltaState:
    """The shapes and dtypes of a pool of `slots` slots."""
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    shapes = (slots, (taps - 1) * channels), (slots, value_heads, value_dim, key_dim)
    return DeltaState._make(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
