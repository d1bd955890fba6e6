"""Owns the arrays on the device, and runs one plan at a time."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from mirjax.config import ResolvedConfig
from mirjax.models import Decoder
from mirjax.runtime.batch import bucket_for, buckets, pack
from mirjax.runtime.device import Placement
from mirjax.runtime.moves import Mover
from mirjax.runtime.programs import Programs, Recipe
from mirjax.runtime.scores import score, score_recipe
from mirjax.runtime.step import DeviceState, step, step_signature
from mirjax.sampling import Slots, needs_slot, slot_contents
from mirjax.scheduler import Plan, RequestState, Span

_fill_slot = jax.jit(Slots.fill, donate_argnums=0)


class Output(NamedTuple):
    """What one span sampled. `finite` is False if the model then gave NaN or infinity.

    `scores` are the log-probabilities of the next prompt tokens that were asked for.
    """

    tokens: list[int]
    logprobs: list[float]
    finite: bool
    logits: Float[np.ndarray, " vocab"] | None
    scores: list[float]


class Runner:
    """Not safe for threads: the engine lets one step run at a time."""

    def __init__(self, config: ResolvedConfig, model: Decoder, placement: Placement) -> None:
        self._config, self._placement, self._buckets = config, placement, buckets(config)
        self._weights = jax.tree.leaves(nnx.state(model))
        self._state: DeviceState | None = None
        self._tenants: dict[int, tuple[int, int]] = {}

        shapes = DeviceState.shapes(config, model, placement.platform)
        self._movers = tuple(map(Mover, config.pools, shapes.pages))
        row = jax.tree.map(lambda whole: jax.ShapeDtypeStruct((1, whole.shape[1]), whole.dtype), shapes.slots)
        zeros = jax.jit(
            lambda: jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), shapes),
            out_shardings=placement.sharding,
        )
        recipes: dict[Hashable, Recipe] = {
            "zeros": (zeros, tuple),
            "score": score_recipe(model),
            "fill": (_fill_slot, lambda: (shapes.slots, jax.ShapeDtypeStruct((), np.int32), row)),
            **{name: recipe for mover in self._movers for name, recipe in mover.recipes().items()},
            **{
                bucket: (step, functools.partial(step_signature, config, model, shapes, bucket))
                for bucket in self._buckets
            },
        }
        self.programs = Programs(recipes, placement.sharding, progress=config.progress)

    def allocate(self) -> DeviceState:
        """The caches, which are made on first use and after a failure."""
        if self._state is None:
            with self._placement.allocating("the page pool", "lower num_pages or cache_bytes"):
                self._state, self._tenants = jax.block_until_ready(self.programs["zeros"]()), {}
        return self._state

    def run(self, plan: Plan) -> list[Output]:
        """One output for each span. If it raises, the caches' contents are lost: call `drop_caches`."""
        pages, slots = self.allocate()
        if plan.moves:
            pages = tuple(
                mover.run(self.programs, pages[number], [move for move in plan.moves if move.pool == number])
                for number, mover in enumerate(self._movers)
            )
        for span in plan.spans:
            slots = self._move_in(slots, span.state)
        self._state = DeviceState(pages, slots)
        if not plan.spans:
            return []

        bucket = bucket_for(self._buckets, plan.spans)
        if len(plan.spans) == 1 and (only := plan.spans[0].state).length + 1 < only.limit:
            # Its decode too, or that would stall a stream after one token, and draw a bar over the text.
            self.programs.prepare(dict.fromkeys([bucket, self._buckets[0]]))
        batch = pack(self._config, bucket, plan.spans)
        self._state, sampled, logits, hidden = self.programs[bucket](self._weights, self._state, batch)
        tokens, logprobs, counts, finite = (field.T.tolist() for field in jax.device_get(sampled))
        outputs, start = [], 0
        for row, span in enumerate(plan.spans):
            kept = np.asarray(logits)[row].copy() if counts[row] and span.state.request.params.return_logits else None
            scores = self._scores(span, hidden, start) if finite[row] else []
            outputs.append(Output(tokens[row][: counts[row]], logprobs[row][: counts[row]], finite[row], kept, scores))
            start += span.length
        return outputs

    def drop_caches(self) -> None:
        _delete(self._state)
        self._state = None

    def close(self) -> None:
        """Frees the device's memory now, whoever still refers to the engine."""
        self.drop_caches()
        _delete(self._weights)
        self.programs.close()
        for mover in self._movers:
            mover.close()

    def _scores(self, span: Span, hidden: jax.Array, start: int) -> list[float]:
        """The span's tokens lie at `start` in `hidden`."""
        wanted = span.state.unscored
        first, stop = max(wanted.start, span.start), min(wanted.stop, span.start + span.length)
        if first >= stop:
            return []
        own = np.asarray(hidden)[start + first - span.start : start + stop - span.start]
        return score(self.programs, self._weights, own, span.state.tokens[first + 1 : stop + 1])

    def _move_in(self, slots: Slots, state: RequestState) -> Slots:
        """Fills a request's slot once for each stay in it. The step keeps the history from there on."""
        stay = state.id, state.history.preemptions
        if not needs_slot(state.request) or self._tenants.get(state.slot) == stay:
            return slots
        self._tenants[state.slot] = stay
        return self.programs["fill"](slots, np.int32(state.slot), slot_contents(state.request, state.tokens, slots))


def _delete(arrays: Any) -> None:
    for array in jax.tree.leaves(arrays):
        if not array.is_deleted():
            array.delete()
