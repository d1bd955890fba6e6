"""Finds the cutoff of top-k or top-p in a row of logits, by bisection."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.sampling.reductions import Blocks, block_sums

# The first iterations halve the interval, but probe at most this far below its top, which suits real logits.
_REACH = 16
# After this many, they halve the number of floats in it, which ends any search within 32 more.
_HALVINGS = 16


def threshold(
    x: Blocks, weights: Array, total: Float[Array, " rows"], peak: Float[Array, " rows"], wanted: Bool[Array, " rows"]
) -> Float[Array, " rows"]:
    """A cutoff that keeps the fewest highest logits whose `weights` add up to `total`, and any that tie with them.

    Weights of 1 give top-k, and probabilities give top-p. `peak` is each row's maximum. The cutoff is minus infinity
    where the whole row weighs less than `total`, and in the rows that are not `wanted`.
    """

    def narrow(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """One iteration. The cutoff stays at or above `low`, and below `high`."""
        iteration, low, high = state
        by_length = _rank(jnp.maximum(_value(low) / 2 + _value(high) / 2, _value(high) - _REACH))
        by_count = (low >> 1) + (high >> 1) + (low & high & 1)
        middle = jnp.maximum(jnp.minimum(jnp.where(iteration < _HALVINGS, by_length, by_count), high - 1), low)
        found = block_sums(jnp.where(x >= _value(middle)[:, None, None], weights, 0)).sum(-1)
        low = jnp.where(found >= total, middle, low)
        return iteration + 1, low, jnp.where(found > total, high, jnp.maximum(middle, low + 1))

    low = _rank(jnp.full_like(peak, -jnp.inf))
    high = jnp.where(wanted & jnp.isfinite(peak), _rank(peak), low) + 1
    return _value(lax.while_loop(lambda state: (state[1] + 1 < state[2]).any(), narrow, (jnp.int32(0), low, high))[1])


def _rank(value: Float[Array, " rows"]) -> Int[Array, " rows"]:
    """Maps floats to integers in the same order, so that adjacent floats differ by 1."""
    return _mirror(lax.bitcast_convert_type(value, jnp.int32))


def _value(rank: Int[Array, " rows"]) -> Float[Array, " rows"]:
    """The inverse of `_rank`."""
    return lax.bitcast_convert_type(_mirror(rank), jnp.float32)


def _mirror(bits: Int[Array, " rows"]) -> Int[Array, " rows"]:
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
