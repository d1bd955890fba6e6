"""The XLA grouped matmul's forms for a GPU. None has a data-dependent loop or branch, as each costs a host sync.

The shapes alone pick a form, and a form treats all of its rows alike, so a row's bits depend on no other row.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.grouped.rows import Layer, Sizes, group_ends, group_of_rows
from mirjax_kernels.grouped.weights import ExpertWeights, Kernel, project
from mirjax_kernels.quantized.unpack import decode, factors, is_scaled_last, precision_for, split_inputs
from mirjax_kernels.quantized.weight import Quantized

Rows = Float[Array, "rows inputs"]
Products = Float32[Array, "rows outputs"]
Form = Callable[[Rows, ExpertWeights, Sizes, Layer], Products]

# Up to about this many rows, by the bytes of an element, a matmul takes only the time of reading its matrix.
_FREE_ROWS = {2: 128, 4: 32}
# A reduction reads a matrix for each row, so the loop overtakes it once groups average a few rows. Packed weights keep
# to it for longer, since the loop may have to write them out.
_MOST_REDUCED_ROWS, _MOST_REDUCED_PACKED_ROWS = 4, 16
_LOOP_TILES = 32, 64, 128, 256, 512
# An iteration's launches, and its read or copy of a matrix, cost about as much as this many rows of its matmul.
_TRIP_OVERHEAD = 192


def multiply(x: Rows, weights: ExpertWeights, group_sizes: Sizes, layer: Layer) -> Products:
    return choose_form(x, weights, stacked=layer is not None)(x, weights, group_sizes, layer)


def choose_form(x: Rows, weights: ExpertWeights, *, stacked: bool) -> Form:
    """Picks a form by the total rows and not by a typical size, since the work cannot follow the actual group sizes."""
    rows, groups = x.shape[0], weights.groups
    # cuBLAS would need a copy of a stack's layer, or of all the weights unpacked.
    if weights.packing is None and not stacked and groups <= rows <= _FREE_ROWS.get(x.dtype.itemsize, 0):
        return by_all_groups
    if rows <= groups * (_MOST_REDUCED_ROWS if weights.packing is None else _MOST_REDUCED_PACKED_ROWS):
        return by_reduction
    return by_loop


def by_all_groups(x: Rows, weights: ExpertWeights, group_sizes: Sizes, layer: Layer) -> Products:
    """One matmul of every row with every matrix, from which each row takes its own product."""
    # With the groups as a batch, the matrices are read as they lie.
    assert not isinstance(weights.kernel, Quantized)
    repeated = jnp.broadcast_to(x, (weights.groups, *x.shape))
    products = jnp.matmul(repeated, weights.kernel, precision=precision_for(x), preferred_element_type=jnp.float32)
    return products.at[group_of_rows(group_sizes, len(x)), jnp.arange(len(x))].get(mode="clip")


def by_reduction(x: Rows, weights: ExpertWeights, group_sizes: Sizes, layer: Layer) -> Products:
    """Each row gathers its matrix, unpacks it and sums its products. Every GPU fuses that, and writes out no weight."""
    kernel, index = _flatten(weights), _flat_index(weights, layer, group_of_rows(group_sizes, len(x)))
    x = x.astype(jnp.float32)
    if not isinstance(kernel, Quantized):
        return _sum_over_inputs(x[..., None] * kernel.at[index].get(mode="clip").astype(jnp.float32))
    packing, code_rows = kernel.packing, kernel.codes.shape[1]

    def for_each_code(array: Array) -> Array:
        """Were a scale gathered once and broadcast, XLA would write out every row's scales."""
        rows = index[:, None] * array.shape[1] + jnp.arange(code_rows) // (kernel.group * packing.bits // 8)
        return array.reshape(-1, weights.outputs).at[rows].get(mode="clip")

    zeros = None if kernel.zeros is None else for_each_code(kernel.zeros)
    values = decode(packing.format, kernel.codes.at[index].get(mode="clip"), zeros, jnp.float32, gpu=True)
    first, *rest = (rows[..., None] * part for rows, part in zip(split_inputs(x, packing), values, strict=True))
    if is_scaled_last(packing):
        return _sum_over_inputs(sum(rest, first)) * kernel.scales.at[index, 0].get(mode="clip")
    return _sum_over_inputs(sum(rest, first) * factors(for_each_code(kernel.scales)).astype(jnp.float32))


def by_loop(x: Rows, weights: ExpertWeights, group_sizes: Sizes, layer: Layer) -> Products:
    """A matmul for each tile of rows, in a loop that is as long as the worst case.

    From Ampere on, XLA reads floats and int8 in place. It unpacks MXFP4 inside the matmul only from jax 0.12.1, and
    with `xla_gpu_experimental_enable_subchannel_dequantisation_fusion` set. Otherwise a trip writes out one matrix.
    """
    size = loop_tile_rows(len(x), weights.groups)
    padded = jnp.pad(x, [(0, size), (0, 0)])

    def run_tile(out: Array, tile: _Tiles) -> tuple[Array, None]:
        """Rows past the end of the tile's group belong to later tiles, which overwrite them, or to no group."""
        index = _flat_index(weights, layer, tile.groups)
        select = functools.partial(lax.dynamic_index_in_dim, index=index, keepdims=False, allow_negative_indices=False)
        rows = lax.dynamic_slice_in_dim(padded, tile.starts, size, allow_negative_indices=False)
        products = project(rows, jax.tree.map(select, _flatten(weights)), gpu=True)
        return lax.dynamic_update_slice_in_dim(out, products, tile.starts, 0, allow_negative_indices=False), None

    zeros = jnp.zeros((len(padded), weights.outputs), jnp.float32)
    return lax.scan(run_tile, zeros, _plan_tiles(group_sizes, len(x), size))[0][: len(x)]


def loop_tile_rows(rows: int, groups: int) -> int:
    """The rows in a tile. Larger tiles make fewer iterations, and smaller ones waste fewer rows."""
    return min(_LOOP_TILES, key=lambda size: _most_tiles(rows, groups, size) * (_TRIP_OVERHEAD + size))


class _Tiles(NamedTuple):
    """Each tile's first row and its group. Tiles that no group needs come last, and start after the last group."""

    starts: Int[Array, " tiles"]
    groups: Int[Array, " tiles"]


def _plan_tiles(group_sizes: Sizes, rows: int, size: int) -> _Tiles:
    counts, most = (group_sizes + size - 1) // size, _most_tiles(rows, len(group_sizes), size)
    tiles_before = jnp.arange(most)[:, None] - (group_ends(counts) - counts)
    return _Tiles(jnp.clip(tiles_before * size, 0, group_sizes).sum(1), group_of_rows(counts, most))


def _most_tiles(rows: int, groups: int, size: int) -> int:
    """The worst-case number of tiles, in which each group's first row takes a tile of its own."""
    filled = min(rows, groups)
    return filled + (rows - filled) // size


def _flatten(weights: ExpertWeights) -> Kernel:
    """Merges the axes of layers and groups, since a matmul fuses a slice of only the first axis."""
    kernel = weights.kernel.plain() if isinstance(weights.kernel, Quantized) else weights.kernel
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[-2:]), kernel)


def _flat_index(weights: ExpertWeights, layer: Layer, groups: Int[Array, "*rows"]) -> Int[Array, "*rows"]:
    """Each row's matrix in the flattened stack. Rows of no group take the last, so that they all read one matrix."""
    groups = jnp.minimum(groups, weights.groups - 1)
    return groups if layer is None else layer * weights.groups + groups


def _sum_over_inputs(terms: Float32[Array, "rows inputs outputs"]) -> Products:
    # Left to itself, XLA lays the summed axis last, and neighbouring threads then read weights that lie a row apart.
    return with_layout_constraint(terms, Layout(major_to_minor=(0, 1, 2))).sum(1)
