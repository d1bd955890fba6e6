"""The grouped matmul and its gradient as loops over tiles of rows, since `lax.ragged_dot` is dense on a CPU.

A loop's length is data, so only groups that have rows cost work. A GPU would sync with the host on each iteration.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from mirjax_kernels.grouped.rows import Layer, Sizes, group_ends, group_of_rows
from mirjax_kernels.grouped.weights import ExpertWeights, project

Carry = TypeVar("Carry")
Weights = TypeVar("Weights")


def tile_rows(typical_size: float, rows: int) -> int:
    """The rows in a tile: a little over a typical group.

    Each further tile reads its weights again, and each spare row is wasted work.
    """
    return min(rows, 8 * math.ceil((typical_size + 2 * math.sqrt(typical_size)) / 8))


def multiply(
    x: Float[Array, "rows inputs"], weights: ExpertWeights, group_sizes: Sizes, layer: Layer, typical_size: float
) -> Float32[Array, "rows outputs"]:
    size = tile_rows(typical_size, len(x))
    padded = jnp.pad(x, [(0, size), (0, 0)])

    def run_tile(start: Array, end: Array, index: Any, out: Array) -> Array:
        """Rows past `end` belong to later tiles, which overwrite them."""
        products = project(lax.dynamic_slice_in_dim(padded, start, size), select(weights, index))
        return lax.dynamic_update_slice_in_dim(out, products, start, 0)

    zeros = jnp.zeros((len(padded), weights.outputs), jnp.float32)
    return _fold(run_tile, zeros, group_sizes, layer, len(x), size)[: len(x)]


def pull_back(
    cotangent: Float32[Array, "rows outputs"],
    x: Float[Array, "rows inputs"],
    weights: ExpertWeights,
    group_sizes: Sizes,
    layer: Layer,
    typical_size: float,
) -> tuple[Float[Array, "rows inputs"], ExpertWeights]:
    """The gradients with respect to `x` and to the float weights."""
    size = tile_rows(typical_size, len(x))
    padded = [jnp.pad(array, [(0, size), (0, 0)]) for array in (x, cotangent)]

    def run_tile(start: Array, end: Array, index: Any, sums: tuple[Array, Any]) -> tuple[Array, Any]:
        expert, inside = select(weights, index), (start + jnp.arange(size) < end)[:, None]
        tile, tile_cotangent = (jnp.where(inside, lax.dynamic_slice_in_dim(array, start, size), 0) for array in padded)

        def product(tile: Array, floats: Any) -> Array:
            return project(tile, jax.tree.map(lambda codes, leaf: codes if leaf is None else leaf, expert, floats))

        by_tile, by_expert = jax.vjp(product, tile, _floats(expert))[1](tile_cotangent)
        return (
            lax.dynamic_update_slice_in_dim(sums[0], jnp.where(inside, by_tile, 0), start, 0),
            jax.tree.map(lambda total, gradient: total.at[index].add(gradient), sums[1], by_expert),
        )

    zeros = jax.tree.map(jnp.zeros_like, (padded[0], _floats(weights)))
    by_x, by_weights = _fold(run_tile, zeros, group_sizes, layer, len(x), size)
    return by_x[: len(x)], by_weights


def _fold(
    run_tile: Callable[[Array, Array, Any, Carry], Carry],
    first: Carry,
    sizes: Sizes,
    layer: Layer,
    rows: int,
    size: int,
) -> Carry:
    """Calls `run_tile(start, end, index, carry)` for each tile in order. `index` picks its matrix from the weights."""
    ends, groups = group_ends(sizes), group_of_rows(sizes, rows)

    def step(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        start, carry = state
        group = groups[start]
        end = jnp.minimum(start + size, ends[group])
        return end, run_tile(start, end, group if layer is None else (layer, group), carry)

    last = jnp.minimum(ends[-1], rows)
    return lax.while_loop(lambda state: state[0] < last, step, (jnp.zeros((), ends.dtype), first))[1]


def select(weights: Weights, index: Any) -> Weights:
    """Indexes each array, inside a loop. Without the barrier, a CPU widens all that are bfloat16 ahead of that loop."""
    weights, index = lax.optimization_barrier((weights, index))
    return jax.tree.map(lambda array: array[index], weights)


def _floats(weights: ExpertWeights) -> Any:
    return jax.tree.map(lambda array: array if jnp.issubdtype(array.dtype, jnp.floating) else None, weights)
