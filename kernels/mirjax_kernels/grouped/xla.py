"""The grouped matmul in plain XLA, for every device."""

import jax
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.grouped import tile_loop
from mirjax_kernels.grouped.weights import ExpertWeights, GroupedShape


def unsupported_shape(shape: GroupedShape, *, interpret: bool) -> str | None:
    """Every shape runs."""
    return None


def unsupported_device(device: jax.Device) -> str | None:
    """Every device runs it."""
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
    return tile_loop.multiply(x, weights, group_sizes, layer, typical_size)
