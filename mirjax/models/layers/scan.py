"""Runs layers whose weights are stacked on a leading axis under one `lax.scan`, so that they compile once."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Int

from mirjax.models.weight import Scope, Weight
from mirjax_kernels import Quantized

Carry = TypeVar("Carry")
Module = TypeVar("Module", bound=nnx.Module)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerOf:
    """A lazy `stack[index]`. XLA would copy that slice in every step for our kernels, which can read it in place."""

    stack: Array | Quantized
    index: Int[Array, ""]

    @property
    def dtype(self) -> np.dtype:
        return self.stack.dtype


def over_layers(
    module: Module, count: int, run: Callable[[Module, Carry, Array], Carry], carry: Carry, *, keep_stacked: Any = False
) -> Carry:
    """Scans `run(layer, carry, index)` over `count` layers, and returns the last carry.

    `layer` is `module` with one layer's weights, except that those which match the filter `keep_stacked` stay whole.
    """
    graph, state = nnx.split(module)
    stacked, rest = nnx.split_state(state, keep_stacked, ...)
    in_place, others = nnx.split_state(rest, _is_read_in_place, ...)

    def body(carry: Carry, inputs: tuple[nnx.State, Array]) -> tuple[Carry, None]:
        sliced, index = inputs
        picked = jax.tree.map(
            lambda weight: LayerOf(weight, index), in_place, is_leaf=lambda weight: isinstance(weight, Quantized)
        )
        return run(nnx.merge(graph, stacked, picked, sliced), carry, index), None

    return lax.scan(body, carry, (others, jnp.arange(count)))[0]


def _is_read_in_place(path: Any, node: Any) -> bool:
    return isinstance(node, Weight) and (node.layout.native or node.layout.backend.implementation != "xla")


class Repeated(nnx.Module):
    """`count` blocks of one kind, called in order as `block(carry, index, *shared)`. BERT and T5 use it."""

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
