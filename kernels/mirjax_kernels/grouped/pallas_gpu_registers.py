"""Runs PTX instructions on the 32-bit words that each thread holds of an array, which Pallas has no ops for.

The interpreter cannot run PTX. There, arrays are distributed over 128 threads as their layouts say, and each
instruction is emulated. So it checks the same bit tricks, on the same words, as a GPU runs.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm
from jaxtyping import Array, Bool, UInt32

from mirjax_kernels.grouped.pallas_gpu_tiles import STRIP
from mirjax_kernels.mosaic_gpu import Matrix, Ref

Layout = Any
# `[threads, ...]`, which can be indexed, reshaped and transposed. It holds MLIR values, or uint32 in the interpreter.
Words = Any

THREADS = 128


class Threads(Protocol):
    """The threads of a block, which all run the same instructions."""

    def run(self, instruction: str, *operands: Words | int) -> Words:
        """Applies a PTX instruction to each word. Operands are broadcast."""

    def stack(self, parts: Sequence[Words], axis: int) -> Words:
        """As `numpy.stack`."""

    def map(
        self, function: Callable[..., Words], *arrays: tuple[Array, Layout], result: plgpu.ShapeDtypeStruct
    ) -> Array:
        """Calls `function` with each array's `[threads, words]`, and makes the result of the words that it returns.

        Words are in the order of the layout's registers. A register of 16 bits is the low half of a word.
        """

    def store(self, place: Ref, x: Matrix, mask: Bool[Array, "rows columns"], layout: Layout) -> None:
        """Writes straight to device memory, and only where `mask` is true. It must not vary along a strip."""


class Compiled:
    """A GPU's threads. One row of MLIR values stands for all of them."""

    def run(self, instruction: str, *operands: Words | int) -> Words:
        word = ir.IntegerType.get_signless(32)
        ptx = f"{instruction} {', '.join(f'${i}' for i in range(len(operands) + 1))};"
        kinds = ["=r"] + ["r"] * len(operands)
        if instruction == "lop3.b32":
            kinds[-1] = "n"  # Its truth table cannot be in a register.

        def emit(*values: Any) -> Any:
            values = tuple(mgpu.c(value, word) if isinstance(value, int) else value for value in values)
            return llvm.inline_asm(word, values, ptx, ",".join(kinds))

        return np.frompyfunc(emit, len(operands), 1)(*operands)

    def stack(self, parts: Sequence[Words], axis: int) -> Words:
        return np.stack(parts, axis)

    def map(
        self, function: Callable[..., Words], *arrays: tuple[Array, Layout], result: plgpu.ShapeDtypeStruct
    ) -> Array:
        values, layouts = zip(*arrays, strict=True)

        @plgpu.inline_mgpu(arg_types=layouts, return_type=result)
        def inline(_: Any, *fragments: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            return _join_words(function(*map(_split_registers, fragments)), result)

        return inline(*values)

    def store(self, place: Ref, x: Matrix, mask: Bool[Array, "rows columns"], layout: Layout) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
        def inline(_: Any, ref: ir.Value, x: mgpu.FragmentedArray, mask: mgpu.FragmentedArray) -> None:
            # This is how Mosaic addresses an unmasked store: the whole ref is one tile, with no swizzle.
            tile, tiled = mgpu.memref_reshape(ref, (1, 1, *x.shape)), layout.to_mgpu()
            for get, _update, _index, pointer in x.transfer_tiled(tile, 16, tiled, x.shape, optimized=False):
                flag = _words_of(get(mask.registers))[0]
                with mgpu.when(arith.cmpi(arith.CmpIPredicate.ne, flag, mgpu.c(0, flag.type))):
                    llvm.store(get(x.registers), pointer, alignment=4 * tiled.vector_length)

        inline(place, x, mask.astype(jnp.int32))


def _words_of(register: ir.Value) -> list[ir.Value]:
    word, bits = ir.IntegerType.get_signless(32), mgpu.bitwidth(register.type)
    if bits < 32:
        return [arith.extui(word, mgpu.utils.bitcast(register, ir.IntegerType.get_signless(bits)))]
    words = mgpu.utils.bitcast(register, ir.VectorType.get((bits // 32,), word))
    return [llvm.extractelement(words, mgpu.c(i, word)) for i in range(bits // 32)]


def _split_registers(x: mgpu.FragmentedArray) -> Words:
    return np.array([[word for register in x.registers.flat for word in _words_of(register)]], dtype=object)


def _join_words(words: Words, result: plgpu.ShapeDtypeStruct) -> mgpu.FragmentedArray:
    layout = result.layout.to_mgpu()
    registers = np.empty(layout.registers_shape(result.shape), object)
    register_type = layout.registers_element_type(mgpu.utils.dtype_to_ir_type(result.dtype))
    for index, parts in enumerate(words.reshape(registers.size, -1)):
        vector = llvm.mlir_undef(ir.VectorType.get((len(parts),), parts[0].type))
        for i, part in enumerate(parts):
            vector = llvm.insertelement(vector, part, mgpu.c(i, part.type))
        registers.flat[index] = mgpu.utils.bitcast(vector, register_type)
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)


class Emulated:
    """The interpreter's threads."""

    def run(self, instruction: str, *operands: Words | int) -> Words:
        return _INSTRUCTIONS[instruction](*(jnp.uint32(operand) for operand in operands))

    def stack(self, parts: Sequence[Words], axis: int) -> Words:
        return jnp.stack(parts, axis)

    def map(
        self, function: Callable[..., Words], *arrays: tuple[Array, Layout], result: plgpu.ShapeDtypeStruct
    ) -> Array:
        words = function(*(_as_words(deal(x, layout)) for x, layout in arrays))
        size = math.prod(result.shape)
        places = deal(jnp.arange(size).reshape(result.shape), result.layout).ravel()
        entries = lax.bitcast_convert_type(words, result.dtype).ravel()
        return jnp.zeros(size, result.dtype).at[places].set(entries).reshape(result.shape)

    def store(self, place: Ref, x: Matrix, mask: Bool[Array, "rows columns"], layout: Layout) -> None:
        runs, wanted = x.reshape(-1, STRIP), mask[:, ::STRIP].ravel()

        @pl.loop(0, len(runs))
        def store_run(index: Any) -> None:
            @pl.when(wanted[index])
            def write() -> None:
                row, strip = divmod(index, x.shape[1] // STRIP)
                place[row, pl.ds(strip * STRIP, STRIP)] = runs[index]


def deal(x: Array, layout: Layout) -> Array:
    """The entries that each thread holds, as `[threads, registers, entries]`."""
    tiled = layout.to_mgpu()
    for tile in tiled.tiling.tiles:
        leading = x.ndim - len(tile)
        halves = [size for length, part in zip(x.shape[leading:], tile, strict=True) for size in (length // part, part)]
        x = x.reshape(*x.shape[:leading], *halves)
        x = x.transpose(*range(leading), *range(leading, x.ndim, 2), *range(leading + 1, x.ndim, 2))
    spread = *tiled.warp_dims, *tiled.lane_dims
    axes = [axis for axis in spread if isinstance(axis, int)]
    x = jnp.moveaxis(x, [*axes, tiled.vector_dim], [*range(len(axes)), -1])
    for position, axis in enumerate(spread):
        if isinstance(axis, plgpu.Replicated):
            x = jnp.stack([x] * axis.times, position)
    return x.reshape(THREADS, -1, tiled.vector_length)


def _as_words(registers: Array) -> UInt32[Array, "threads words"]:
    data = registers.view(jnp.uint8)
    return jnp.pad(data, [(0, 0), (0, 0), (0, -data.shape[2] % 4)]).view(jnp.uint32).reshape(THREADS, -1)


def _permute_bytes(low: Words, high: Words, selector: Words) -> Words:
    """Each nibble of `selector` picks one of the eight bytes. If its top bit is set, it picks that byte's sign."""
    out = jnp.uint32(0)
    for i in range(4):
        choice = selector >> 4 * i
        byte = jnp.where(choice & 4, high, low) >> 8 * (choice & 3) & 255
        out |= jnp.where(choice & 8, 255 * (byte >> 7), byte) << 8 * i
    return out


def _look_up_bits(a: Words, b: Words, c: Words, table: Words) -> Words:
    """Each bit is bit `4 * a + 2 * b + c` of the table."""
    out = jnp.uint32(0)
    for row, (x, y, z) in enumerate(itertools.product((~a, a), (~b, b), (~c, c))):
        out |= (x & y & z) * (table >> row & 1)
    return out


def _multiply_add_pairs(dtype: Any, a: Words, b: Words, c: Words) -> Words:
    """`a * b + c` in each half of the words."""
    a, b, c = (lax.bitcast_convert_type(words, dtype) for words in (a, b, c))
    # XLA on a CPU takes a subnormal float32 for zero, so a subnormal `a` is read from its bits, and scaled.
    bits, limits = a.view(jnp.uint16), jnp.finfo(dtype)
    subnormal = (bits & 0x7FFF) >> limits.nmant == 0
    steps = jnp.where(bits >> 15, -1.0, 1.0) * (bits & 0x7FFF).astype(jnp.float32) * float(limits.eps)
    a, b, c = (pairs.astype(jnp.float32) for pairs in (a, b, c))
    product = jnp.where(subnormal, steps, a) * jnp.where(subnormal, b * float(limits.tiny), b)
    return lax.bitcast_convert_type((product + c).astype(dtype), jnp.uint32)


_INSTRUCTIONS: dict[str, Callable[..., jax.Array]] = {
    "and.b32": operator.and_,
    "or.b32": operator.or_,
    "shl.b32": operator.lshift,
    "shr.u32": operator.rshift,
    "mul.lo.u32": operator.mul,
    "lop3.b32": _look_up_bits,
    "prmt.b32": _permute_bytes,
    "fma.rn.f16x2": functools.partial(_multiply_add_pairs, jnp.float16),
    "fma.rn.bf16x2": functools.partial(_multiply_add_pairs, jnp.bfloat16),
}
