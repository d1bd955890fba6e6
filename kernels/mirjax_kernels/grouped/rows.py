"""Which rows belong to which group."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

Layer = Int[Array, ""] | None
Sizes = Int[Array, " groups"]
# Up to this many rows are sorted by comparing all pairs. That takes a GPU two launches, and a sort four or five.
_MOST_COUNTED = 2048


def count(mask: Bool[Array, "rows columns"]) -> Int[Array, " rows"]:
    """The true entries of each row. For `mask.sum(1)`, a GPU would first write the mask out in a launch of its own."""
    return jnp.where(mask, 1, 0).sum(1, dtype=jnp.int32)


def group_ends(group_sizes: Sizes) -> Sizes:
    """The running total, as a masked sum. That is one launch on a GPU, where `cumsum` is several."""
    groups = jnp.arange(len(group_sizes))
    return jnp.where(groups <= groups[:, None], group_sizes, 0).sum(1, dtype=jnp.int32)


def group_of_rows(group_sizes: Sizes, rows: int) -> Int[Array, " rows"]:
    """Each row's group. A row past the last group gets the number of groups."""
    return count(jnp.arange(rows)[:, None] >= group_ends(group_sizes))


def sort_by_group(groups: Int[Array, " rows"]) -> tuple[Int[Array, " rows"], Int[Array, " rows"]]:
    """A stable sort. Returns the row at each sorted position, and the sorted position of each row."""
    numbers = jnp.arange(len(groups))
    if len(groups) > _MOST_COUNTED:
        order = jnp.argsort(groups)
        return order, jnp.zeros_like(order).at[order].set(numbers, unique_indices=True)
    keys = groups * len(groups) + numbers
    places = count(keys < keys[:, None])
    return jnp.where(places == numbers[:, None], numbers, 0).sum(1), places
