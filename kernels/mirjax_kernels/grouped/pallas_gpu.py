"""The grouped matmul for NVIDIA GPUs from Ampere on: what it supports, its call, and the bytes that it moves."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels import mosaic_gpu as hardware
from mirjax_kernels.grouped.pallas_gpu_kernel import multiply_tiles
from mirjax_kernels.grouped.pallas_gpu_tiles import STRIP, Grid, choose_sizes, weight_bytes, window_rows
from mirjax_kernels.grouped.weights import ExpertWeights, GroupedShape
from mirjax_kernels.mosaic_gpu import ROW_ALIGNMENT
from mirjax_kernels.traffic import Copy

unsupported_device = hardware.unsupported_device


def unsupported_shape(shape: GroupedShape, *, interpret: bool) -> str | None:
    """Why the kernel cannot run this shape with the installed jax, or None if it can."""
    if shape.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, but the dtype is {jnp.dtype(shape.dtype).name}"
    if shape.inputs % STRIP or shape.outputs % STRIP:
        return f"it needs inputs and outputs that are multiples of {STRIP}, but has {shape.inputs} and {shape.outputs}"
    if (group := shape.packing and shape.packing.group) and group not in (16, 32) and group % STRIP:
        return f"it needs a scale for each 16 or 32 inputs, or for a multiple of {STRIP}, but has one for {group}"
    if jax.__version_info__ < (0, 11, 2):
        return f"it needs jax 0.11.2, but this is {jax.__version__} (upgrade, on Python 3.12)"
    return hardware.missing_interpreter() if interpret else None


def multiply(
    x: Float[Array, "rows inputs"],
    weights: ExpertWeights,
    group_sizes: Int[Array, " groups"],
    *,
    layer: Int[Array, ""] | None,
    typical_size: float,
    interpret: bool,
) -> Float32[Array, "rows outputs"]:
    gpu, shape = gpu_for(interpret), GroupedShape.of(weights, x.dtype)
    grid = _grid(shape, len(x), typical_size, gpu)
    # A masked sum is one launch, and `cumsum` is several. Only a negative size could take a copy out of bounds.
    groups = jnp.arange(weights.groups)
    ends = jnp.where(groups <= groups[:, None], jnp.maximum(group_sizes, 0), 0).sum(1, dtype=jnp.int32)
    # To whole bands, and at least one tile. XLA fuses this into the gather or the activation that makes the rows.
    padded = jnp.pad(x, [(0, grid.rows - len(x)), (0, 0)])
    options: dict[str, Any] = {"shape": shape, "grid": grid, "generation": gpu.generation, "interpret": interpret}
    return multiply_tiles(padded, weights.kernel, ends, layer, name="grouped_matmul", **options)[: len(x)]


def copies(
    x: jax.ShapeDtypeStruct, weights: ExpertWeights, group_sizes: np.ndarray, *, typical_size: float, device: jax.Device
) -> Iterator[Copy]:
    """The kernel's memory traffic."""
    shape = GroupedShape.of(weights, x.dtype)
    return copies_of(shape, _grid(shape, x.shape[0], typical_size, hardware.gpu_of(device)), np.cumsum(group_sizes))


def copies_of(shape: GroupedShape, grid: Grid, ends: np.ndarray) -> Iterator[Copy]:
    """The copies by block, summed over its steps. A region of weights is a split of a strip, with its scales."""
    tiles, sizes = grid.tile(np.arange(grid.blocks), ends.__getitem__), grid.sizes
    heights = np.array(sizes.heights)[grid.height_index(tiles)]
    work = np.stack([*tiles, heights, grid.first_band(tiles, heights), grid.first_strip(tiles)], 1)
    inputs, width = sizes.steps * sizes.depth, sizes.width
    strip_bytes = weight_bytes(shape, inputs, STRIP)
    if packing := shape.packing:
        # A last window may overlap the one before it, and then finds those rows in the cache.
        rows = window_rows(shape, inputs)
        strip_bytes += rows * STRIP * (jnp.dtype(packing.scale_dtype).itemsize + packing.has_zeros)
    yield Copy("ends", 4 * shape.groups, stored=False)
    for split, tile in itertools.product(range(grid.splits), work[tiles.start < tiles.stop].tolist()):
        group, start, stop, column, height, first_band, first_strip = tile
        for strip in range(first_strip, first_strip + width // STRIP):
            yield Copy(("weights", group, split, strip), strip_bytes, stored=True)
        for band in range(first_band, first_band + height // ROW_ALIGNMENT):
            yield Copy(("x", split, band), 2 * ROW_ALIGNMENT * inputs, stored=False)
        yield Copy(None, 4 * (stop - start) * min(width, shape.outputs - column * width), stored=False)


def gpu_for(interpret: bool) -> hardware.Gpu:
    return hardware.INTERPRETED if interpret else hardware.target_gpu()


def _grid(shape: GroupedShape, rows: int, typical_size: float, gpu: hardware.Gpu) -> Grid:
    sizes = choose_sizes(shape, typical_size, gpu.shared_bytes)
    return Grid(sizes, shape.groups, max(rows + -rows % ROW_ALIGNMENT, sizes.rows), shape.outputs)
