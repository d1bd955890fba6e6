"""A stack of layers that are all alike, as BERT and both halves of T5 have."""

from collections.abc import Callable
from typing import TypeVar

from flax import nnx

from mirjax.models.scan import over_layers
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
        return over_layers(self.blocks[0], self.count, lambda block, carry, index: block(carry, index, *shared), carry)
