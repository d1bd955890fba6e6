"""The LoRA op: adds `x @ A @ B` to a projection's output, where each row has the `A` and `B` of its own adapter."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.grouped.api import grouped_matmul
from mirjax_kernels.grouped.rows import count, sort_by_group
from mirjax_kernels.grouped.weights import ExpertWeights
from mirjax_kernels.native.library import library
from mirjax_kernels.quantized.unpack import precision_for

IMPLEMENTATIONS = ("xla", "native", "dense")
_DTYPES = "float32", "bfloat16", "float16"


class LoraWeights(NamedTuple):
    """The adapters of one fused projection, such as Q, K and V. A lower rank is padded with zeros.

    Attributes:
        a: The `A` of every part, side by side.
        b: Each part's `B`, times the adapter's scale.
    """

    a: Float[Array, "*layers adapters inputs parts*rank"]
    b: tuple[Float[Array, "*layers adapters rank _"], ...]


class LoraRows(NamedTuple):
    """Each row's adapter, and the rows sorted by adapter. One sort serves every projection of a forward pass."""

    adapters: Int[Array, " rows"]
    order: Int[Array, " rows"]
    places: Int[Array, " rows"]
    sizes: Int[Array, " adapters"]

    @staticmethod
    def of(adapters: Int[Array, " rows"], total: int) -> "LoraRows":
        """An index outside the `total` adapters means none."""
        adapters = jnp.where((adapters >= 0) & (adapters < total), adapters, total).astype(jnp.int32)
        return LoraRows(adapters, *sort_by_group(adapters), count(adapters == jnp.arange(total)[:, None]))


@functools.partial(jax.jit, static_argnames="implementation")
def add_lora(
    y: Float32[Array, "rows outputs"],
    x: Float[Array, "rows inputs"],
    weights: LoraWeights,
    rows: LoraRows,
    *,
    layer: Int[Array, ""] | None = None,
    implementation: str = "xla",
) -> Float32[Array, "rows outputs"]:
    """`y + x @ A @ B` for each row that has an adapter, and `y` for the others.

    Args:
        y: The projection of `x`, with the parts' outputs side by side.
        layer: Indexes one more leading axis of the weights.
        implementation: `xla` is two grouped matmuls, which read only the adapters that some row has. `native` does
            the same on a CPU in one call of the C++ kernels, in float32, and has no gradient.
            `dense` multiplies every row by all adapters and masks the rest. That takes an accelerator fewer launches,
            and no more time while the adapters' ranks add up to little. It needs every `B` to be finite.
    """
    _check(y, x, weights, rows, implementation, stacked=layer is not None)
    if implementation == "native":
        return _native(y, x, weights, rows, layer)
    x = x.astype(weights.a.dtype)
    if implementation == "dense":
        return y + _dense(x, weights if layer is None else jax.tree.map(lambda stack: stack[layer], weights), rows)
    multiply = functools.partial(grouped_matmul, group_sizes=rows.sizes, layer=layer, implementation="xla")
    inner = multiply(x[rows.order], ExpertWeights(weights.a)).astype(x.dtype)
    parts = zip(jnp.split(inner, len(weights.b), axis=1), weights.b, strict=True)
    return y + jnp.concatenate([multiply(part, ExpertWeights(b)) for part, b in parts], axis=1)[rows.places]


def _native(y: Array, x: Array, weights: LoraWeights, rows: LoraRows, layer: Array | None) -> Array:
    result = jax.ShapeDtypeStruct(y.shape, jnp.float32)
    call = jax.ffi.ffi_call(library("lora").target, result, vmap_method="sequential", input_output_aliases={0: 0})
    ints = (jnp.asarray(array, jnp.int32) for array in (rows.order, rows.sizes, 0 if layer is None else layer))
    return call(y.astype(jnp.float32), x.astype(jnp.float32), *ints, weights.a, *weights.b)


def _dense(x: Array, weights: LoraWeights, rows: LoraRows) -> Array:
    dot = functools.partial(jnp.einsum, precision=precision_for(x), preferred_element_type=jnp.float32)
    chosen = rows.adapters[:, None] == jnp.arange(len(weights.a))
    inner = jnp.where(chosen[..., None], dot("ti,air->tar", x, weights.a), 0).astype(x.dtype)
    parts = zip(jnp.split(inner, len(weights.b), axis=2), weights.b, strict=True)
    return jnp.concatenate([dot("tar,aro->to", part, b) for part, b in parts], axis=1)


def _check(y: Array, x: Array, weights: LoraWeights, rows: LoraRows, implementation: str, *, stacked: bool) -> None:
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(f"implementation must be one of {', '.join(IMPLEMENTATIONS)}, but is {implementation!r}")
    if x.ndim != 2 or y.ndim != 2 or not len(x) == len(y) == len(rows.adapters):
        raise ValueError(f"x and y must each have the {len(rows.adapters)} rows, but are {x.shape} and {y.shape}")
    a, b = weights
    if a.dtype.name not in _DTYPES:
        raise ValueError(f"the weights must be one of {', '.join(_DTYPES)}, but are {a.dtype}")
    leading, rank = (*a.shape[: int(stacked)], len(rows.sizes)), a.shape[-1] // len(b)
    fits = a.shape == (*leading, x.shape[1], len(b) * rank) and sum(part.shape[-1] for part in b) == y.shape[1]
    if not fits or any(part.shape[:-1] != (*leading, rank) or part.dtype != a.dtype for part in b):
        raise ValueError(
            f"a must be {[*leading, x.shape[1]]} by parts * rank, and each b {list(leading)} by rank by its share of "
            f"{y.shape[1]} outputs, in one dtype, but they are {a.shape} and {[part.shape for part in b]}"
        )
