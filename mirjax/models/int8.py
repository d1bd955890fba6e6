"""A weight in 8 bits, with a scale for each channel. Activations keep the model's dtype."""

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
# A GPU may write the widened weight out before it multiplies, so a larger one than this goes in pieces.
_MOST_WIDENED = 2**27


class Channels(NamedTuple):
    """A channel's values lie along `axis`, counted from the end, and on so many neighbouring devices."""

    axis: int
    ways: int = 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Int8:
    """It stands in for the array `codes * scales` of `dtype`. The scales have length 1 along a channel."""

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
        """Rounds one device's block. A channel that is cut has one scale, so the split never changes the codes."""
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
        """Along the axes before a channel's."""
        return Int8(self.codes[index], self.scales[index], self.dtype)

    def astype(self, dtype: Any) -> Array:
        return (self.codes * self.scales).astype(dtype)

    def product(self, x: Array, axis: int, matmul: Callable[[Array, Array], Array]) -> Array:
        """`matmul(x, weight)`, which contracts with `axis`. The codes are exact in any float, and scales come last."""
        pieces = math.gcd(x.shape[1], 1 << (self.codes.size // _MOST_WIDENED).bit_length())
        size = x.shape[1] // pieces

        def piece(number: Any) -> Array:
            own = lax.dynamic_slice_in_dim(x, number * size, size, 1)
            codes = lax.dynamic_slice_in_dim(self.codes, number * size, size, axis)
            # Without the barrier, a CPU widens every weight ahead of the decode loop.
            own, codes = lax.platform_dependent((own, codes), cpu=lax.optimization_barrier, default=lambda same: same)
            return matmul(own, codes.astype(self.dtype))

        zeros = jnp.zeros((len(x), self.scales.size), jnp.float32)
        total = piece(0) if pieces == 1 else lax.fori_loop(0, pieces, lambda n, total: total + piece(n), zeros)
        return total * self.scales.reshape(-1)

    def integer_product(self, x: Array) -> Array:
        """`x @ weight.T` as one int8 matmul, for a GPU that would write the codes out as floats before any other.

        Each row of `x` is written in base 254 as two int8 digits, or three for float32. That keeps 16 or 24 bits below
        the row's largest value, which is far finer than the weight's own rounding.
        """
        unit = jnp.abs(x).max(1, keepdims=True).astype(jnp.float32) / _LARGEST
        rest, digits = x / jnp.where(unit > 0, unit, 1), []
        for _ in range(3 if self.dtype == jnp.float32 else 2):
            digits.append(jnp.round(rest))
            rest = (rest - digits[-1]) * _BASE
        rows = jnp.concatenate(digits).astype(jnp.int8)
        products = jnp.einsum("ti,oi->to", rows, self.codes, preferred_element_type=jnp.int32).astype(jnp.float32)
        total = sum(part * _BASE**-place for place, part in enumerate(jnp.split(products, len(digits))))
        # Integers hold no NaN or infinity, so the sum brings them back.
        return (total * unit + 0 * x.sum(1, keepdims=True)) * self.scales.reshape(-1)
