"""One projection of every expert, in floats, int8 or MXFP4, and the product with one expert's matrix."""

import dataclasses
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt8, UInt32

MXFP4_BLOCK = 32
Format = Literal["float", "int8", "mxfp4"]
Rows = Float[Array, "rows in"]
Products = Float[Array, "rows out"]
Bytes = UInt8[Array, "_ out"]
Halves = Float[Array, "blocks 16 out"]


class ExpertWeights(NamedTuple):
    """One projection of every expert.

    A uint8 kernel is MXFP4: row `i` has input `2 * i` in its low four bits, and the next input in its high four.

    Outputs lie last, since a TPU would pad the 16 bytes of a block to its 128 lanes. Spare rows of `scales` are
    ignored: pad them to a multiple of 32, or a TPU stores them in another order and copies them in every call.
    A kernel of int8 has one row of float32 `scales`.
    """

    kernel: Float[Array, "*experts in out"] | UInt8[Array, "*experts in/2 out"]
    scales: UInt8[Array, "*experts in/32 out"] | None = None
    bias: Float[Array, "*experts out"] | None = None

    @property
    def format(self) -> Format:
        if self.scales is None:
            return "float"
        return "int8" if self.scales.dtype == jnp.float32 else "mxfp4"

    @property
    def groups(self) -> int:
        return self.kernel.shape[-3]

    @property
    def inputs(self) -> int:
        return self.kernel.shape[-2] * (2 if self.format == "mxfp4" else 1)

    @property
    def inputs_per_scale(self) -> int:
        """Row `i` of `scales` is for this many inputs, from input `i * inputs_per_scale` on."""
        return MXFP4_BLOCK if self.format == "mxfp4" else self.inputs

    @property
    def outputs(self) -> int:
        return self.kernel.shape[-1]


@dataclasses.dataclass(frozen=True)
class GroupedShape:
    """The static shapes and dtypes that decide whether a back end can run a call. `dtype` is that of the rows."""

    groups: int
    inputs: int
    outputs: int
    dtype: jnp.dtype
    format: Format

    @staticmethod
    def of(weights: ExpertWeights, dtype: jnp.dtype) -> "GroupedShape":
        return GroupedShape(weights.groups, weights.inputs, weights.outputs, jnp.dtype(dtype), weights.format)


def project(x: Rows, expert: ExpertWeights) -> Products:
    """Multiplies in the dtype of `x`, and sums in float32. The bias is left out."""
    if expert.scales is None:
        return dot(x, expert.kernel)
    if expert.format == "int8":
        return dot(x, expert.kernel.astype(x.dtype)) * expert.scales
    # A product for each half of the bytes, so that it is the small `x` that gets shuffled.
    even, odd = (half.reshape(expert.kernel.shape).astype(x.dtype) for half in _unpack(expert.kernel, expert.scales))
    return dot(x[:, 0::2], even) + dot(x[:, 1::2], odd)


def dot(x: Rows, kernel: Float[Array, "in out"]) -> Products:
    return jnp.dot(x, kernel, precision=precision_for(x), preferred_element_type=jnp.float32)


def precision_for(x: Array) -> lax.Precision | None:
    """The highest precision for float32 operands, which an accelerator would otherwise round."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def _unpack(kernel: Bytes, scales: Bytes) -> tuple[Halves, Halves]:
    """The weights of the even inputs and of the odd ones."""
    codes = kernel.reshape(-1, MXFP4_BLOCK // 2, kernel.shape[1]).astype(jnp.uint32)
    # A scale is a bare float32 exponent. Without the barrier, a TPU copies every expert's scales to drop spare rows.
    powers = lax.optimization_barrier(lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32))
    powers = powers[: len(codes), None]
    return _values(codes) * powers, _values(codes >> 4) * powers


def _values(codes: UInt32[Array, "blocks 16 out"]) -> Halves:
    """Decodes the low four bits: a sign, two of exponent and one of fraction. A lookup table would be a gather."""
    size = codes & 7
    # The exponent's bias moves from 1 to 127. The code 1 is subnormal, and stands for a half.
    size = jnp.where(size < 2, size * 252, size + 252)
    return lax.bitcast_convert_type(size << 22 | (codes & 8) << 28, jnp.float32)
