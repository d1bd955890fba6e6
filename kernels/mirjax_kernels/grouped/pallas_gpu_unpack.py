"""Unpacks quantised weights in registers, straight into the left operand of a matmul.

That operand is the transposed matrix, `[outputs, inputs]`, and each of its words holds two neighbouring inputs of
one output. A thread has two of every 8 inputs, for two of every 64 outputs. Which outputs those are is ours to
choose, so it takes neighbours: they come with one load, no thread needs another's bytes, and `untranspose` puts the
products back in order for free.

In the comments, `outputs` is those 2 or 4 of a thread, and `pairs` is its 8 words along 64 inputs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int8, Shaped

from mirjax_kernels.grouped.pallas_gpu_registers import Layout, Threads, Words
from mirjax_kernels.mosaic_gpu import Ref
from mirjax_kernels.quantized.weight import INT4_ZERO, Format, Packing

# The inputs that are unpacked at once.
CHUNK = 64

_NEGATIVE_ZEROS = 0x8000_8000
# The truth table of `a & b | c`. ptxas does not join the two where `b` and `c` are constants.
_AND_THEN_OR = 0xF0 & 0xCC | 0xAA
# In bfloat16, float codes with scales by group are multiplied at this fraction of their size, to save an instruction.
# Nothing is rounded unless a product is below 2**-78, and a scale above 2**49 gives no finite result.
_SHRINK = 2.0**-48


class _Reader(NamedTuple):
    """How a format is read: the layout in which its codes are loaded, and the function that makes floats of them."""

    layout: Callable[[int], Layout]
    widen: Callable[[Threads, Words, int, jnp.dtype], Words]


def unpack(
    threads: Threads,
    packing: Packing,
    codes: Ref,
    factors: Ref | None,
    offsets: Ref | None,
    dtype: jnp.dtype,
    layout: Layout,
) -> Float[Array, "outputs chunk"]:
    """Reads one chunk of codes from shared memory, with its rows of `as_factors` and of `as_offsets` if it has any."""
    width, reader = codes.shape[1], _READERS[packing.format]
    outputs, buffers = width // 32, {"offsets": offsets, "factors": factors}
    by_group = {name: _load(buffer, _every_row(width)) for name, buffer in buffers.items() if buffer is not None}

    def operand(codes: Words, *rows: Words) -> Words:
        found = {name: _in_both_halves(threads, words, outputs) for name, words in zip(by_group, rows, strict=True)}
        words = reader.widen(threads, codes, outputs, dtype)
        # [threads, outputs, groups, pairs in a group]
        words = words.reshape(len(words), outputs, max(CHUNK // (packing.group or CHUNK), 1), -1)
        if "offsets" in found or packing.format == "int4":
            offset = found.get("offsets", _twice(-_base(dtype) - INT4_ZERO, dtype))
            words = threads.run(_fma(dtype), words, _twice(1, dtype), offset)
        if "factors" in found or packing.format == "fp8":
            words = _multiply(threads, words, found.get("factors", _twice(_gain(packing.format, dtype), dtype)), dtype)
        # An operand's registers go by 64 outputs, then by 8 inputs, then by the thread's two outputs among those 64.
        return words.reshape(len(words), width // 64, 2, CHUNK // 8).swapaxes(2, 3)

    result = plgpu.ShapeDtypeStruct((width, CHUNK), dtype, layout=layout)
    return threads.map(operand, _load(codes, reader.layout(width)), *by_group.values(), result=result)


def as_factors(scales: Shaped[Array, "rows outputs"], packing: Packing, dtype: jnp.dtype) -> Array:
    """What the widened codes are multiplied by. A float32 scale is rounded to `dtype` here."""
    if packing.format == "mxfp4":
        scales = lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
    return (scales.astype(jnp.float32) * (_gain(packing.format, dtype) / correction(packing, dtype))).astype(dtype)


def as_offsets(zeros: Int8[Array, "rows outputs"], packing: Packing, dtype: jnp.dtype) -> Array:
    """What is added to the widened codes. It is exact, and so is the sum."""
    base = _base(dtype) if packing.format == "int4" else 0.0
    return (-base - zeros.astype(jnp.int32).astype(jnp.float32)).astype(dtype)


def untranspose(
    threads: Threads, total: Float32[Array, "outputs rows"], packing: Packing | None
) -> tuple[Float32[Array, "rows outputs"], Layout]:
    """The products with their outputs in order, and their layout. Every entry stays in its thread."""
    width, rows = total.shape
    if packing is None:
        layout = _tiled(((8, 64), (2, 16), (8,), (1,)), warp_dims=(-5,), lane_dims=(-2, -6))
        order = 0, 2, 1, 4, 3
    else:
        layout = _by_two_rows(width)
        order = 0, 2, 4, 1, 3

    def reorder(words: Words) -> Words:
        # A matmul's result goes by 64 outputs, by 8 rows, by the thread's two outputs and by its two rows.
        return words.reshape(len(words), width // 64, rows // 8, 2, 2).transpose(order)

    result = plgpu.ShapeDtypeStruct((rows, width), jnp.float32, layout=layout)
    return threads.map(reorder, (total, plgpu.Layout.WGMMA), result=result), layout


def correction(packing: Packing | None, dtype: jnp.dtype) -> float:
    """What the products of `unpack`'s weights must be multiplied by, beside any scales by channel."""
    if packing is None or packing.is_integer or packing.group is None or dtype != jnp.bfloat16:
        return 1.0
    return 1 / _SHRINK


def _gain(format: Format, dtype: jnp.dtype) -> float:
    """How many times too small a format's widened codes are, since `dtype` has another bias in its exponent."""
    if format == "fp8":
        return float(jnp.finfo(jnp.float8_e4m3fn).tiny) / float(jnp.finfo(dtype).tiny)
    return 1 / float(jnp.finfo(dtype).tiny) if format == "mxfp4" and dtype == jnp.bfloat16 else 1.0


def _base(dtype: jnp.dtype) -> float:
    """The least float whose step is 1, so that its fraction holds an integer."""
    return 2.0 ** jnp.finfo(dtype).nmant


def _widen_int4(threads: Threads, codes: Words, outputs: int, dtype: jnp.dtype) -> Words:
    """Gives `_base` plus each code."""
    run = threads.run
    odd = run("shr.u32", codes, 4)
    both = threads.stack([run("prmt.b32", codes, odd, _select(i, i, 4 + i, 4 + i)) for i in range(outputs)], 1)
    return run("lop3.b32", both, 0x000F_000F, _twice(_base(dtype), dtype), _AND_THEN_OR)


def _widen_fp8(threads: Threads, codes: Words, outputs: int, dtype: jnp.dtype) -> Words:
    """Puts a code's sign, exponent and fraction in those fields of a float. The code for NaN counts as 480."""
    even, odd, run = codes[:, 0::2], codes[:, 1::2], threads.run
    # Each code is extended to 16 bits with its sign, which the shift then leaves in the top bit.
    both = threads.stack([run("prmt.b32", even, odd, _select(i, 8 + i, 4 + i, 12 + i)) for i in range(outputs)], 1)
    shift = jnp.finfo(dtype).nmant - 3
    return run("and.b32", run("mul.lo.u32", both, 1 << shift), _NEGATIVE_ZEROS | 0x007F_007F << shift)


def _widen_int8(threads: Threads, codes: Words, outputs: int, dtype: jnp.dtype) -> Words:
    """Converts int8 codes to floats.

    A code is its low seven bits minus its top bit, and each part is put in the fraction of a float whose step is 1.
    """
    even, odd, run = codes[:, 0::2], codes[:, 1::2], threads.run
    both = threads.stack([run("prmt.b32", even, odd, _select(i, i, 4 + i, 4 + i)) for i in range(outputs)], 1)
    base = _twice(_base(dtype), dtype)
    low, top = (run("lop3.b32", both, mask, base, _AND_THEN_OR) for mask in (0x007F_007F, 0x0080_0080))
    return run(_fma(dtype), top, _twice(-1, dtype), low)


def _widen_mxfp4(threads: Threads, codes: Words, outputs: int, dtype: jnp.dtype) -> Words:
    """Puts a code's sign, exponent and fraction in those fields of a float, where the exponent has another bias.

    The subnormal code is then a subnormal float, which a GPU multiplies exactly and at full speed. In bfloat16 the
    bias is left for `as_factors` to mend. Float16 has too few exponents for that.
    """
    run, limits = threads.run, jnp.finfo(dtype)
    even, odd = (run("and.b32", nibbles, 0x0F0F_0F0F) for nibbles in (codes, run("shr.u32", codes, 4)))
    # Selector 8 is the sign of a byte that has none, so it gives zeros.
    both = threads.stack([run("prmt.b32", even, odd, _select(i, 8, 4 + i, 8)) for i in range(outputs)], 1)
    # One copy of the code starts at the fraction's top bit, and another ends at the sign.
    size_shift, sign_shift = limits.nmant - 1, 12
    if size_shift + 4 <= sign_shift:
        # They do not overlap, so one multiplication makes both, and on other units than those that shift.
        copies = run("mul.lo.u32", both, 1 << size_shift | 1 << sign_shift)
    else:
        copies = run("or.b32", run("shl.b32", both, size_shift), run("shl.b32", both, sign_shift))
    tiny = run("and.b32", copies, _NEGATIVE_ZEROS | 0x0007_0007 << size_shift)
    return tiny if dtype == jnp.bfloat16 else _multiply(threads, tiny, _twice(1 / limits.tiny, dtype), dtype)


def _in_both_halves(threads: Threads, rows: Words, outputs: int) -> Words:
    """A word for each of a thread's 16-bit entries in `_every_row`, as `[threads, outputs, groups, 1]`."""
    pairs = rows.reshape(len(rows), -1, outputs // 2).swapaxes(1, 2)
    halves = [threads.run("prmt.b32", pairs, 0, _select(low, low + 1, low, low + 1)) for low in (0, 2)]
    return threads.stack(halves, 2).reshape(len(rows), outputs, -1, 1)


def _multiply(threads: Threads, a: Words, b: Words | int, dtype: jnp.dtype) -> Words:
    # Ampere has no `mul` for bfloat16.
    return threads.run(_fma(dtype), a, b, _NEGATIVE_ZEROS)


def _fma(dtype: jnp.dtype) -> str:
    return "fma.rn.bf16x2" if dtype == jnp.bfloat16 else "fma.rn.f16x2"


def _twice(value: float, dtype: jnp.dtype) -> int:
    return np.full(2, value, dtype).view(np.uint32).item()


def _select(*sources: int) -> int:
    """The selector of `prmt` that takes these bytes, lowest first. Those of its second operand are 4 to 7."""
    return sum(source << 4 * i for i, source in enumerate(sources))


def _load(buffer: Ref, layout: Layout) -> tuple[Array, Layout]:
    # Two lanes share a bank. Mosaic would avoid that with selects, but the ALUs are scarcer here than shared memory.
    return plgpu.load(buffer, layout=layout, optimized=False), layout  # type: ignore[call-arg]


def _by_row(width: int) -> Layout:
    """A thread has its outputs in every fourth row."""
    return _tiled(((4, width), (width // 4,), (width // 32,)), warp_dims=(-3,), lane_dims=(-2, -4))


def _by_two_rows(width: int) -> Layout:
    """A thread has its outputs in two neighbouring rows of every eight."""
    return _tiled(((8, width), (2, width // 4), (width // 32,)), warp_dims=(-4,), lane_dims=(-2, -5))


def _every_row(width: int) -> Layout:
    """A thread has its outputs in every row."""
    return _tiled(((width,), (width // 4,), (width // 32,)), warp_dims=(-3,), lane_dims=(-2, plgpu.Replicated(4)))


def by_column(width: int) -> Layout:
    """A thread has one output in every row."""
    lanes = (-2,) if width == 128 else (plgpu.Replicated(128 // width), -2)
    return _tiled(((width,), (width // 4,), (1,)), warp_dims=(-3,), lane_dims=lanes)


def _tiled(tiles: tuple[tuple[int, ...], ...], warp_dims: tuple[Any, ...], lane_dims: tuple[Any, ...]) -> Layout:
    return plgpu.Layout.TILED(plgpu.Tiling(tiles), warp_dims=warp_dims, lane_dims=lane_dims, vector_dim=-1)


_READERS = {
    "int8": _Reader(_by_two_rows, _widen_int8),
    "fp8": _Reader(_by_two_rows, _widen_fp8),
    "int4": _Reader(_by_row, _widen_int4),
    "mxfp4": _Reader(_by_row, _widen_mxfp4),
}
