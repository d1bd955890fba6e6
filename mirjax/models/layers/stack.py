"""A decoder's blocks, divided into runs that repeat, each of which can be one `lax.scan`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

from mirjax.kv_cache.specs import CacheSpec
from mirjax.models.config import Layer, ModelConfig
from mirjax.models.hooks.sites import RESID_POST, RESID_PRE, Sites
from mirjax.models.layers.core import Hidden, Memory, Place
from mirjax.models.layers.scan import over_layers
from mirjax.models.weight import Scope


class Stack(nnx.Module):
    """Consecutive blocks: the `period` layers from `start` on, `repeats` times over, under one `lax.scan`.

    With several repeats, a block's weights are stacked on a leading axis. `specs` has every layer's cache spec.
    """

    def __init__(
        self,
        scope: Scope,
        config: ModelConfig,
        block: Callable[[Scope, ModelConfig, Layer], Any],
        specs: Sequence[CacheSpec],
        start: int,
        period: int,
        repeats: int,
    ) -> None:
        numbers = range(start, start + period)
        self.layers, self.start, self.repeats = config.layers[start : start + period], start, repeats
        # For each block, its cache index in the first repeat, and how far each repeat advances that. A layer that
        # shares K and V has the index of the latest one that wrote its own.
        written = [None if layer.shares_kv else spec for layer, spec in zip(config.layers, specs, strict=True)]
        self.cache_indices = tuple(
            (written[: n + 1].count(specs[n]) - 1, written[start : start + period].count(specs[n])) for n in numbers
        )
        scopes = [scope / (range(n, n + period * repeats, period) if repeats > 1 else n) for n in numbers]
        self.blocks = nnx.List(
            [block(nested, config, layer) for nested, layer in zip(scopes, self.layers, strict=True)]
        )

    def __call__(self, x: Hidden, places: Mapping[Layer, Place], memory: Memory) -> tuple[Hidden, Memory]:
        if self.repeats == 1:
            return self._run_period(x, places, memory, None)

        def body(stack: Stack, carry: tuple[Hidden, Memory], repeat: Array) -> tuple[Hidden, Memory]:
            return stack._run_period(carry[0], places, carry[1], repeat)

        # Slicing a layer's experts out of the stack would copy them all, so their kernel indexes the stack itself.
        # In training that would cost more: every iteration would make a gradient of the whole stack.
        stacked = False if places[self.layers[0]].training else nnx.PathContains("projections")
        return over_layers(self, self.repeats, body, (x, memory), keep_stacked=stacked)

    def _run_period(
        self, x: Hidden, places: Mapping[Layer, Place], memory: Memory, repeat: Array | None
    ) -> tuple[Hidden, Memory]:
        period, earlier = len(self.layers), 0 if repeat is None else repeat
        for offset, (block, layer) in enumerate(zip(self.blocks, self.layers, strict=True)):
            first, stride = self.cache_indices[offset]
            numbers = range(self.start + offset, self.start + period * self.repeats, period)
            number, cache_index = numbers.start + period * earlier, first + stride * earlier
            place = places[layer]._replace(number=number, cache_index=cache_index, repeat=repeat)
            x, memory = _run_block(block, x, place, memory, numbers)
        return x, memory


def _run_block(block: Any, x: Hidden, place: Place, memory: Any, numbers: range) -> tuple[Hidden, Memory]:
    """`numbers` are the layers that the block stands for."""

    def run(x: Hidden, memory: Any, place: Place) -> tuple[Hidden, Memory]:
        if not (hooks := getattr(memory, "hooks", ())):
            return block(x, place, memory)
        sites = Sites(hooks, place.number, numbers)
        x, memory = block(sites(RESID_PRE, x), place._replace(sites=sites), memory)
        x = sites(RESID_POST, x)
        return x, dataclasses.replace(memory, hooks=sites.hooks)

    if not place.training:
        return run(x, memory, place)
    return jax.checkpoint(lambda x, memory: run(x, memory, place._replace(repeat=None)))(x, memory)


def repeating_runs(layers: Sequence[Layer]) -> Iterator[tuple[int, int, int]]:
    """Splits the layers into runs of `(start, period, repeats)`. Each takes the period that saves most compilation."""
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
