"""A quantised matrix: codes, with a scale and perhaps a zero point for each group of inputs of each output.

Scales by tensor, by channel and by block are all stored like this, repeated for each output that shares one. So
matrices can be fused and sharded along their outputs, and one kernel serves every scheme.
"""

import dataclasses
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int, Int8, Shaped

Format = Literal["int8", "fp8", "int4", "mxfp4"]
MXFP4_BLOCK = 32
# The zero point of 4-bit integers that have none of their own.
INT4_ZERO = 8
CODE_DTYPES: dict[Format, np.dtype] = {
    "int8": np.dtype(np.int8),
    "fp8": np.dtype(jnp.float8_e4m3fn),
    "int4": np.dtype(np.uint8),
    "mxfp4": np.dtype(np.uint8),
}


class Packing(NamedTuple):
    """All that is static about a quantised matrix, apart from its shape.

    Attributes:
        group: The consecutive inputs that share a scale. None means all of them, which is a scale by channel.
        scale_dtype: `float32` or `bfloat16`, and `uint8` for MXFP4.
    """

    format: Format
    group: int | None = None
    has_zeros: bool = False
    scale_dtype: str = "float32"

    @property
    def bits(self) -> int:
        return 4 if self.format in ("int4", "mxfp4") else 8

    @property
    def is_integer(self) -> bool:
        return self.format in ("int8", "int4")


INT8 = Packing("int8")
INT4 = Packing("int4", 32, scale_dtype="bfloat16")
MXFP4 = Packing("mxfp4", MXFP4_BLOCK, scale_dtype="uint8")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """The matrices `(codes - zeros) * scales`. Leading axes are for layers and experts.

    The dtypes tell the format. Outputs lie last, since a TPU would pad a short last axis to its 128 lanes.

    Attributes:
        codes: int8, float8_e4m3fn, or uint8 for 4 bits. Row `i` then has input `2 * i` in its low four bits, and the
            next input in its high four. They are integers from 0 to 15, or in MXFP4 floats with one bit of fraction.
        scales: A row for each group. In MXFP4 they are bare exponents, and spare rows are ignored: pad those to a
            multiple of 32, or a TPU stores them in another order and copies them in every call.
        zeros: Only for integer codes. Without them, the zero point is 0 in 8 bits and `INT4_ZERO` in 4.
        dtype: That of the matrix that it stands for, and so of the activations that it is multiplied with.
        transposed: The last two axes of every array are swapped, so that a row is an output, as in an embedding table.
    """

    codes: Shaped[Array, "*stack rows outputs"]
    scales: Shaped[Array, "*stack groups outputs"]
    zeros: Int8[Array, "*stack groups outputs"] | None = None
    dtype: np.dtype = dataclasses.field(default=np.dtype(np.float32), metadata={"static": True})
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    @staticmethod
    def pack(codes: Array, scales: Array, zeros: Array | None, dtype: Any, *, transposed: bool = False) -> "Quantized":
        """Like the constructor, but takes 4-bit codes with a uint8 for each."""
        if codes.dtype == jnp.uint8:
            axis = codes.ndim - (1 if transposed else 2)
            even, odd = (lax.slice_in_dim(codes, first, None, 2, axis) for first in (0, 1))
            codes = even | odd << 4
        return Quantized(codes, scales, zeros, np.dtype(dtype), transposed)

    @property
    def format(self) -> Format:
        if self.codes.dtype == jnp.uint8:
            return "mxfp4" if self.scales.dtype == jnp.uint8 else "int4"
        return "int8" if self.codes.dtype == jnp.int8 else "fp8"

    @property
    def inputs(self) -> int:
        return self.codes.shape[-1 if self.transposed else -2] * (2 if self.codes.dtype == jnp.uint8 else 1)

    @property
    def outputs(self) -> int:
        return self.codes.shape[-2 if self.transposed else -1]

    @property
    def group(self) -> int:
        """The consecutive inputs that share a scale."""
        return (
            MXFP4_BLOCK if self.format == "mxfp4" else self.inputs // self.scales.shape[-1 if self.transposed else -2]
        )

    @property
    def packing(self) -> Packing:
        by_channel = self.group == self.inputs and self.format != "mxfp4"
        return Packing(self.format, None if by_channel else self.group, self.zeros is not None, self.scales.dtype.name)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the dequantised array."""
        matrix = (self.outputs, self.inputs) if self.transposed else (self.inputs, self.outputs)
        return *self.codes.shape[:-2], *matrix

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Self:
        """Indexes the leading axes."""
        return jax.tree.map(lambda array: array[index], self)

    def plain(self) -> "Quantized":
        """The same matrices with their outputs last, as the class describes them."""
        if not self.transposed:
            return self
        return dataclasses.replace(jax.tree.map(lambda array: array.swapaxes(-1, -2), self), transposed=False)

    def rows(self, indices: Int[Array, " rows"]) -> Float32[Array, "rows inputs"]:
        """Looks outputs up in one matrix, and dequantises only those."""
        picked = jax.tree.map(lambda array: array[indices] if self.transposed else array[:, indices], self)
        return picked.plain().astype(jnp.float32).T

    def values(self) -> Shaped[Array, "*stack inputs outputs"]:
        """The codes of a plain weight, with an element for each. Those of MXFP4 are decoded."""
        if self.codes.dtype != jnp.uint8:
            return self.codes
        nibbles = jnp.stack([self.codes & 15, self.codes >> 4], -2).reshape(self.shape)
        return decode_fp4(nibbles) if self.format == "mxfp4" else nibbles

    def astype(self, dtype: Any) -> Array:
        """The dequantised array. It is computed in float32, and then rounded once."""
        plain = self.plain()
        values = plain.values().astype(jnp.float32).reshape(*plain.shape[:-2], -1, plain.group, plain.outputs)
        scales = plain.scales[..., : values.shape[-3], None, :]
        if plain.zeros is not None:
            values -= plain.zeros[..., None, :]
        elif plain.format == "int4":
            values -= INT4_ZERO
        if plain.format == "mxfp4":
            scales = lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
        matrices = (values * scales.astype(jnp.float32)).reshape(plain.shape).astype(dtype)
        return matrices.swapaxes(-1, -2) if self.transposed else matrices


def decode_fp4(nibbles: Int[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Decodes the low four bits: a sign, two of exponent and one of fraction. A lookup table would be a gather."""
    codes = nibbles.astype(jnp.int32)
    size = codes & 7
    # The exponent's bias moves from 1 to 127. The code 1 is subnormal, and stands for a half.
    size = jnp.where(size < 2, size * 252, size + 252)
    return lax.bitcast_convert_type(size << 22 | (codes & 8) << 28, jnp.float32)
