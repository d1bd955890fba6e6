"""Argmax, top-k and sums over the vocabulary, in forms that every device runs and compiles quickly.

Most take the logits in blocks of `BLOCK` tokens, and reduce within the blocks before they reduce across them.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

T = TypeVar("T")
Logits = Float[Array, "rows vocab"]
Blocks = Float[Array, "rows blocks block"]
BLOCK = 256
_LANES = 16
# On narrower rows a TPU implements top-k as a sort, which takes seconds to compile.
_TOP_K_WIDTH = 2048


def if_any(rows: Bool[Array, " rows"], change: Callable[[T], T], value: T) -> T:
    """`change(value)` if any row asks for it, and otherwise `value`."""
    # Without the barrier, a TPU has both branches return a copy in each layout that later code wants.
    return lax.optimization_barrier(lax.cond(rows.any(), change, lambda same: same, value))


@jax.jit
def argmax(blocks: Blocks) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """Each row's argmax and maximum. It works in two levels, since a CPU finds a maximum far faster than its index."""
    maxima = _block_maxima(blocks)
    block = lax.argmax(maxima, 1, jnp.int32)
    # XLA would turn a maximum of the maxima into a second pass.
    return block * BLOCK + lax.argmax(pick(blocks, block), 1, jnp.int32), pick(maxima, block)


def top_k(x: Logits, count: int) -> tuple[Int[Array, "rows count"], Float[Array, "rows count"]]:
    """The indices and the values of each row's `count` highest entries, in descending order."""
    blocks = in_blocks(x)
    best = _best_blocks(blocks, count)
    values, index = lax.top_k(pick(blocks, best).reshape(len(x), -1), count)
    return pick(best, index // BLOCK) * BLOCK + index % BLOCK, values


def top_k_values(blocks: Blocks, count: int) -> Float[Array, "rows count"]:
    """The values that `top_k` gives, without their indices."""
    return lax.top_k(pick(blocks, _best_blocks(blocks, count)).reshape(len(blocks), -1), count)[0]


def _best_blocks(blocks: Blocks, count: int) -> Int[Array, "rows count"]:
    """The `count` blocks with the highest maxima. The `count` highest entries all lie in them."""
    # Ties go to the first, so the padding is never picked.
    maxima = jnp.pad(_block_maxima(blocks), ((0, 0), (0, -blocks.shape[1] % _TOP_K_WIDTH)), constant_values=-jnp.inf)
    return lax.top_k(maxima, min(count, blocks.shape[1]))[1]


def _block_maxima(blocks: Blocks) -> Float[Array, "rows blocks"]:
    def by_lanes(blocks: Blocks) -> Array:
        # On a CPU, XLA would otherwise compare one value at a time.
        lanes = blocks.reshape(*blocks.shape[:2], -1, _LANES)
        return lax.optimization_barrier(lanes.max(2)).max(-1)

    return lax.platform_dependent(blocks, cpu=by_lanes, default=lambda blocks: blocks.max(-1))


@jax.jit
def block_sums(blocks: Blocks) -> Float[Array, "rows blocks"]:
    """The sum of each block."""

    def fused(blocks: Blocks) -> Array:
        # On a CPU, XLA hands a plain sum to a library, and so writes its terms to memory first. It does not recognise
        # `a - (-b)` as a sum, and fuses that with whatever computes the terms.
        lanes = blocks.reshape(*blocks.shape[:2], -1, _LANES)
        return lax.reduce(lanes, np.float32(0), lambda a, b: lax.sub(a, lax.neg(b)), (2,)).sum(-1)

    return lax.platform_dependent(blocks, cpu=fused, default=lambda blocks: blocks.sum(-1))


def in_blocks(x: Logits) -> Blocks:
    """Reshapes the logits into blocks, and pads the last with minus infinity."""
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % BLOCK)), constant_values=-jnp.inf).reshape(len(x), -1, BLOCK)


@jax.jit
def pick(x: Array, index: Int[Array, "rows *picks"]) -> Array:
    """`x[row, index[row]]` for each row. Indices are clipped to the row."""
    return jax.vmap(lambda row, at: row.at[at].get(mode="clip", wrap_negative_indices=False))(x, index)
