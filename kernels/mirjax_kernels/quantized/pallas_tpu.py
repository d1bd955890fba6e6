"""The quantised matmul on a TPU. It is the grouped matmul's kernel, with one group."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.grouped import pallas_tpu as grouped
from mirjax_kernels.grouped.pallas_tpu_kernel import Visits, multiply_visits
from mirjax_kernels.grouped.weights import GroupedShape
from mirjax_kernels.quantized.selection import matmul_shape
from mirjax_kernels.quantized.weight import Quantized
from mirjax_kernels.traffic import Copy

unsupported_device, unsupported_shape = grouped.unsupported_device, grouped.unsupported_shape


def multiply(
    x: Float[Array, "rows inputs"], weight: Quantized, *, layer: Int[Array, ""] | None, interpret: bool
) -> Float32[Array, "rows outputs"]:
    tiles = grouped.choose_tiles(matmul_shape(weight), len(x), len(x))
    padded = jnp.pad(x, [(0, -len(x) % tiles.rows), (0, 0)])
    count = len(padded) // tiles.rows
    matrices, starts, stops = (jnp.full(count, n, jnp.int32) for n in (0 if layer is None else layer, 0, len(padded)))
    visits, tile = Visits(jnp.arange(count), matrices, starts, stops), (tiles.rows, tiles.outputs)
    out = multiply_visits(padded, weight, visits, count, tile=tile, interpret=interpret, name="quantized_matmul")
    return out[: len(x)]


def copies(rows: int, shape: GroupedShape, *, device: jax.Device) -> Iterator[Copy]:
    """The kernel's memory traffic."""
    return grouped.copies_of(shape, grouped.choose_tiles(shape, rows, rows), np.array([rows]))
