"""A quantised matrix in the order that a CPU reads it. `native/strips.h` describes that order."""

import dataclasses
from typing import Any

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int

from mirjax_kernels.quantized.weight import Packing, Quantized

STRIP = 16
# The inputs that are summed before a scale is applied, and that share a scale if activations are rounded.
BLOCK = 32
# The consecutive bytes that an output has in each line of its strip.
_LANE_BYTES = {"int8": 4, "int4": 4, "fp8": 1}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Strips(Quantized):
    """Codes as `[..., strips, lines, 16, bytes]`, and scales and zero points as `[..., strips, groups, 16]`.

    The outputs are padded to whole strips, and the inputs to whole blocks.

    Attributes:
        transposed: Only says that it stands for `[outputs, inputs]`.
        matrix: The inputs and outputs without the padding.
        rounds_activations: Its matmul rounds the activations to int8, and takes integer dot products.
    """

    matrix: tuple[int, int] = dataclasses.field(default=(0, 0), metadata={"static": True})
    rounds_activations: bool = dataclasses.field(default=False, metadata={"static": True})

    @staticmethod
    def takes(packing: Packing) -> bool:
        return packing.format in _LANE_BYTES and (packing.group or BLOCK) % BLOCK == 0

    @staticmethod
    def of(weight: Quantized, *, rounds_activations: bool = False) -> "Strips":
        """Rearranges a weight whose packing it `takes`. Only integer codes can go with rounded activations."""
        plain = weight.plain()

        def padded(array: Array, rows: int = 1) -> Array:
            *stack, height, width = array.shape
            return jnp.pad(array, [*((0, 0) for _ in stack), (0, -height % rows), (0, -width % STRIP)])

        def by_strip(array: Array | None) -> Any:
            return None if array is None else einops.rearrange(padded(array), "... g (s o) -> ... s g o", o=STRIP)

        codes = einops.rearrange(
            padded(plain.values(), BLOCK),
            "... (line half byte) (s o) -> half ... s line o byte",
            half=8 // plain.packing.bits,
            byte=_LANE_BYTES[plain.format],
            o=STRIP,
        )
        return Strips(
            codes[0] if len(codes) == 1 else codes[0] | codes[1] << 4,
            by_strip(plain.scales),
            by_strip(plain.zeros),
            weight.dtype,
            weight.transposed,
            (plain.inputs, plain.outputs),
            rounds_activations and plain.packing.is_integer,
        )

    @property
    def inputs(self) -> int:
        return self.matrix[0]

    @property
    def outputs(self) -> int:
        return self.matrix[1]

    @property
    def group(self) -> int:
        return self.inputs // self.scales.shape[-2]

    @property
    def shape(self) -> tuple[int, ...]:
        """As for any weight, several devices' matrices are concatenated on the first axis."""
        rows, columns = self.matrix[::-1] if self.transposed else self.matrix
        devices = self.codes.shape[-4] // -(-self.outputs // STRIP)
        return *self.codes.shape[:-4], devices * rows, columns

    def plain(self) -> Quantized:
        def whole(array: Array | None) -> Any:
            return None if array is None else einops.rearrange(array, "... s g o -> ... g (s o)")[..., : self.outputs]

        values = einops.rearrange(self._halves(self.codes), "half ... s line o byte -> ... (line half byte) (s o)")
        codes = values[..., : self.inputs, : self.outputs]
        return Quantized.pack(codes, whole(self.scales), whole(self.zeros), self.dtype)

    def rows(self, indices: Int[Array, " rows"]) -> Float32[Array, "rows inputs"]:
        picked = jax.tree.map(lambda array: array[indices // STRIP, :, indices % STRIP], self)
        values = einops.rearrange(self._halves(picked.codes), "half row line byte -> row (line half byte)")
        matrix = Quantized.pack(values[:, : self.inputs], picked.scales, picked.zeros, self.dtype, transposed=True)
        return matrix.astype(jnp.float32)

    def _halves(self, codes: Array) -> Array:
        """The low and the high nibbles on a new first axis, or else the bytes alone."""
        return jnp.stack([codes & 15, codes >> 4]) if self.format == "int4" else codes[None]
