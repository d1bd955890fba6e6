"""The grouped matmul. It checks its arguments, picks a back end and runs it under `jax.jit`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.grouped import tile_loop
from mirjax_kernels.grouped.rows import group_ends, group_of_rows
from mirjax_kernels.grouped.selection import GROUPED_MATMUL, backend
from mirjax_kernels.grouped.weights import ExpertWeights, GroupedShape
from mirjax_kernels.quantized.checks import check_quantized
from mirjax_kernels.quantized.weight import Quantized


class _Options(NamedTuple):
    implementation: str
    typical_size: float
    interpret: bool


@functools.partial(jax.jit, static_argnames=("typical_size", "implementation", "interpret"))
def grouped_matmul(
    x: Float[Array, "rows inputs"],
    weights: ExpertWeights,
    group_sizes: Int[Array, " groups"],
    *,
    layer: int | Int[Array, ""] | None = None,
    typical_size: float | None = None,
    implementation: str = "auto",
    interpret: bool = False,
) -> Float32[Array, "rows outputs"]:
    """Multiplies the first `group_sizes[0]` rows by the first matrix, the next `group_sizes[1]` by the next, and so on.

    Args:
        x: The rows in the order of their groups, in the dtype that the products are to run in. Sums are float32.
        weights: A matrix for each group, in floats or `Quantized`, and perhaps a bias.
        group_sizes: No size is negative, and they add up to at most the number of rows.
        layer: Indexes one more leading axis of the weights. A layer sliced out beforehand would be copied whole.
            As in JAX, a negative one counts from the end, and the nearest stands in for one that is out of range.
        typical_size: The rows that a group is expected to have; by default an even share. It only sizes the tiles.
        implementation: `auto`, `xla`, `native`, `pallas_tpu` or `pallas_gpu`. Only `auto` ever falls back.
        interpret: Runs a Pallas kernel in its interpreter, on any device.

    Returns:
        The products, which are zero for rows past the last group. No row has any effect on another, even if it is
        NaN, and neither has the matrix of an empty group. The gradient is for reverse mode only, and quantised
        weights get none.
    """
    check_weights("weights", weights, x.dtype, stacked=layer is not None)
    if x.ndim != 2 or not len(x) or x.shape[1] != weights.inputs or group_sizes.shape != (weights.groups,):
        raise ValueError(
            f"x must be [rows, {weights.inputs}] and not empty, and group_sizes [{weights.groups}], "
            f"but they are {x.shape} and {group_sizes.shape}"
        )
    choice = GROUPED_MATMUL.choose(implementation, GroupedShape.of(weights, x.dtype), interpret=interpret)
    options = _Options(choice.name, typical_size or len(x) / weights.groups, interpret)
    group_sizes = group_sizes.astype(jnp.int32)
    if layer is not None:
        layer, layers = jnp.asarray(layer, jnp.int32), len(weights.kernel)
        layer = jnp.clip(jnp.where(layer < 0, layer + layers, layer), 0, layers - 1)
    out = _multiply(options, x, weights._replace(bias=None), group_sizes, layer)
    if weights.bias is not None:
        bias = weights.bias if layer is None else tile_loop.select(weights.bias, layer)
        out += bias.at[group_of_rows(group_sizes, len(x))].get(mode="fill", fill_value=0)
    # A GPU's kernel has needed the ends already. Without the barrier, XLA sums the sizes again in another launch.
    total = lax.optimization_barrier(group_ends(group_sizes))[-1]
    return jnp.where(jnp.arange(len(x))[:, None] < total, out, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(options: _Options, x: Array, weights: ExpertWeights, group_sizes: Array, layer: Array | None) -> Array:
    name, typical_size, interpret = options
    return backend(name).multiply(x, weights, group_sizes, layer=layer, typical_size=typical_size, interpret=interpret)


def _forward(options: _Options, *inputs: Any) -> tuple[Array, Any]:
    return _multiply(options, *inputs), inputs


def _backward(options: _Options, inputs: Any, cotangent: Array) -> tuple[Any, ...]:
    x, weights, group_sizes, layer = inputs
    by_x, by_weights = tile_loop.pull_back(cotangent, x, weights, group_sizes, layer, options.typical_size)
    return by_x, by_weights, None, None


_multiply.defvjp(_forward, _backward)


def check_weights(name: str, weights: ExpertWeights, dtype: jnp.dtype, *, stacked: bool) -> None:
    """Raises `ValueError` unless the weights suit rows of `dtype`."""
    (kernel, bias), leading = weights, weights.kernel.shape[:-2]
    if len(leading) != (2 if stacked else 1):
        axes = "layers, groups, inputs, outputs" if stacked else "groups, inputs, outputs"
        raise ValueError(f"the kernel of {name} must be [{axes}], but is {kernel.shape}")
    if isinstance(kernel, Quantized):
        check_quantized(name, kernel)
    elif kernel.dtype != dtype:
        codes = "; give codes as Quantized(codes, scales)" if kernel.dtype.itemsize == 1 else ""
        raise ValueError(f"the kernel of {name} must be {jnp.dtype(dtype)}, but is {kernel.dtype}{codes}")
    if bias is not None and bias.shape != (*leading, weights.outputs):
        raise ValueError(f"the bias of {name} must be {(*leading, weights.outputs)}, but is {bias.shape}")
