"""Owns the arrays on the device, and runs one plan at a time."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import UInt32

from mirjax.config import ResolvedConfig
from mirjax.models import Generator
from mirjax.pools import Kind
from mirjax.request import Tokens, frozen_ints
from mirjax.runtime.batch import Bucket, batch_shapes, bucket_for, buckets, pack
from mirjax.runtime.device import Placement, delete
from mirjax.runtime.encoder import Encoder
from mirjax.runtime.moves import Mover
from mirjax.runtime.output import Output, tops
from mirjax.runtime.programs import Programs, Recipe
from mirjax.runtime.readings import read, reading_recipes
from mirjax.runtime.step import DeviceState, step, step_signature
from mirjax.sampling import Slots, needs_slot, slot_contents
from mirjax.scheduler import Plan, RequestState, Span

_fill_slot = jax.jit(Slots.fill, donate_argnums=0)
Masks = UInt32[np.ndarray, "rows words"]


class Guide(Protocol):
    """One request's place in its grammar."""

    def masks(self, drafts: Sequence[int] = ()) -> Masks:
        """The tokens that may come next, and after each draft up to the first that may not, as bits."""


class Runner:
    """Not safe for threads: the engine lets one step run at a time. `most_rows` is the largest encoding's."""

    def __init__(self, config: ResolvedConfig, model: Generator, placement: Placement, most_rows: int = 0) -> None:
        self.config, self._shape, self._placement, self._buckets = config, model.config, placement, buckets(config)
        self._weights = jax.tree.leaves(nnx.state(model))
        self._state: DeviceState | None = None
        self._tenants: dict[int, tuple[int, int]] = {}
        self._unused_masks: dict[tuple[int, ...], jax.Array] = {}

        shapes = DeviceState.shapes(config, model, placement.platform)
        self._movers = tuple(map(Mover, config.pools_of(Kind.FULL, Kind.WINDOW, Kind.RECURRENT), shapes.pages))
        self._encoder = Encoder(config, model, shapes.pages[-1], most_rows) if most_rows else None
        row = jax.tree.map(lambda whole: jax.ShapeDtypeStruct((1, whole.shape[1]), whole.dtype), shapes.slots)
        zeros = jax.jit(
            lambda: jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), shapes),
            out_shardings=placement.sharding,
        )
        recipes: dict[Hashable, Recipe] = {
            "zeros": (zeros, tuple),
            "fill": (_fill_slot, lambda: (shapes.slots, jax.ShapeDtypeStruct((), np.int32), row)),
            **reading_recipes(model),
            **{name: recipe for mover in self._movers for name, recipe in mover.recipes().items()},
            **(self._encoder.recipes() if self._encoder else {}),
            **{
                bucket: (step, functools.partial(step_signature, config, model, shapes, bucket))
                for bucket in self._buckets
            },
        }
        self.programs = Programs(recipes, placement.sharding, progress=config.progress)

    @property
    def compilations(self) -> int:
        return self.programs.count

    def compile(self) -> None:
        self.programs.prepare()

    def allocate(self) -> DeviceState:
        """The caches, which are made on first use and after a failure."""
        if self._state is None:
            with self._placement.allocating("the page pool", "lower num_pages or cache_bytes"):
                self._state, self._tenants = jax.block_until_ready(self.programs["zeros"]()), {}
        return self._state

    def run(
        self, plan: Plan, guides: Mapping[int, Guide] = {}, drafts: Mapping[int, Sequence[int]] = {}
    ) -> list[Output]:
        """One output for each span. If it raises, the caches' contents are lost: call `drop_caches`.

        `guides` and `drafts` go by the request's id.
        """
        self._prepare(plan)
        if not plan.spans:
            return []
        masks = {key: guide.masks(drafts.get(key, ())) for key, guide in guides.items()}
        drafts = {key: own[: len(masks[key]) - 1] if key in masks else own for key, own in drafts.items()}
        if checks := any(map(len, drafts.values())):
            spans = [_with_drafts(span, drafts.get(span.state.id, ())) for span in plan.spans]
        else:
            spans = [span._replace(samples=plan.trips) if span.samples > plan.trips else span for span in plan.spans]

        bucket = bucket_for(self._buckets, spans, checks=checks)
        if len(spans) == 1 and (only := spans[0].state).length + 1 < only.limit:
            # Its decode too, or that would stall a stream after one token, and draw a bar over the text.
            self.programs.prepare(dict.fromkeys([bucket, self._buckets[0]]))
        batch = pack(self.config, self._shape, bucket, spans, self._masks(bucket, spans, masks))
        self._state, (samples, counts, finite), logits, hidden = self.programs[bucket](
            self._weights, self._state, batch
        )
        fields = jax.device_get((samples.token, samples.logprob, counts, finite))
        tokens, logprobs, counts, finite = (field.T.tolist() for field in fields)
        readouts, outputs = read(self.programs, self._weights, spans, hidden, self.ids), []
        for row, (span, count) in enumerate(zip(spans, counts, strict=False)):
            params = span.state.request.params
            output = Output(tokens[row][:count], logprobs[row][:count], finite[row], drafted=checks * (span.length - 1))
            if params.top_logprobs:
                top = (np.asarray(field)[:count, row] for field in (samples.top_tokens, samples.top_logprobs))
                output = output._replace(top=tops(next(top), next(top), params.top_logprobs))
            if params.return_logits and count:
                output = output._replace(logits=np.asarray(logits)[row].copy())
            if row in readouts and finite[row]:
                # The step saw only the hidden states, and the head may yet overflow.
                output = output._replace(readout=readouts[row]) if readouts[row].valid else Output(finite=False)
            outputs.append(output)
        return outputs

    def ids(self, tokens: Tokens) -> Tokens:
        """With the placeholder in place of an image's names."""
        vision = self._shape.vision
        return tokens if vision is None else np.where(tokens < 0, vision.image_token, tokens).astype(np.int32)

    def vacate(self, slot: int) -> None:
        """For a request that gained tokens which no step here sampled from. Its slot is then filled anew."""
        self._tenants.pop(slot, None)

    def drop_caches(self) -> None:
        delete(self._state)
        self._state = None

    def close(self) -> None:
        """Frees the device's memory now, whoever still refers to the engine."""
        self.drop_caches()
        delete((self._weights, self._unused_masks))
        self.programs.close()
        for mover in self._movers:
            mover.close()

    def _prepare(self, plan: Plan) -> None:
        """All that comes before the step: moves, the encoder, and the slots of new requests."""
        (*pages,), slots = self.allocate()
        for number, mover in enumerate(self._movers if plan.moves else ()):
            pages[number] = mover.run(self.programs, pages[number], [m for m in plan.moves if m.pool == number])
        if work := [each for span in plan.spans for each in span.encodes]:
            assert self._encoder is not None
            pages[-1] = self._encoder.run(self.programs, self._weights, pages[-1], work)
        for span in plan.spans:
            slots = self._move_in(slots, span.state)
        self._state = DeviceState(tuple(pages), slots)

    def _move_in(self, slots: Slots, state: RequestState) -> Slots:
        """Fills a request's slot once for each stay in it. The step keeps the history from there on."""
        stay = state.id, state.history.preemptions
        if not needs_slot(state.request) or self._tenants.get(state.slot) == stay:
            return slots
        self._tenants[state.slot] = stay
        contents = slot_contents(state.request, self.ids(state.tokens), slots)
        return self.programs["fill"](slots, np.int32(state.slot), contents)

    def _masks(self, bucket: Bucket, spans: Sequence[Span], masks: Mapping[int, Masks]) -> Masks | jax.Array:
        """A row for each token that is sampled from. With no grammar in the step, nothing is sent."""
        shape = batch_shapes(self.config, self._shape, bucket).masks.shape
        if not masks:
            if shape not in self._unused_masks:
                self._unused_masks[shape] = jax.device_put(
                    np.full(shape, 2**32 - 1, np.uint32), self._placement.sharding
                )
            return self._unused_masks[shape]
        whole, start = np.full(shape, 2**32 - 1, np.uint32), 0
        for span in spans:
            rows = span.length if bucket.checks else 1
            if span.state.id in masks:
                whole[start : start + rows] = masks[span.state.id]
            start += rows
        return whole


def _with_drafts(span: Span, drafts: Sequence[int]) -> Span:
    tokens = frozen_ints(span.state.tokens, drafts, dtype=span.state.tokens.dtype) if drafts else span.state.tokens
    return span._replace(state=span.state._replace(tokens=tokens), length=1 + len(drafts), samples=1 + len(drafts))
