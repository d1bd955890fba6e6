"""The grouped matmul on a TPU: what it supports, its tiles and its copies.

Floats go to the megablox kernel that JAX ships, and quantised weights to our own.
The grid is tiles of outputs, then visits, then tiles of inputs. A visit is a tile of rows and a group with rows in it.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, make_group_metadata
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.attention.pallas_tpu import DTYPES, unsupported_device
from mirjax_kernels.attention.pallas_tpu_kernel import LANES
from mirjax_kernels.grouped.pallas_tpu_kernel import Visits, chunk_rows, multiply_visits
from mirjax_kernels.grouped.weights import ExpertWeights, GroupedShape
from mirjax_kernels.quantized.cases import quantized_shapes
from mirjax_kernels.quantized.weight import Quantized
from mirjax_kernels.traffic import Copy

__all__ = ["copies", "multiply", "unsupported_device", "unsupported_shape"]

# megablox keeps the compiler's default limit on vector memory, which is 16 MiB on a v5e. The compiler needs the rest.
VMEM_BYTES = 12 << 20
# Rows of bfloat16 are stored in groups of this many.
_ROW_ALIGNMENT = 16
# The rows are read again for each tile of outputs. With fewer outputs than this, that takes longer than the matmul.
_FEWEST_OUTPUTS = 512


class Tiles(NamedTuple):
    """A tile's sizes, in the order that megablox takes them."""

    rows: int
    inputs: int
    outputs: int


def unsupported_shape(shape: GroupedShape, *, interpret: bool) -> str | None:
    """Why the kernel cannot run this shape, or None if it can."""
    if shape.dtype.name not in DTYPES:
        return f"a TPU computes in {' or '.join(DTYPES)}, not {shape.dtype}"
    if shape.packing is None:
        return None
    if shape.packing.group and shape.packing.group % 16:
        return f"it needs a scale for a multiple of 16 inputs, but has one for {shape.packing.group}"
    if vmem_bytes(shape, Tiles(_ROW_ALIGNMENT, shape.inputs, LANES)) > VMEM_BYTES:
        return f"its smallest tile of {shape.inputs} inputs does not fit in vector memory"
    return None


def multiply(
    x: Float[Array, "rows inputs"],
    weights: ExpertWeights,
    group_sizes: Int[Array, " groups"],
    *,
    layer: Int[Array, ""] | None,
    typical_size: float,
    interpret: bool,
) -> Float32[Array, "rows outputs"]:
    tiles = choose_tiles(GroupedShape.of(weights, x.dtype), len(x), typical_size)
    padded = jnp.pad(x, [(0, -len(x) % tiles.rows), (0, 0)])
    # A step of only padding gives a row to the first group, so that the pipeline never runs on a grid of no steps.
    group_sizes = jnp.where(group_sizes.any() | (jnp.arange(weights.groups) > 0), group_sizes, 1)
    if isinstance(weights.kernel, Quantized):
        visits, count = _plan_visits(group_sizes, len(padded), tiles.rows, layer)
        options: dict[str, Any] = {"tile": (tiles.rows, tiles.outputs), "interpret": interpret}
        return multiply_visits(padded, weights.kernel, visits, count, name="grouped_matmul", **options)[: len(x)]
    # megablox takes the matrix of group `g` from index `g - group_offset`. So a negative offset reads a layer of the
    # flat stack in place, and the tables in scalar memory stay those of one layer.
    flat = weights.kernel.reshape(-1, weights.inputs, weights.outputs)
    offset = None if layer is None else -layer * weights.groups
    # The kernel's matmul names no precision, and so takes this one. By default a TPU would round float32 operands.
    precision = "highest" if x.dtype == jnp.float32 else "default"
    with jax.named_scope("grouped_matmul"), jax.default_matmul_precision(precision):
        out = gmm(padded, flat, group_sizes, tiling=tiles, group_offset=offset, interpret=interpret)
    return out[: len(x)]


def _plan_visits(group_sizes: Array, rows: int, tile_rows: int, layer: Array | None) -> tuple[Visits, Array]:
    """megablox's plan, and the number of its visits that are needed."""
    options: dict[str, Any] = {"start_group": 0, "num_nonzero_groups": len(group_sizes), "visit_empty_groups": False}
    (offsets, groups, row_tiles), count = make_group_metadata(group_sizes=group_sizes, m=rows, tm=tile_rows, **options)
    matrices = groups if layer is None else layer * len(group_sizes) + groups
    return Visits(row_tiles, matrices, offsets[groups], offsets[groups + 1]), count


def choose_tiles(shape: GroupedShape, rows: int, typical_size: float) -> Tiles:
    """The tile sizes.

    The inputs stay whole if they can, since a group's matrix then stays in vector memory between its visits.
    """
    # Every visit multiplies a whole tile of rows, so a tall one pays only for large groups.
    tile_rows = min(256 if typical_size >= 512 else 128, _round_up(rows, _ROW_ALIGNMENT))
    narrow = min(shape.outputs, _FEWEST_OUTPUTS)
    if shape.packing is None:
        smaller = (Tiles(tile_rows, _cut(shape.inputs, cuts), narrow) for cuts in itertools.count(1))
    else:
        # Our kernel never cuts the inputs. Lower tiles unpack the weight more often, so they are the last resort.
        heights = range(tile_rows, 0, -_ROW_ALIGNMENT)
        smaller = (Tiles(height, shape.inputs, min(narrow, LANES)) for height in heights)
    tiles = next(tiles for tiles in smaller if vmem_bytes(shape, tiles) <= VMEM_BYTES)
    candidates = (tiles._replace(outputs=_cut(shape.outputs, cuts)) for cuts in itertools.count(1))
    return next(tiles for tiles in candidates if vmem_bytes(shape, tiles) <= VMEM_BYTES)


def vmem_bytes(shape: GroupedShape, tiles: Tiles) -> int:
    """Two buffers for each operand and for the result, the sums, and an estimate of the kernel's temporaries."""
    if packing := shape.packing:
        buffers = 2 * (
            tiles.rows * tiles.inputs * shape.dtype.itemsize + _weight_bytes(shape, tiles.inputs, tiles.outputs)
        )
        # In float32: the scales and zero points, the steps from a chunk's codes to its weights, and the sums.
        rows = 2 * tiles.inputs // (packing.group or tiles.inputs) + 4 * chunk_rows(packing) + 4 * tiles.rows
        return buffers + 4 * rows * tiles.outputs
    operands = (tiles.rows + tiles.outputs) * tiles.inputs
    # Operands in float32 are split in three of bfloat16. A last tile of inputs that is partial is masked in float32.
    converted = shape.dtype == jnp.float32 or shape.inputs % tiles.inputs != 0
    return operands * (2 * shape.dtype.itemsize + (6 if converted else 0)) + 4 * 4 * tiles.rows * tiles.outputs


def copies(
    x: jax.ShapeDtypeStruct, weights: ExpertWeights, group_sizes: np.ndarray, *, typical_size: float, device: jax.Device
) -> Iterator[Copy]:
    """The kernel's memory traffic, without its tables."""
    shape = GroupedShape.of(weights, x.dtype)
    return copies_of(shape, choose_tiles(shape, x.shape[0], typical_size), np.asarray(group_sizes))


def copies_of(shape: GroupedShape, tiles: Tiles, group_sizes: np.ndarray) -> Iterator[Copy]:
    """Pallas copies a block only where its index differs from that of the step before."""
    visits, itemsize = list_visits(group_sizes, tiles.rows), shape.dtype.itemsize
    columns, depths = range(0, shape.outputs, tiles.outputs), range(0, shape.inputs, tiles.inputs)
    held: tuple[object, ...] = ()
    for column, (group, row_tile), depth in itertools.product(columns, visits, depths):
        inputs, outputs = min(tiles.inputs, shape.inputs - depth), min(tiles.outputs, shape.outputs - column)
        blocks = rows, matrix, out = ("x", row_tile, depth), ("weights", group, depth, column), (row_tile, column)
        if rows not in held:
            yield Copy(rows, tiles.rows * inputs * itemsize, stored=False)
        if matrix not in held:
            yield Copy(matrix, _weight_bytes(shape, inputs, outputs), stored=True)
        if out not in held:
            yield Copy(None, tiles.rows * outputs * 4, stored=False)
        held = blocks


def list_visits(group_sizes: np.ndarray, tile_rows: int) -> list[tuple[int, int]]:
    """Each visit's group and tile of rows, as megablox plans them. Its own planner takes over a second to compile."""
    ends = np.cumsum(group_sizes).tolist()
    visits = [
        (group, row_tile)
        for group in np.flatnonzero(group_sizes).tolist()
        for row_tile in range((ends[group] - group_sizes[group]) // tile_rows, pl.cdiv(ends[group], tile_rows))
    ]
    return visits or [(0, 0)]


def _weight_bytes(shape: GroupedShape, inputs: int, outputs: int) -> int:
    """The bytes of a part of a matrix, with its scales and zero points."""
    if shape.packing is None:
        return inputs * outputs * shape.dtype.itemsize
    arrays = jax.tree.leaves(quantized_shapes(shape.packing, (inputs, outputs), shape.dtype))
    return sum(array.size * array.dtype.itemsize for array in arrays)


def _cut(length: int, cuts: int) -> int:
    """The size of each of `cuts` equal tiles: a whole axis, such as 2,880, or else a multiple of the lanes."""
    return min(length, _round_up(pl.cdiv(length, cuts), LANES))


def _round_up(count: int, unit: int) -> int:
    return count + -count % unit
