"""One projection of every expert, in floats or packed as MXFP4, and the product with one expert's matrix."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt8

MXFP4_BLOCK = 32


class ExpertWeights(NamedTuple):
    """With `scales`, the kernel is MXFP4: its row `i` has input `2 * i` in the low four bits, and the next above.

    Outputs lie last, since a TPU would pad the 16 bytes of a block to its 128 lanes.
    """

    kernel: Float[Array, "*experts in out"] | UInt8[Array, "*experts in/2 out"]
    scales: UInt8[Array, "*experts in/32 out"] | None = None
    bias: Float[Array, "*experts out"] | None = None

    @property
    def inputs(self) -> int:
        return self.kernel.shape[-2] * (1 if self.scales is None else 2)

    @property
    def outputs(self) -> int:
        return self.kernel.shape[-1]


def project(x: Float[Array, "rows in"], expert: ExpertWeights) -> Float[Array, "rows out"]:
    """Multiplies in the dtype of `x`, and sums in float32."""
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    dot = functools.partial(jnp.dot, precision=precision, preferred_element_type=jnp.float32)
    if expert.scales is None:
        y = dot(x, expert.kernel)
    else:
        # A product for each half of the bytes, so that it is the small `x` that gets shuffled.
        even, odd = (
            _unpack(codes, expert.scales).astype(x.dtype) for codes in (expert.kernel & 15, expert.kernel >> 4)
        )
        y = dot(x[:, 0::2], even) + dot(x[:, 1::2], odd)
    return y if expert.bias is None else y + expert.bias


def _unpack(codes: UInt8[Array, "half out"], scales: UInt8[Array, "blocks out"]) -> Float[Array, "half out"]:
    """A code is a sign, two bits of exponent and one of fraction; a scale is a bare float32 exponent.

    Moving the bits into place fuses with the work around it, where a table of the 16 values would be a gather.
    """
    bits = codes.astype(jnp.uint32).reshape(len(scales), -1, codes.shape[1])
    size = bits & 7
    # The code 1 is subnormal, and stands for a half.
    size = jnp.where(size < 2, size * 252, size + 252)
    values = lax.bitcast_convert_type(size << 22 | (bits & 8) << 28, jnp.float32)
    powers = lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
    return (values * powers[:, None]).reshape(codes.shape)
