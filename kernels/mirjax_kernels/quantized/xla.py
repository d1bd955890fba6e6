"""The quantised matmul in plain XLA, for every device."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.backend import get_default_device
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.grouped.weights import GroupedShape
from mirjax_kernels.quantized.rounding import INT8_LARGEST
from mirjax_kernels.quantized.unpack import decode, factors, product, split_inputs
from mirjax_kernels.quantized.weight import Packing, Quantized

Rows = Float[Array, "rows inputs"]
Products = Float32[Array, "rows outputs"]
_BASE = 2.0 * INT8_LARGEST
# A device may write the dequantised weight out before the matmul, so one with more values than this goes in chunks.
_MAX_DEQUANTIZED = 2**27
# With more rows, a reduction's arithmetic takes longer than writing the weight out for the tensor cores.
_MOST_REDUCED_ROWS = 16
# The outputs whose codes are one cache line.
_STRIP = 128
# The compute capability from which XLA casts each format inside its matmul.
_FIRST_TO_FUSE = {"int8": 8.0, "fp8": 8.9}


def unsupported_shape(shape: GroupedShape, *, interpret: bool) -> str | None:
    """Every shape runs."""
    return None


def unsupported_device(device: jax.Device) -> str | None:
    """Every device runs it."""
    return None


def reads_in_place(packing: Packing) -> bool:
    """Whether XLA's matmul reads these codes as they lie on every device that has a Pallas kernel."""
    return packing.format == "int8" and _needs_only_a_cast(packing)


def multiply(x: Rows, weight: Quantized, *, layer: Int[Array, ""] | None = None, interpret: bool = False) -> Products:
    x, weight = x.astype(weight.dtype), (weight if layer is None else weight[layer]).plain()
    if len(x) > _MOST_REDUCED_ROWS or _fuses_into_matmul(weight.packing):
        return by_chunks(x, weight)
    return lax.platform_dependent(x, weight, cuda=by_reduction, rocm=by_reduction, default=by_chunks)


def by_reduction(x: Rows, weight: Quantized) -> Products:
    """Unpacks the weight inside a sum of products, which every GPU fuses.

    Each row unpacks it again. The rows take turns at a strip of outputs, so that all but one find it in the cache.
    """
    packing, groups, strip = weight.packing, weight.inputs // weight.group, math.gcd(weight.outputs, _STRIP)
    shape = groups, len(weight.codes) // groups, weight.outputs // strip, len(x), strip

    def for_each_term(array: Array) -> Array:
        return jnp.broadcast_to(array.reshape(groups, -1, shape[2], 1, strip), shape)

    zeros = None if weight.zeros is None else for_each_term(weight.zeros)
    values = decode(packing.format, for_each_term(weight.codes), zeros, jnp.float32, gpu=True)
    rows = (part.T.reshape(*shape[:2], 1, -1, 1) for part in split_inputs(x.astype(jnp.float32), packing))
    first, *rest = map(jnp.multiply, rows, values)
    terms = sum(rest, first) * factors(for_each_term(weight.scales[:groups])).astype(jnp.float32)
    # Left to itself, XLA lays the summed axes last, and neighbouring threads then read codes that lie a row apart.
    sums = with_layout_constraint(terms, Layout(major_to_minor=tuple(range(len(shape))))).sum((0, 1))
    return sums.swapaxes(0, 1).reshape(len(x), weight.outputs)


def by_chunks(x: Rows, weight: Quantized) -> Products:
    """A matmul for each chunk of the inputs. A device may write the chunk's part of the weight out in floats."""
    weight = weight.plain()
    weight = dataclasses.replace(weight, scales=weight.scales[: weight.inputs // weight.group])
    chunks = _count_chunks(weight.inputs, weight.outputs, weight.packing)

    def chunk(number: Any) -> Array:
        def part(array: Array, axis: int = 0) -> Array:
            size = array.shape[axis] // chunks
            return array if array.shape[axis] == 1 else lax.dynamic_slice_in_dim(array, number * size, size, axis)

        # Without the barrier, a CPU dequantises every weight ahead of the decode loop.
        rows, matrix = lax.platform_dependent(
            (part(x, 1), jax.tree.map(part, weight)), cpu=lax.optimization_barrier, default=lambda same: same
        )
        return product(rows, matrix)

    zeros = jnp.zeros((len(x), weight.outputs), jnp.float32)
    return chunk(0) if chunks == 1 else lax.fori_loop(0, chunks, lambda n, total: total + chunk(n), zeros)


def written_bytes(shape: GroupedShape) -> int:
    """The most that `by_chunks` writes out at once: a chunk of the matrix, and its scales in float32."""
    assert shape.packing is not None
    values = shape.inputs * shape.outputs // _count_chunks(shape.inputs, shape.outputs, shape.packing)
    return values * shape.dtype.itemsize + 4 * values // (shape.packing.group or shape.inputs)


def _count_chunks(inputs: int, outputs: int, packing: Packing) -> int:
    """The fewest equal chunks of whole groups, none of which has more than `_MAX_DEQUANTIZED` values."""
    units, fewest = inputs // (packing.group or 8 // packing.bits), math.ceil(inputs * outputs / _MAX_DEQUANTIZED)
    return next((count for count in range(fewest, units) if units % count == 0), units)


def _needs_only_a_cast(packing: Packing) -> bool:
    return packing.bits == 8 and packing.group is None and not packing.has_zeros


def _fuses_into_matmul(packing: Packing) -> bool:
    """Whether the default device casts these codes inside a matmul. Only an NVIDIA GPU is known not to."""
    capability = str(getattr(get_default_device(), "compute_capability", ""))
    is_old = capability[:1].isdigit() and float(capability) < _FIRST_TO_FUSE.get(packing.format, 0)
    return _needs_only_a_cast(packing) and not is_old


def multiply_digits(x: Rows, weight: Quantized) -> Products:
    """One int8 matmul, for a GPU that would otherwise write the weight out in floats. It takes `INT8`, transposed.

    A row of `x` is written in base 254 as two int8 digits, or three for float32. That keeps 16 or 24 bits below
    the row's largest value, which is far finer than the weight's rounding.
    """
    unit = jnp.abs(x).max(1, keepdims=True).astype(jnp.float32) / INT8_LARGEST
    rest, digits = x / jnp.where(unit > 0, unit, 1), []
    for _ in range(3 if weight.dtype == jnp.float32 else 2):
        digits.append(jnp.round(rest))
        rest = (rest - digits[-1]) * _BASE
    rows = jnp.concatenate(digits).astype(jnp.int8)
    products = jnp.einsum("ti,oi->to", rows, weight.codes, preferred_element_type=jnp.int32).astype(jnp.float32)
    total = sum(part * _BASE**-place for place, part in enumerate(jnp.split(products, len(digits))))
    # Integers cannot carry a NaN or an infinity, so the zero term propagates those.
    return (total * unit + 0 * x.sum(1, keepdims=True)) * weight.scales.reshape(-1)
