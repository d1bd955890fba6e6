"""The XLA grouped matmul's forms for a GPU. None has a data-dependent loop or branch, as each costs a host sync.

The shapes alone pick a form, and a form treats all of its rows alike, so a row's bits depend on no other row.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, BFloat16, Float, Float16, Float32, Int, UInt8

from mirjax_kernels.grouped.rows import Layer, Sizes, group_ends, group_of_rows
from mirjax_kernels.grouped.weights import MXFP4_BLOCK, ExpertWeights, dot, precision_for, project

Rows = Float[Array, "rows inputs"]
Products = Float32[Array, "rows outputs"]
Form = Callable[[Rows, ExpertWeights, Sizes, Layer], Products]

# Up to about this many rows, by the bytes of an element, a matmul takes only the time of reading its matrix.
_FREE_ROWS = {2: 128, 4: 32}
# A reduction reads a matrix for each row, so the loop overtakes it once groups average a few rows. Packed weights keep
# to it for longer, since the loop may have to write them out.
_MOST_REDUCED_ROWS = {"float": 4, "int8": 16, "mxfp4": 16}
_LOOP_TILES = 32, 64, 128, 256, 512
# An iteration's launches, and its read or copy of a matrix, cost about as much as this many rows of its matmul.
_TRIP_OVERHEAD = 192
_BLOCK_BYTES = MXFP4_BLOCK // 2
_FLOAT16_MASK = np.uint16(0b1_00011_1000000000).view(np.int16)


def multiply(x: Rows, weights: ExpertWeights, group_sizes: Sizes, layer: Layer) -> Products:
    return choose_form(x, weights, stacked=layer is not None)(x, weights, group_sizes, layer)


def choose_form(x: Rows, weights: ExpertWeights, *, stacked: bool) -> Form:
    """Picks a form by the total rows and not by a typical size, since the work cannot follow the actual group sizes."""
    rows, groups = x.shape[0], weights.groups
    # cuBLAS would need a copy of a stack's layer, or of all the weights unpacked.
    if weights.format == "float" and not stacked and groups <= rows <= _FREE_ROWS.get(x.dtype.itemsize, 0):
        return by_all_groups
    if rows <= groups * _MOST_REDUCED_ROWS[weights.format]:
        return by_reduction
    return by_loop


def by_all_groups(x: Rows, weights: ExpertWeights, group_sizes: Sizes, layer: Layer) -> Products:
    """One matmul of every row with every matrix, from which each row takes its own product."""
    # With the groups as a batch, the matrices are read as they lie.
    repeated = jnp.broadcast_to(x, (weights.groups, *x.shape))
    products = jnp.matmul(repeated, weights.kernel, precision=precision_for(x), preferred_element_type=jnp.float32)
    return products.at[group_of_rows(group_sizes, len(x)), jnp.arange(len(x))].get(mode="clip")


def by_reduction(x: Rows, weights: ExpertWeights, group_sizes: Sizes, layer: Layer) -> Products:
    """Each row gathers its matrix, unpacks it and sums its products. Every GPU fuses that, and writes out no weight."""
    kernel, scales, _ = _flatten(weights)
    index = _flat_index(weights, layer, group_of_rows(group_sizes, len(x)))
    rows, matrices = x.astype(jnp.float32)[..., None], kernel.at[index].get(mode="clip")
    if scales is None:
        return _sum_over_inputs(rows * matrices.astype(jnp.float32))
    if weights.format == "int8":
        return _sum_over_inputs(rows * matrices.astype(jnp.float32)) * scales.at[index, 0].get(mode="clip")
    # A scale is gathered for each byte. Were it gathered once and broadcast, XLA would write out every row's scales.
    scale_rows = index[:, None] * scales.shape[1] + jnp.arange(kernel.shape[1]) // _BLOCK_BYTES
    powers = _powers(scales.reshape(-1, weights.outputs).at[scale_rows].get(mode="clip")).astype(jnp.float32)
    even, odd = (half.astype(jnp.float32) for half in _decode(matrices))
    return _sum_over_inputs((rows[:, 0::2] * even + rows[:, 1::2] * odd) * powers)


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
        products = _project(rows, jax.tree.map(select, _flatten(weights)))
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


def _flatten(weights: ExpertWeights) -> ExpertWeights:
    """Merges the axes of layers and groups, since a matmul fuses a slice of only the first axis."""
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[-2:]), weights)


def _flat_index(weights: ExpertWeights, layer: Layer, groups: Int[Array, "*rows"]) -> Int[Array, "*rows"]:
    """Each row's matrix in the flattened stack. Rows of no group take the last, so that they all read one matrix."""
    groups = jnp.minimum(groups, weights.groups - 1)
    return groups if layer is None else layer * weights.groups + groups


def _sum_over_inputs(terms: Float32[Array, "rows inputs outputs"]) -> Products:
    # Left to itself, XLA lays the summed axis last, and neighbouring threads then read weights that lie a row apart.
    return with_layout_constraint(terms, Layout(major_to_minor=(0, 1, 2))).sum(1)


def _project(x: Rows, expert: ExpertWeights) -> Products:
    """`project`, with MXFP4 unpacked in steps that XLA can fuse into a matmul."""
    if expert.scales is None or expert.format == "int8":
        return project(x, expert)
    blocks = expert.inputs // MXFP4_BLOCK
    powers = _powers(expert.scales[:blocks, None])
    halves = (half.astype(jnp.bfloat16).reshape(blocks, _BLOCK_BYTES, -1) * powers for half in _decode(expert.kernel))
    even, odd = (half.reshape(expert.kernel.shape).astype(x.dtype) for half in halves)
    return dot(x[:, 0::2], even) + dot(x[:, 1::2], odd)


def _decode(codes: UInt8[Array, "*shape"]) -> list[Float16[Array, "*shape"]]:
    """The values in the low four bits, and in the high. XLA fuses no shift into a matmul, and no step that narrows."""

    def high_values(signed: Array) -> Array:
        # The sign is extended, and the other three bits become the lowest two of a float16's exponent and the first
        # of its fraction. So the code for a half is subnormal here too, and only the exponent's bias differs.
        bits = (signed.astype(jnp.int16) * 32) & _FLOAT16_MASK
        return bits.view(jnp.float16) * 2**14

    signed = codes.view(jnp.int8)
    return [high_values(signed * 16), high_values(signed)]


def _powers(scales: UInt8[Array, "*shape"]) -> BFloat16[Array, "*shape"]:
    """Decodes MXFP4 scales, each of which is a bare exponent."""
    return (scales.astype(jnp.uint16) << 7).view(jnp.bfloat16)
