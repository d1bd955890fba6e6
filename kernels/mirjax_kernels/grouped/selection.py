"""The grouped matmul's back ends, and the cases on which `auto` checks one before it trusts it."""

import dataclasses
import functools
from typing import Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.grouped.cases import random_case
from mirjax_kernels.grouped.reference import grouped_reference
from mirjax_kernels.grouped.weights import ExpertWeights, GroupedShape
from mirjax_kernels.selection import IMPLEMENTATIONS, Op

# The rows of each group in a decode, a large decode and a prefill, for which a kernel may take different tiles.
_CHECKED_SIZES = (1, 0, 3, 1), (30, 0, 9, 41), (257, 0, 130, 191)


class Backend(Protocol):
    """What the module of each implementation defines, beside what `Op` asks for."""

    def multiply(
        self,
        x: Float[Array, "rows inputs"],
        weights: ExpertWeights,
        group_sizes: Int[Array, " groups"],
        *,
        layer: Int[Array, ""] | None,
        typical_size: float,
        interpret: bool,
    ) -> Float32[Array, "rows outputs"]:
        """`grouped_matmul` with checked arguments, `layer` in range and no bias. Rows of no group may get anything."""


def backend(name: str) -> Backend:
    return cast(Backend, GROUPED_MATMUL.backend(name))


def _disagreement(name: str, shape: GroupedShape, device: jax.Device, interpret: bool) -> str | None:
    """Compares the back end with the reference, on a few matrices of the real size."""
    tolerance = max(1e-4, 8 * float(jnp.finfo(shape.dtype).eps))
    for number, sizes in enumerate(_CHECKED_SIZES):
        x, weights, group_sizes = random_case(dataclasses.replace(shape, groups=len(sizes)), sizes, spare_rows=3)
        expected = grouped_reference(x, weights, group_sizes)
        layer = None
        if number == 0:  # This case reads its weights as a layer of a stack.
            weights, layer = jax.tree.map(lambda array: np.stack([np.zeros_like(array), array]), weights), np.int32(1)
        multiply = functools.partial(backend(name).multiply, typical_size=sum(sizes) / len(sizes), interpret=interpret)
        found = jax.jit(multiply)(*jax.device_put((x, weights, group_sizes), device), layer=layer)
        error = np.abs(np.asarray(found) - expected)[: sum(sizes)].max()
        if not error <= tolerance:
            return f"its output differs from the reference by {error:.3g} on groups of {sizes} rows"
    return None


GROUPED_MATMUL = Op("grouped_matmul", "mirjax_kernels.grouped", IMPLEMENTATIONS, _disagreement)
