"""Rounds float matrices, `[..., inputs, outputs]`, to 8 or 4 bits. It needs no calibration data."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mirjax_kernels.quantized.weight import INT4, INT4_ZERO, Quantized

Matrices = Float[Array, "*stack inputs outputs"]
INT8_LARGEST = 127
# The values, in steps of the grid, that a group's largest weight is tried at. Beyond 8, it is clipped.
_INT4_REACHES = 7.0, 7.5, 8.0, 8.5, 9.0


def round_to_int8(matrices: Matrices, share_peaks: Callable[[Array], Array] = lambda peaks: peaks) -> Quantized:
    """Each output's scale is its largest magnitude over 127. `share_peaks` may raise those to other shards' own."""
    scales = share_peaks(jnp.abs(matrices).max(-2, keepdims=True).astype(jnp.float32)) / INT8_LARGEST
    codes = jnp.round(matrices.astype(jnp.float32) / jnp.where(scales > 0, scales, 1))
    return Quantized(codes.astype(jnp.int8), scales, None, matrices.dtype)


def round_to_int4(matrices: Matrices) -> Quantized:
    """Each group of 32 inputs gets integers from -8 to 7, and the scale with the least squared error of a few tried.

    The scale has the sign that puts the group's largest weight on the longer, negative side. A trial rounds the group,
    and then fits the scale to those integers by least squares.
    """
    groups = matrices.astype(jnp.float32).reshape(*matrices.shape[:-2], -1, INT4.group, matrices.shape[-1])
    highest, lowest = groups.max(-2, keepdims=True), groups.min(-2, keepdims=True)
    peaks = jnp.where(highest > -lowest, highest, lowest)

    def integers(scales: Array) -> Array:
        return jnp.round(groups / jnp.where(scales != 0, scales, 1)).clip(-INT4_ZERO, INT4_ZERO - 1)

    def trial(best: tuple[Array, Array], reach: Array) -> tuple[tuple[Array, Array], None]:
        codes = integers(-peaks / reach)
        agreement, size = (groups * codes).sum(-2, keepdims=True), (codes * codes).sum(-2, keepdims=True)
        scales = agreement / jnp.maximum(size, 1)
        gain = agreement * scales  # The squared error is the group's sum of squares, less this.
        return (jnp.maximum(gain, best[0]), jnp.where(gain > best[0], scales, best[1])), None

    (_, fitted), _ = lax.scan(trial, (jnp.zeros_like(peaks), -peaks / INT4_ZERO), jnp.array(_INT4_REACHES))
    # XLA may skip a cast to 16 bits and back, and the codes must be chosen for the scale that is stored.
    scales = lax.reduce_precision(fitted, exponent_bits=8, mantissa_bits=7)
    codes = (integers(scales) + INT4_ZERO).astype(jnp.uint8).reshape(matrices.shape)
    return Quantized.pack(codes, scales[..., 0, :].astype(INT4.scale_dtype), None, matrices.dtype)
