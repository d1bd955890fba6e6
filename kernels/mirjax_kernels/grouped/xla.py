"""The grouped matmul in plain XLA, for every device: a loop over tiles, or on a GPU a form with no host sync."""

import functools

import jax
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.grouped import tile_loop, xla_gpu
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
    loop = functools.partial(tile_loop.multiply, typical_size=typical_size)
    gpu = xla_gpu.multiply
    return lax.platform_dependent(x, weights, group_sizes, layer, cuda=gpu, rocm=gpu, default=loop)
