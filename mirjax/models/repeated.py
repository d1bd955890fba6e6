"""A stack of layers that are all alike, as BERT and both halves of T5 have."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array

from mirjax.models.weight import Scope

Carry = TypeVar("Carry")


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
        graph, stacked = nnx.split(self.blocks[0])

        def run(carry: Carry, own: tuple[nnx.State, Array]) -> tuple[Carry, None]:
            weights, index = own
            return nnx.merge(graph, weights)(carry, index, *shared), None

        return lax.scan(run, carry, (stacked, jnp.arange(self.count)))[0]
