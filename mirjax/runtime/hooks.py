"""Steering vectors and hidden-state capture. A step includes these hooks only if one of its requests uses them.

Layer 0 is the embeddings, and layer `n` is the output of the `n`th block.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mirjax.models.layers.core import Hidden, LayerIndex
from mirjax.scheduler import Span, Spans
from mirjax.types.request import Request


class Layers(NamedTuple):
    """The sorted indices of the layers that any request in a step steers or records."""

    steered: tuple[int, ...]
    recorded: tuple[int, ...]

    @staticmethod
    def of(requests: Sequence[Request]) -> "Layers":
        steered = {layer for request in requests if request.steering for layer in request.steering.layers}
        return Layers(tuple(sorted(steered)), tuple(sorted({n for request in requests for n in request.recorded})))

    def sizes(self, depth: int) -> tuple[int, int]:
        """The numbers of steered and recorded layers. They are compiled in, so they are rounded up to powers of two."""
        steered, recorded = (len(layers) and min(1 << (len(layers) - 1).bit_length(), depth + 1) for layers in self)
        return steered, recorded


class HookInputs(NamedTuple):
    """The hooks' inputs to a step. A layer index of -1 is padding."""

    steered: Int[Array | np.ndarray, " steered"]
    vectors: Float[Array | np.ndarray, "steered rows width"]
    recorded: Int[Array | np.ndarray, " recorded"]

    @staticmethod
    def shapes(steered: int, recorded: int, rows: int, width: int) -> "HookInputs":
        kinds = ((steered,), np.int32), ((steered, rows, width), np.float32), ((recorded,), np.int32)
        return HookInputs._make(jax.ShapeDtypeStruct(*kind) if kind[0][0] else None for kind in kinds)

    def pack(self, layers: Layers, spans: Spans) -> "HookInputs":
        """Builds the arrays for a step. `self` holds their shapes, from `shapes`."""

        def padded(indices: tuple[int, ...], like: Any) -> Any:
            return like and np.array([*indices, *[-1] * (like.shape[0] - len(indices))], np.int32)

        vectors = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), self.vectors)
        for row, record in enumerate(spans.rows.records):
            if (steering := record.request.steering) is not None:
                vectors[np.searchsorted(layers.steered, steering.layers), row] = steering.vectors
        return HookInputs(padded(layers.steered, self.steered), vectors, padded(layers.recorded, self.recorded))


class Probe(NamedTuple):
    """The hooks' state in a forward pass: their inputs (`taps`), each token's row, and the `states` recorded so far."""

    taps: Any
    owners: Int[Array, " tokens"]
    states: Float[Array, "recorded tokens width"] | None

    def observe(self, layer: LayerIndex, x: Hidden) -> tuple[Hidden, "Probe"]:
        if self.taps.steered is not None:
            here = self.taps.steered == layer
            x = x + jnp.where(here.any(), self.taps.vectors[here.argmax()][self.owners], 0)
        return x, self.record(layer, x)

    def record(self, layer: LayerIndex, x: Hidden) -> "Probe":
        if self.states is None:
            return self
        here = self.taps.recorded == layer
        return self._replace(states=self.states.at[here.argmax()].set(jnp.where(here.any(), x, self.states[0])))


def states_of(span: Span, start: int, layers: Layers, states: np.ndarray) -> tuple[int, np.ndarray] | None:
    """Returns a span's first new position and its hidden states from there.

    `start` is its offset in the packed batch.
    """
    skipped, recorded = max(span.state.scored - span.start, 0), span.state.request.recorded
    if not recorded or skipped >= span.length:
        return None
    indices = np.searchsorted(layers.recorded, recorded)
    return span.start + skipped, states[indices, start + skipped : start + span.length]
