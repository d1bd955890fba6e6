"""One projection of every expert, in floats or quantised, and the product with one expert's matrix."""

import dataclasses
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from mirjax_kernels.quantized.unpack import dot, product
from mirjax_kernels.quantized.weight import Format, Packing, Quantized

Kernel = Float[Array, "*experts inputs outputs"] | Quantized


class ExpertWeights(NamedTuple):
    """One projection of every expert."""

    kernel: Kernel
    bias: Float[Array, "*experts outputs"] | None = None

    @property
    def packing(self) -> Packing | None:
        return self.kernel.packing if isinstance(self.kernel, Quantized) else None

    @property
    def groups(self) -> int:
        return self.kernel.shape[-3]

    @property
    def inputs(self) -> int:
        return self.kernel.shape[-2]

    @property
    def outputs(self) -> int:
        return self.kernel.shape[-1]


@dataclasses.dataclass(frozen=True)
class GroupedShape:
    """The static shapes and dtypes that decide whether a back end can run a call.

    Attributes:
        dtype: That of the rows.
        packing: None for weights in floats.
    """

    groups: int
    inputs: int
    outputs: int
    dtype: jnp.dtype
    packing: Packing | None = None

    @staticmethod
    def of(weights: ExpertWeights, dtype: jnp.dtype) -> "GroupedShape":
        return GroupedShape(weights.groups, weights.inputs, weights.outputs, jnp.dtype(dtype), weights.packing)

    @property
    def format(self) -> Format | Literal["float"]:
        return "float" if self.packing is None else self.packing.format


def project(x: Float[Array, "rows inputs"], kernel: Kernel, *, gpu: bool = False) -> Float32[Array, "rows outputs"]:
    """Multiplies by one expert's matrix in the dtype of `x`, and sums in float32."""
    return product(x, kernel, gpu=gpu) if isinstance(kernel, Quantized) else dot(x, kernel)
