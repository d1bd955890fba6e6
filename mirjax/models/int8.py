"""Weight-only int8 quantisation, with one scale per output channel. Activations keep the model's dtype."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32
from jaxtyping import Int8 as Codes

_LARGEST = 127
_BASE = 2.0 * _LARGEST
# A GPU may materialise the dequantised weight before the matmul, so one with more values than this goes in chunks.
_MAX_DEQUANTIZED = 2**27


class Channels(NamedTuple):
    """The values that share a scale: those along `axis`, a negative index, which is sharded so many `ways`."""

    axis: int
    ways: int = 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Int8:
    """A quantised weight: `codes * scales`, in `dtype`. The scales have length 1 on the contracting axis."""

    codes: Codes[Array, "..."]
    scales: Float32[Array, "..."]
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @staticmethod
    def shapes(like: Any, channels: Channels) -> "Int8":
        scales = list(like.shape)
        scales[channels.axis] = 1
        shapes: Any = jax.ShapeDtypeStruct(like.shape, jnp.int8), jax.ShapeDtypeStruct(tuple(scales), jnp.float32)
        return Int8(shapes[0], shapes[1], like.dtype)

    @staticmethod
    def of(block: Array, channels: Channels, mesh_axes: Any) -> "Int8":
        """Quantises one device's shard. A sharded channel has one scale, so the codes do not depend on the split."""
        peaks = jnp.abs(block).max(channels.axis, keepdims=True).astype(jnp.float32)
        if channels.ways > 1:
            groups = lax.all_gather(peaks, mesh_axes).reshape(-1, channels.ways, *peaks.shape).max(1)
            peaks = groups[lax.axis_index(mesh_axes) // channels.ways]
        scales = peaks / _LARGEST
        codes = jnp.round(block.astype(jnp.float32) / jnp.where(scales > 0, scales, 1))
        return Int8(codes.astype(jnp.int8), scales, block.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> "Int8":
        """Indexes the leading axes, of layers or experts."""
        return Int8(self.codes[index], self.scales[index], self.dtype)

    def astype(self, dtype: Any) -> Array:
        return (self.codes * self.scales).astype(dtype)

    def product(self, x: Array, axis: int, matmul: Callable[[Array, Array], Array]) -> Array:
        """`matmul(x, weight)`, contracting `axis`. Codes are exact in any float, and the scales are applied last."""
        chunks = math.gcd(x.shape[1], 1 << (self.codes.size // _MAX_DEQUANTIZED).bit_length())
        size = x.shape[1] // chunks

        def chunk(number: Any) -> Array:
            inputs = lax.dynamic_slice_in_dim(x, number * size, size, 1)
            codes = lax.dynamic_slice_in_dim(self.codes, number * size, size, axis)
            # Without the barrier, a CPU dequantises every weight ahead of the decode loop.
            inputs, codes = lax.platform_dependent(
                (inputs, codes), cpu=lax.optimization_barrier, default=lambda same: same
            )
            return matmul(inputs, codes.astype(self.dtype))

        zeros = jnp.zeros((len(x), self.scales.size), jnp.float32)
        total = chunk(0) if chunks == 1 else lax.fori_loop(0, chunks, lambda n, total: total + chunk(n), zeros)
        return total * self.scales.reshape(-1)

    def integer_product(self, x: Array) -> Array:
        """`x @ weight.T` as one int8 matmul, for a GPU that would otherwise materialise the weight in floats.

        A row of `x` is written in base 254 as two int8 digits, or three for float32. That keeps 16 or 24 bits below
        the row's largest value, which is far finer than the weight's rounding.
        """
        unit = jnp.abs(x).max(1, keepdims=True).astype(jnp.float32) / _LARGEST
        rest, digits = x / jnp.where(unit > 0, unit, 1), []
        for _ in range(3 if self.dtype == jnp.float32 else 2):
            digits.append(jnp.round(rest))
            rest = (rest - digits[-1]) * _BASE
        rows = jnp.concatenate(digits).astype(jnp.int8)
        products = jnp.einsum("ti,oi->to", rows, self.codes, preferred_element_type=jnp.int32).astype(jnp.float32)
        total = sum(part * _BASE**-place for place, part in enumerate(jnp.split(products, len(digits))))
        # Integers cannot carry a NaN or an infinity, so the zero term propagates those.
        return (total * unit + 0 * x.sum(1, keepdims=True)) * self.scales.reshape(-1)
