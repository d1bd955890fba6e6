"""The grouped matmul for NVIDIA GPUs from Ampere on: what it supports, its call, and the bytes that it moves."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels import mosaic_gpu as hardware
from mirjax_kernels.grouped.pallas_gpu_kernel import multiply_tiles
from mirjax_kernels.grouped.pallas_gpu_tiles import STRIP, Grid, choose_sizes, scale_rows, weight_bytes
from mirjax_kernels.grouped.weights import ExpertWeights, GroupedShape
from mirjax_kernels.mosaic_gpu import ROW_ALIGNMENT
from mirjax_kernels.traffic import Copy

# With more, a tile's scales would leave no room for two stages in the smallest shared memory, which is Ada's.
_MOST_MXFP4_INPUTS = 12288

unsupported_device = hardware.unsupported_device


def unsupported_shape(shape: GroupedShape, *, interpret: bool) -> str | None:
    """Why the kernel cannot run this shape with the installed jax, or None if it can."""
    if shape.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, but the dtype is {jnp.dtype(shape.dtype).name}"
    if shape.inputs % STRIP or shape.outputs % STRIP:
        return f"it needs inputs and outputs that are multiples of {STRIP}, but has {shape.inputs} and {shape.outputs}"
    if shape.format == "mxfp4" and shape.inputs > _MOST_MXFP4_INPUTS:
        return f"it needs at most {_MOST_MXFP4_INPUTS} inputs in MXFP4, but has {shape.inputs}"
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
    gpu = hardware.INTERPRETED if interpret else hardware.target_gpu()
    grid = _grid(GroupedShape.of(weights, x.dtype), len(x), typical_size, gpu)
    # A masked sum is one launch, and `cumsum` is several. Only a negative size could take a copy out of bounds.
    groups = jnp.arange(weights.groups)
    ends = jnp.where(groups <= groups[:, None], jnp.maximum(group_sizes, 0), 0).sum(1, dtype=jnp.int32)
    # To whole bands, and at least one tile. XLA fuses this into the gather or the activation that makes the rows.
    padded = jnp.pad(x, [(0, grid.rows - len(x)), (0, 0)])
    out = multiply_tiles(padded, weights, ends, layer, grid=grid, generation=gpu.generation, interpret=interpret)
    return out[: len(x)]


def copies(
    x: jax.ShapeDtypeStruct, weights: ExpertWeights, group_sizes: np.ndarray, *, typical_size: float, device: jax.Device
) -> Iterator[Copy]:
    """The kernel's memory traffic by block, summed over its steps. A region of weights is a strip with its scales."""
    shape = GroupedShape.of(weights, x.dtype)
    grid = _grid(shape, x.shape[0], typical_size, hardware.gpu_of(device))
    ends = np.cumsum(group_sizes)
    tiles = grid.tile(np.arange(grid.blocks), ends.__getitem__)
    heights = np.array(grid.sizes.heights)[grid.height_index(tiles)]
    work = np.stack([*tiles, heights, grid.first_band(tiles, heights), grid.first_strip(tiles)], 1)
    scale_bytes = 4 if shape.format == "int8" else scale_rows(shape)
    strip_bytes, width = weight_bytes(shape, shape.inputs, STRIP) + scale_bytes * STRIP, grid.sizes.width
    yield Copy("ends", 4 * shape.groups, stored=False)
    for group, start, stop, column, height, first_band, first_strip in work[tiles.start < tiles.stop].tolist():
        for strip in range(first_strip, first_strip + width // STRIP):
            yield Copy(("weights", group, strip), strip_bytes, stored=True)
        for band in range(first_band, first_band + height // ROW_ALIGNMENT):
            yield Copy(("x", band), 2 * ROW_ALIGNMENT * shape.inputs, stored=False)
        yield Copy(None, 4 * (stop - start) * min(width, shape.outputs - column * width), stored=False)


def _grid(shape: GroupedShape, rows: int, typical_size: float, gpu: hardware.Gpu) -> Grid:
    sizes = choose_sizes(shape, typical_size, gpu.shared_bytes)
    return Grid(sizes, shape.groups, max(rows + -rows % ROW_ALIGNMENT, sizes.rows), shape.outputs)
