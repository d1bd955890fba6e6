"""Runs plans on a model that is an encoder alone. It remembers nothing and samples nothing."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from mirjax.config import ResolvedConfig
from mirjax.models import Bert
from mirjax.runtime.batch import ladder
from mirjax.runtime.device import Placement, delete
from mirjax.runtime.output import Output, Readout
from mirjax.runtime.programs import Programs, Recipe
from mirjax.runtime.readings import wanted_rows
from mirjax.runtime.step import model_signature, with_weights
from mirjax.scheduler import Plan


class EncoderOnlyRunner:
    """Texts are packed end to end, and only the whole is padded."""

    def __init__(self, config: ResolvedConfig, model: Bert, placement: Placement) -> None:
        self._weights, self._segments = jax.tree.leaves(nnx.state(model)), config.max_num_seqs
        self._buckets = ladder(1, config.max_num_batched_tokens)

        def arguments(tokens: int) -> tuple[Any, ...]:
            shapes = (jax.ShapeDtypeStruct((2, size), np.int32) for size in (tokens, self._segments))
            return *model_signature(model), *shapes

        recipes: dict[Hashable, Recipe] = {n: (_encode, functools.partial(arguments, n)) for n in self._buckets}
        self.programs = Programs(recipes, placement.sharding, progress=config.progress)

    @property
    def compilations(self) -> int:
        return self.programs.count

    def compile(self) -> None:
        self.programs.prepare()

    def allocate(self) -> None:
        """There is no cache."""

    def run(self, plan: Plan, guides: Mapping[int, Any] = {}) -> list[Output]:
        if not plan.spans:
            return []
        size = next(each for each in self._buckets if each >= sum(span.length for span in plan.spans))
        tokens, segments, start = np.zeros((2, size), np.int32), np.zeros((2, self._segments), np.int32), 0
        for row, span in enumerate(plan.spans):
            tokens[:, start : start + span.length] = span.state.tokens, np.arange(span.length)
            segments[:, row] = start, span.length
            start += span.length
        segments[0, len(plan.spans) :] = start
        hidden = np.asarray(self.programs[size](self._weights, tokens, segments))
        readouts = (Readout(total=hidden[rows].sum(0, np.float64)) for rows, _ in wanted_rows(plan.spans).values())
        return [Output(finite=readout.valid, readout=readout) for readout in readouts]

    def drop_caches(self) -> None:
        """There is no cache."""

    def close(self) -> None:
        delete(self._weights)
        self.programs.close()


@functools.partial(jax.jit, static_argnames="model")
def _encode(
    model: Any, weights: list[Array], tokens: Int[Array, "2 tokens"], segments: Int[Array, "2 segments"]
) -> Float[Array, "tokens width"]:
    """`tokens` has the ids and their positions, and `segments` the starts and lengths."""
    return with_weights(model, weights).encode(*tokens, *segments)
