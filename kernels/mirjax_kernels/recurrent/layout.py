"""The memory layout of the recurrent state, and the arguments that every back end takes."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int, Int32

from mirjax_kernels.attention.layout import RaggedBatch

Outputs = Float32[Array, "tokens value_heads value_dim"]


class DeltaState(NamedTuple):
    """A pool of state slots, each with one layer's state for one request.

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


class Spans(NamedTuple):
    """Each row's first packed token, its number of tokens, how many it had `earlier`, and its slot in the pool."""

    start: Int32[Array, " rows"]
    length: Int32[Array, " rows"]
    earlier: Int32[Array, " rows"]
    slot: Int32[Array, " rows"]

    @classmethod
    def of(cls, batch: RaggedBatch, slot_offset: int | Int[Array, ""] = 0) -> "Spans":
        earlier, slots = batch.context_lens - batch.query_lens, batch.block_tables[:, 0] + slot_offset
        return cls._make(
            jnp.asarray(field, jnp.int32) for field in (batch.query_starts, batch.query_lens, earlier, slots)
        )

    def take(self, rows: Int[Array, " taken"]) -> "Spans":
        return Spans._make(field[rows] for field in self)

    def only(self, wanted: Bool[Array, " rows"]) -> "Spans":
        """A copy in which the rows that are not `wanted` are empty."""
        return self._replace(length=jnp.where(wanted, self.length, 0))


@dataclasses.dataclass(frozen=True)
class DeltaShape:
    """The static shapes that decide whether a back end can run a call. Head counts are per device."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @classmethod
    def of(cls, state: DeltaState, channels: int) -> "DeltaShape":
        """The shape of a pool whose convolution has this many channels."""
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


def load_slots(pool: Float32[Array, "slots ..."], spans: Spans) -> Float32[Array, "rows ..."]:
    """Each row's slot, or zeros for a row at position 0. What an empty row gets is undefined."""
    resumed = jnp.expand_dims(spans.earlier > 0, range(1, pool.ndim))
    return jnp.where(resumed, pool.at[_slots_or_past_the_end(pool, spans)].get(mode="clip"), 0)


def store_slots(
    pool: Float32[Array, "slots ..."], spans: Spans, new: Float32[Array, "rows ..."]
) -> Float32[Array, "slots ..."]:
    """Writes the slot of each row that is not empty."""
    return pool.at[_slots_or_past_the_end(pool, spans)].set(new, mode="drop", unique_indices=True)


def _slots_or_past_the_end(pool: Array, spans: Spans) -> Int[Array, " rows"]:
    """Each row's slot, or a distinct index past the end for an empty row. Unique indices spare a GPU atomic stores."""
    return jnp.where(spans.length > 0, spans.slot, len(pool) + jnp.arange(len(spans.slot)))
