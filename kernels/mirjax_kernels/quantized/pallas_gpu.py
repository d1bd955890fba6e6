"""The quantised matmul for NVIDIA GPUs from Ampere on. It is the grouped matmul's kernel, with one group.

A decode has too few tiles of outputs to fill a GPU, so several blocks each sum a split of the inputs. XLA adds the
splits up in whichever launch reads the products next.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels import mosaic_gpu as hardware
from mirjax_kernels.grouped import pallas_gpu as grouped
from mirjax_kernels.grouped.pallas_gpu_kernel import multiply_tiles
from mirjax_kernels.grouped.pallas_gpu_tiles import STRIP, Grid, blocks_on_a_core, input_unit, sizes_for, weight_bytes
from mirjax_kernels.grouped.weights import GroupedShape
from mirjax_kernels.mosaic_gpu import ROW_ALIGNMENT
from mirjax_kernels.quantized.selection import matmul_shape
from mirjax_kernels.quantized.weight import Quantized
from mirjax_kernels.traffic import Copy

_HEIGHTS = 16, 32, 64, 128
# With fewer, a block would spend more time filling its ring than running it.
_FEWEST_INPUTS = 512

unsupported_device, unsupported_shape = grouped.unsupported_device, grouped.unsupported_shape


def multiply(
    x: Float[Array, "rows inputs"], weight: Quantized, *, layer: Int[Array, ""] | None, interpret: bool
) -> Float32[Array, "rows outputs"]:
    gpu, shape, rows = grouped.gpu_for(interpret), matmul_shape(weight), len(x)
    grid = choose_grid(shape, rows, gpu)
    padded, ends = jnp.pad(x, [(0, grid.rows - rows), (0, 0)]), jnp.asarray(np.array([rows], np.int32))
    options: dict[str, Any] = {"shape": shape, "grid": grid, "generation": gpu.generation, "interpret": interpret}
    out = multiply_tiles(padded, weight, ends, layer, name="quantized_matmul", **options)
    # A reduction would be a launch of its own.
    first, *rest = (out[start : start + rows] for start in range(0, len(out), grid.rows))
    return sum(rest, first)


def copies(rows: int, shape: GroupedShape, *, device: jax.Device) -> Iterator[Copy]:
    """The kernel's memory traffic."""
    return grouped.copies_of(shape, choose_grid(shape, rows, hardware.gpu_of(device)), np.array([rows]))


def choose_grid(shape: GroupedShape, rows: int, gpu: hardware.Gpu) -> Grid:
    """The lowest tile that holds the rows, and the most splits whose blocks all run at once."""
    height = next((height for height in _HEIGHTS if rows <= height), _HEIGHTS[-1])
    tiles = -(-rows // height) * -(-shape.outputs // (2 * STRIP))
    most = min(
        gpu.cores * blocks_on_a_core(height) // tiles,
        shape.inputs // _FEWEST_INPUTS,
        # Each split writes its sums, and they are read again. That stays below half of the weight's bytes.
        weight_bytes(shape, shape.inputs, 1) // (2 * 8 * rows),
    )
    units = shape.inputs // input_unit(shape, height)
    splits = max((count for count in range(1, most + 1) if units % count == 0), default=1)
    sizes = sizes_for(shape, (height,), gpu.shared_bytes, splits)
    return Grid(sizes, 1, max(rows + -rows % ROW_ALIGNMENT, height), shape.outputs, splits)
