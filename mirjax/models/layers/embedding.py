"""A lookup table other than a model's token embedding, such as learned positions."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Int

from mirjax.models.axes import UNSPLIT, Axis
from mirjax.models.layers.core import Hidden, look_up
from mirjax.models.weight import TILE_COLUMNS, Scope


class Embedding(nnx.Module):
    """A table of `rows` by `width`. With `Axis("vocab", ...)` as its rows, it is sharded, and may be quantised."""

    def __init__(self, scope: Scope, rows: int | Axis, width: int) -> None:
        sharded = isinstance(rows, Axis)
        self.width, self.split = width, scope.split if sharded else UNSPLIT
        self.table = scope.weight(
            {"weight": (rows, width)}, padding=(-width % TILE_COLUMNS,), summed=(-1, width) if sharded else None
        )

    def __call__(self, indices: Int[Array, " tokens"]) -> Hidden:
        # Without the barrier, a CPU converts a whole bfloat16 table to float32 ahead of the decode loop.
        table, indices = lax.optimization_barrier((self.table[...], jnp.asarray(indices)))
        return look_up(table, indices, self.split)[:, : self.width]
