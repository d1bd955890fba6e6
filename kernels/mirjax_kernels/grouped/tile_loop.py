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
        products = project(lax.dynamic_slice_in_dim(padded, start, size), select(weights.kernel, index))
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
) -> tuple[Float[Array, "rows inputs"], ExpertWeights | None]:
    """The gradients with respect to `x` and to weights in floats."""
    size = tile_rows(typical_size, len(x))
    padded = [jnp.pad(array, [(0, size), (0, 0)]) for array in (x, cotangent)]

    def run_tile(start: Array, end: Array, index: Any, sums: tuple[Array, Any]) -> tuple[Array, Any]:
        kernel, inside = select(weights.kernel, index), (start + jnp.arange(size) < end)[:, None]
        tile, tile_cotangent = (jnp.where(inside, lax.dynamic_slice_in_dim(array, start, size), 0) for array in padded)
        by_x, by_kernel = sums
        if by_kernel is None:
            (by_tile,) = jax.vjp(lambda tile: project(tile, kernel), tile)[1](tile_cotangent)
        else:
            by_tile, by_expert = jax.vjp(project, tile, kernel)[1](tile_cotangent)
            by_kernel = by_kernel.at[index].add(by_expert)
        return lax.dynamic_update_slice_in_dim(by_x, jnp.where(inside, by_tile, 0), start, 0), by_kernel

    zeros = jax.tree.map(jnp.zeros_like, (padded[0], weights.kernel if weights.packing is None else None))
    by_x, by_kernel = _fold(run_tile, zeros, group_sizes, layer, len(x), size)
    return by_x[: len(x)], None if by_kernel is None else ExpertWeights(by_kernel)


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
