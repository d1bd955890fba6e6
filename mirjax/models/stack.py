"""Layers in a repeating pattern, which run under one `lax.scan` and so compile once."""

from collections.abc import Iterator, Mapping, Sequence

import jax
from flax import nnx
from jaxtyping import Array

from mirjax.models.block import Block
from mirjax.models.layers import Hidden, Memory, Place, observe
from mirjax.models.scan import over_layers
from mirjax.models.settings import Layer, ModelConfig
from mirjax.models.weight import Scope


class Stack(nnx.Module):
    """The `period` layers from `start` on, `repeats` times over. Each block holds the weights of all its repeats."""

    def __init__(
        self, scope: Scope, config: ModelConfig, block: type[Block], start: int, period: int, repeats: int
    ) -> None:
        numbers, kinds = range(start, start + period), [layer.recurrence or layer.window for layer in config.layers]
        self.layers, self.start, self.repeats = config.layers[start : start + period], start, repeats
        # A block's first index among the layers with its kind of memory, and how far a repeat moves that.
        self.indices = tuple(
            (kinds[:n].count(kinds[n]), kinds[start : start + period].count(kinds[n])) for n in numbers
        )
        scopes = [scope / (range(n, n + period * repeats, period) if repeats > 1 else n) for n in numbers]
        self.blocks = nnx.List([block(own, config, layer) for own, layer in zip(scopes, self.layers, strict=True)])

    def __call__(self, x: Hidden, places: Mapping[Layer, Place], memory: Memory) -> tuple[Hidden, Memory]:
        if self.repeats == 1:
            return self._run(x, places, memory, None)
        # A slice of all of a layer's experts would be a copy, so the experts index their own stack. But a gradient
        # of that whole stack in each trip would cost more.
        whole = not places[self.layers[0]].training and nnx.PathContains("projections")

        def run(own: Stack, carry: tuple[Hidden, Memory], repeat: Array) -> tuple[Hidden, Memory]:
            return own._run(carry[0], places, carry[1], repeat)

        return over_layers(self, self.repeats, run, (x, memory), whole=whole)

    def _run(
        self, x: Hidden, places: Mapping[Layer, Place], memory: Memory, repeat: Array | None
    ) -> tuple[Hidden, Memory]:
        for offset, (block, layer, (first, stride)) in enumerate(
            zip(self.blocks, self.layers, self.indices, strict=True)
        ):
            index = first if repeat is None else first + stride * repeat
            x, memory = _apply(block, x, places[layer]._replace(index_in_memory=index, repeat=repeat), memory)
            x, memory = observe(
                memory, self.start + offset + 1 + (0 if repeat is None else len(self.layers) * repeat), x
            )
        return x, memory


def _apply(block: Block, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
    if not place.training:
        return block(x, place, memory)
    return jax.checkpoint(lambda x, memory: block(x, place._replace(repeat=None), memory))(x, memory)


def repeating_runs(layers: Sequence[Layer]) -> Iterator[tuple[int, int, int]]:
    """Splits the layers into runs, as `(start, period, repeats)`. Each takes the period that spares most code."""
    start = 0
    while rest := layers[start:]:
        counts = {period: _repeats(rest, period) for period in range(1, len(rest) + 1)}
        period = max(counts, key=lambda period: period * (counts[period] - 1))
        yield start, period, counts[period]
        start += period * counts[period]


def _repeats(layers: Sequence[Layer], period: int) -> int:
    count = 1
    while layers[count * period : (count + 1) * period] == layers[:period]:
        count += 1
    return count
