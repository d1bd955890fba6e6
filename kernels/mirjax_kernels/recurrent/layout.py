"""How the recurrent state lies in memory."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

Outputs = Float32[Array, "tokens value_heads value_dim"]


class DeltaState(NamedTuple):
    """A pool of slots, each with all that one layer remembers of one request.

    `conv` holds the last `taps - 1` inputs of the convolution end to end, oldest first. On an axis of their own,
    a TPU would pad so few rows.
    """

    conv: Float32[Array, "slots history"]
    recurrent: Float32[Array, "slots value_heads value_dim key_dim"]


class Inputs(NamedTuple):
    """What the op takes for each packed token."""

    x: Float[Array, "tokens channels"]
    log_decay: Float[Array, "tokens value_heads"]
    beta: Float[Array, "tokens value_heads"]


@dataclasses.dataclass(frozen=True)
class DeltaShape:
    """The static facts that decide whether a back end can run a call. The heads are those of one device."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @classmethod
    def of(cls, state: DeltaState, channels: int) -> "DeltaShape":
        """The shape of a pool whose convolution has so many channels."""
        _, heads, value_dim, key_dim = state.recurrent.shape
        key_heads = (channels - heads * value_dim) // (2 * key_dim)
        return cls(key_heads, heads, key_dim, value_dim, state.conv.shape[1] // channels + 1)

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def group(self) -> int:
        """The value heads that share a key head."""
        return self.value_heads // self.key_heads


def delta_state_shapes(
    slots: int, key_heads: int, value_heads: int, key_dim: int, value_dim: int, taps: int
) -> DeltaState:
    """The shapes and dtypes of a pool of `slots` slots."""
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    shapes = (slots, (taps - 1) * channels), (slots, value_heads, value_dim, key_dim)
    return DeltaState._make(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
