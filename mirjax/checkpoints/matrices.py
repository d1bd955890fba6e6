"""Reads any slice of one quantised matrix from the tensors that a checkpoint stores it in, on the host."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mirjax.checkpoints.catalogue import FLOATS, Entry
from mirjax.models.weight import Scheme
from mirjax.types.errors import CheckpointError
from mirjax_kernels.quantized.weight import INT4_ZERO

Index = tuple[int | slice, ...]
Read = Callable[[Entry, Index], np.ndarray]

# AWQ's word holds eight outputs: the even ones, and then the odd ones. This is the nibble of each.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


class Container(enum.Enum):
    """How codes are stored.

    PLAIN: `[outputs, inputs]`, with a signed byte or an FP8 for each.
    PACKED: `[outputs, words]`. An int32 holds consecutive inputs from its low bits up, each offset to be unsigned. Zero
        points by channel or group are packed alike, but along the outputs.
    AWQ: `[inputs, words]`, with unsigned codes. Scales are `[groups, outputs]`, with zero points packed like codes.
    """

    PLAIN = enum.auto()
    PACKED = enum.auto()
    AWQ = enum.auto()


class Scales(NamedTuple):
    """Float32 scales, and any zero points, for some outputs and inputs."""

    scales: np.ndarray
    zeros: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Matrix:
    """The matrix `(codes - zeros) * scales`, with a row for each output. Fused experts have a leading axis.

    It gives codes and zero points as a `Quantized` has them: int8, FP8, or a uint8 from 0 to 15 for each.
    """

    container: Container
    scheme: Scheme
    stored_codes: Entry
    stored_scales: Entry
    stored_zeros: Entry | None

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows, columns = self.stored_codes.shape
        if self.container is Container.AWQ:
            return *stack, columns * self._per_word, rows
        return *stack, rows, columns * (self._per_word if self.container is Container.PACKED else 1)

    @property
    def meaning(self) -> Any:
        """Equal for two schemes that read the same tensors as the same values."""
        sides = zip(self._block, self.shape[-2:], strict=True)
        return self.shape, tuple(min(pair) for pair in sides)

    @property
    def is_consistent(self) -> bool:
        """Whether the tensors have the dtypes and shapes that the scheme implies."""
        is_float = self.scheme.format == "fp8"
        if self.container is Container.PLAIN:
            codes_suit = self.stored_codes.dtype == ("F8_E4M3" if is_float else "I8")
        else:
            codes_suit = self.stored_codes.dtype == "I32" and not is_float
        if not codes_suit or len(self.stored_codes.shape) < 2 or 0 in self.stored_codes.shape:
            return False
        if self.container is Container.AWQ and self.scheme.format != "int4":
            return False
        *stack, rows, groups = self._grid
        zeros = self.stored_zeros
        if self.container is Container.AWQ:
            scales_suit = self.stored_scales.shape == (*stack, groups, rows)
            packed_zeros = *stack, groups, rows // self._per_word
        else:
            scales_suit = self._is_grid(self.stored_scales.shape)
            packed_zeros = *stack, -(-rows // self._per_word), groups
        if zeros is None:
            return scales_suit and not self.scheme.has_zeros
        if zeros.dtype == "I32" and self.container is not Container.PLAIN:
            return scales_suit and zeros.shape == packed_zeros
        dtypes = ("F8_E4M3", *FLOATS) if is_float else ("I8",)
        return (
            scales_suit and self.container is not Container.AWQ and zeros.dtype in dtypes and self._is_grid(zeros.shape)
        )

    def codes(self, read: Read, index: Index) -> np.ndarray:
        *stack, outputs, inputs = self._complete(index)
        if self.container is Container.PLAIN:
            return self._from_signed(read(self.stored_codes, (*stack, outputs, inputs)))
        rows, packed = (inputs, outputs) if self.container is Container.AWQ else (outputs, inputs)
        words = slice(packed.start // self._per_word, -(-packed.stop // self._per_word))
        first = packed.start % self._per_word
        codes = self._unpacked(read(self.stored_codes, (*stack, rows, words)))
        codes = codes[..., first : first + packed.stop - packed.start]
        return codes.swapaxes(-1, -2) if self.container is Container.AWQ else codes

    def scales(self, read: Read, stack: Index, outputs: np.ndarray, inputs: np.ndarray) -> Scales:
        """Those of the given outputs and inputs, repeated where they share one."""

        def picked(entry: Entry) -> np.ndarray:
            grid = self._as_grid(read, entry, stack)
            return grid.take(inputs // self._block[1], -1).take(outputs // self._block[0], -2)

        return Scales(picked(self.stored_scales), self.stored_zeros and picked(self.stored_zeros))

    def dequantized(self, read: Read, index: Index) -> np.ndarray:
        *stack, outputs, inputs = self._complete(index)
        values = self.codes(read, index).astype(np.float32, order="C")
        scales, zeros = self.scales(read, tuple(stack), np.r_[outputs], np.r_[inputs])
        if zeros is not None:
            values -= zeros.astype(np.float32) if self.scheme.format == "fp8" else zeros
        elif self.scheme.format == "int4":
            values -= INT4_ZERO
        values *= scales
        return values

    @property
    def _per_word(self) -> int:
        return 8 if self.scheme.format == "int4" else 4

    @property
    def _block(self) -> tuple[int, int]:
        return self.scheme.outputs or self.shape[-2], self.scheme.inputs or self.shape[-1]

    @property
    def _grid(self) -> tuple[int, ...]:
        """The shape with an element for each block."""
        *stack, outputs, inputs = self.shape
        return *stack, -(-outputs // self._block[0]), -(-inputs // self._block[1])

    def _is_grid(self, shape: tuple[int, ...]) -> bool:
        """Libraries differ in which axes of length 1 they keep for scales by tensor or by channel."""
        if self.scheme.inputs is not None:
            return shape == self._grid
        return [size for size in shape if size != 1] == [size for size in self._grid if size != 1]

    def _as_grid(self, read: Read, entry: Entry, stack: Index) -> np.ndarray:
        """The scales or the zero points of some experts, or of the one matrix, with an element for each block."""
        is_awq, is_scales = self.container is Container.AWQ, entry is self.stored_scales
        is_packed = not is_scales and entry.dtype == "I32"
        if is_awq or is_packed or entry.shape == self._grid:
            values = read(entry, stack)
        else:
            values = read(entry, ()).reshape(self._grid)[stack]
        if is_packed:
            words = values if is_awq else values.swapaxes(-1, -2)
            zeros = self._unpacked(words)[..., : self._grid[-2]].swapaxes(-1, -2)
            return zeros.view(np.int8)
        if not is_scales:
            return values if self.scheme.format == "fp8" else self._from_signed(values).view(np.int8)
        if entry.dtype in FLOATS:
            scales = values.astype(np.float32)
        else:  # Bare exponents, as with `scale_fmt` ue8m0.
            scales = np.ldexp(np.float32(1), values.view(np.uint8).astype(np.int32) - 127)
        return scales.swapaxes(-1, -2) if is_awq else scales

    def _unpacked(self, words: np.ndarray) -> np.ndarray:
        """The codes in int32 words, along the last axis."""
        packed = np.ascontiguousarray(words).view(np.uint8)
        if self.scheme.format == "int8":
            return (packed ^ 128).view(np.int8)
        codes = np.empty((*words.shape, 8), np.uint8)
        packed = packed.reshape(*words.shape, 4)
        for code, nibble in enumerate(_AWQ_NIBBLES if self.container is Container.AWQ else range(8)):
            codes[..., code] = packed[..., nibble // 2] >> 4 if nibble % 2 else packed[..., nibble // 2] & 15
        return codes.reshape(*words.shape[:-1], -1)

    def _from_signed(self, values: np.ndarray) -> np.ndarray:
        if self.scheme.format != "int4":
            return values
        codes = (values + np.int8(INT4_ZERO)).view(np.uint8)
        if codes.max(initial=0) > 15:
            raise CheckpointError(
                f"config.json says that {self.stored_codes.name} is in 4 bits, but its values need more; "
                "check that they belong together"
            )
        return codes

    def _complete(self, index: Index) -> list[Any]:
        return [*index, *(slice(0, size) for size in self.shape[len(index) :])]
