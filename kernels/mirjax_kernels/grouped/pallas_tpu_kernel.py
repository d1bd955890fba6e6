"""The TPU kernel for quantised weights. It visits tiles as megablox does, and unpacks codes in vector memory.

A step has all the inputs of a tile of outputs. So a block of scales is a whole axis, and needs no alignment.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.attention.pallas_tpu_kernel import LANES
from mirjax_kernels.quantized.unpack import dot, split_inputs
from mirjax_kernels.quantized.weight import INT4_ZERO, Packing, Quantized, decode_fp4

Ref = Any
# About this many rows of codes are widened at once.
_CHUNK_ROWS = 256


class Visits(NamedTuple):
    """Visit `i` multiplies a tile of rows by `matrices[i]`, and keeps the products from `starts[i]` to `stops[i]`."""

    row_tiles: Int[Array, " visits"]
    matrices: Int[Array, " visits"]
    starts: Int[Array, " visits"]
    stops: Int[Array, " visits"]


def chunk_rows(packing: Packing) -> int:
    """The rows of codes in a chunk: whole groups, and whole lanes of the activations."""
    unit = math.lcm(LANES, (packing.group or 2) * packing.bits // 8)
    return unit * max(_CHUNK_ROWS // unit, 1)


def multiply_visits(
    x: Float[Array, "rows inputs"],
    weight: Quantized,
    visits: Visits,
    count: int | Int[Array, ""],
    *,
    tile: tuple[int, int],
    interpret: bool,
    name: str,
) -> Float32[Array, "rows outputs"]:
    """Makes the first `count` visits. `tile` is its rows and outputs, and the weight's leading axes count as one."""
    (rows, outputs), packing = tile, weight.packing
    flat = jax.tree.map(lambda array: array.reshape(-1, *array.shape[-2:]), weight.plain())
    arrays, parts = jax.tree.leaves(flat), split_inputs(x, packing)

    def of_rows(column: Any, visit: Any, visits: Visits) -> tuple[Any, ...]:
        return visits.row_tiles[visit], 0

    def of_weights(column: Any, visit: Any, visits: Visits) -> tuple[Any, ...]:
        return visits.matrices[visit], 0, column

    def of_products(column: Any, visit: Any, visits: Visits) -> tuple[Any, ...]:
        return visits.row_tiles[visit], column

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(pl.cdiv(weight.outputs, outputs), count),
        in_specs=[
            [pl.BlockSpec((rows, part.shape[1]), of_rows) for part in parts],
            [pl.BlockSpec((None, array.shape[1], outputs), of_weights) for array in arrays],
        ],
        out_specs=pl.BlockSpec((rows, outputs), of_products),
    )
    return pl.pallas_call(
        functools.partial(_visit, packing),
        out_shape=jax.ShapeDtypeStruct((len(x), weight.outputs), jnp.float32),
        grid_spec=grid,
        # Visits to one tile of rows follow each other, and each keeps what the others wrote.
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name=name,
    )(visits, parts, arrays)


def _visit(packing: Packing, visits: Visits, parts: list[Ref], arrays: list[Ref], out: Ref) -> None:
    codes, scales = arrays[0], _as_floats(arrays[1][...])
    zeros = arrays[2][...].astype(jnp.int32).astype(jnp.float32) if packing.has_zeros else None
    total = jnp.zeros(out.shape, jnp.float32)
    for first in range(0, codes.shape[0], chunk_rows(packing)):
        chunk = slice(first, min(first + chunk_rows(packing), codes.shape[0]))
        for x, values in zip(parts, _widen(packing, codes[chunk, :]), strict=True):
            total += dot(x[:, chunk], _dequantize(packing, values, scales, zeros, chunk).astype(x.dtype))
    if packing.group is None:
        total *= scales
    visit = pl.program_id(1)
    rows = visits.row_tiles[visit] * out.shape[0] + lax.broadcasted_iota(jnp.int32, out.shape, 0)
    out[...] = jnp.where((rows >= visits.starts[visit]) & (rows < visits.stops[visit]), total, out[...])


def _widen(packing: Packing, codes: Array) -> list[Float32[Array, "chunk outputs"]]:
    """The codes' values, as `split_inputs` parts them. A TPU's vector unit shifts only 32 bits."""
    if packing.format == "fp8":
        return [codes.astype(jnp.float32)]
    words = codes.astype(jnp.int32)
    if packing.format == "int8":
        return [words.astype(jnp.float32)]
    if packing.format == "mxfp4":
        return [decode_fp4(words), decode_fp4(words >> 4)]
    middle = 0 if packing.has_zeros else INT4_ZERO
    return [(nibbles - middle).astype(jnp.float32) for nibbles in (words & 15, words >> 4)]


def _dequantize(packing: Packing, values: Array, scales: Array, zeros: Array | None, chunk: slice) -> Array:
    """Applies the zero points, and any scales by group."""
    if packing.group is None:
        return values if zeros is None else values - zeros
    size = packing.group * packing.bits // 8
    groups = slice(chunk.start // size, chunk.stop // size)
    by_group = values.reshape(-1, size, values.shape[1])
    if zeros is not None:
        by_group -= zeros[groups][:, None]
    return (by_group * scales[groups][:, None]).reshape(values.shape)


def _as_floats(scales: Array) -> Float32[Array, "groups outputs"]:
    if scales.dtype == jnp.uint8:
        return lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, jnp.float32)
    return scales.astype(jnp.float32)
