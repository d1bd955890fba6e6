"""Runs a module whose weights are stacked by layer, under one `lax.scan`."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Int

from mirjax.models.int8 import Int8
from mirjax.models.weight import Scope, Weight

Carry = TypeVar("Carry")
Module = TypeVar("Module", bound=nnx.Module)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerOf:
    """It stands in for `stack[index]`, which a CPU would copy in every step. The C++ matmul reads it where it lies."""

    stack: Array | Int8
    index: Int[Array, ""]

    @property
    def dtype(self) -> np.dtype:
        return self.stack.dtype


def over_layers(
    module: Module, count: int, run: Callable[[Module, Carry, Array], Carry], carry: Carry, *, whole: Any = False
) -> Carry:
    """Calls `run(layer, carry, index)` for each. Weights that match the filter `whole` stay stacked."""
    graph, state = nnx.split(module)
    stacked, rest = nnx.split_state(state, whole, ...)
    native, others = nnx.split_state(rest, _is_native, ...)

    def trip(carry: Carry, own: tuple[nnx.State, Array]) -> tuple[Carry, None]:
        sliced, index = own
        picked = jax.tree.map(lambda each: LayerOf(each, index), native, is_leaf=lambda each: isinstance(each, Int8))
        return run(nnx.merge(graph, stacked, picked, sliced), carry, index), None

    return lax.scan(trip, carry, (others, jnp.arange(count)))[0]


def _is_native(path: Any, node: Any) -> bool:
    return isinstance(node, Weight) and node.layout.native


class Repeated(nnx.Module):
    """Calls each of `count` blocks as `block(carry, index, *shared)`. With `scan_layers`, they share their code."""

    def __init__(self, scope: Scope, count: int, block: Callable[[Scope], nnx.Module], *, scan_layers: bool) -> None:
        self.count, self.scanned = count, scan_layers
        self.blocks = nnx.List(
            [block(scope / range(count))] if scan_layers else [block(scope / n) for n in range(count)]
        )

    def __call__(self, carry: Carry, *shared: object) -> Carry:
        if not self.scanned:
            for index, block in enumerate(self.blocks):
                carry = block(carry, index, *shared)
            return carry
        return over_layers(self.blocks[0], self.count, lambda block, carry, index: block(carry, index, *shared), carry)
