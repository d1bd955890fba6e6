"""Owns the arrays on the devices, and runs a plan for each replica."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.profiler import TraceAnnotation, annotate_function
from jaxtyping import Array, Int, UInt32

from mirjax.config import ResolvedConfig
from mirjax.runtime.batch import Batch, Bucket, Packer, batch_shapes, bucket_for, buckets
from mirjax.runtime.device import Placement, delete
from mirjax.runtime.dispatch import Dispatcher
from mirjax.runtime.encoder import Encoder
from mirjax.runtime.hooks import Layers, states_of
from mirjax.runtime.mesh import BY_REPLICA
from mirjax.runtime.output import Output, Started, tops
from mirjax.runtime.page_copy import Mover
from mirjax.runtime.programs import ProgramSpec
from mirjax.runtime.prompt_logprobs import read, reading_programs
from mirjax.runtime.resident import Resident, Weights
from mirjax.runtime.step import AuxOutputs, DeviceState, Sampled, step_program
from mirjax.sampling import Slots, needs_slot, slot_contents
from mirjax.scheduler import Plan, RequestState, Span
from mirjax.types.request import Request, Tokens, frozen_ints

Masks = UInt32[np.ndarray, "rows words"]
_ALL_BITS = 2**32 - 1


class Guide(Protocol):
    """One request's place in its grammar."""

    def masks(self, drafts: Sequence[int] = ()) -> Masks:
        """The tokens that may come next, and after each draft up to the first that may not, as bits."""


class Runner(Resident):
    """All replicas run one program, in the bucket that fits the fullest. `most_rows` is the largest encoding's.

    Attributes:
        applies_rules: Requests with bans by position or sequence get steps that apply them.
    """

    def __init__(self, config: ResolvedConfig, weights: Weights, placement: Placement, most_rows: int = 0) -> None:
        model: Any = weights.model
        self.config, self._shape, self._buckets = config, model.config, buckets(config)
        self._decodes = [bucket for bucket in self._buckets if bucket.decode or bucket.checks]
        self._state: DeviceState | None = None
        self.applies_rules = True
        # Processes wait for each other in every step, so they gain nothing from a thread.
        self._dispatcher = Dispatcher(threaded=placement.dispatch_blocks and not placement.processes[1:])
        self._packers = [Packer(config) for _ in range(placement.split.replicas)]
        self._batch_shapes = functools.cache(functools.partial(batch_shapes, config, model.config))
        self._tenants: dict[tuple[int, int], tuple[int, int]] = {}
        self._unused_masks: dict[tuple[int, ...], jax.Array] = {}

        shapes = self._blocks = DeviceState.shapes(config, model, placement.platform)
        self.movers = tuple(Mover(*pool, placement) for pool in zip(config.pools, shapes.pages, strict=True))
        self._encoder = Encoder(config, model, placement, shapes.pages[-1], most_rows) if most_rows else None
        row = jax.tree.map(lambda whole: jax.ShapeDtypeStruct((1, whole.shape[1]), whole.dtype), shapes.slots)
        one = jax.ShapeDtypeStruct((1,), np.int32)
        self._no_tenant = jax.tree.map(lambda each: np.full(each.shape, -1).astype(each.dtype), (one, row))
        program_specs: dict[Hashable, ProgramSpec] = {
            "zeros": ProgramSpec(_zeros, lambda: (shapes, placement.spread(one)), DeviceState.specs(config), static=1),
            "fill": ProgramSpec(_fill_slot, lambda: placement.spread((shapes.slots, one, row)), donated=0),
            **reading_programs(config, model, placement),
            **{name: program_spec for mover in self.movers for name, program_spec in mover.program_specs().items()},
            **(self._encoder.program_specs() if self._encoder else {}),
            **{bucket: step_program(config, model, placement, shapes, bucket) for bucket in self._buckets},
        }
        super().__init__(weights, placement, program_specs, progress=config.progress)

    def allocate(self) -> DeviceState:
        """The caches, which are made on first use and after a failure."""
        self._dispatcher.drain()
        return self._caches()

    def run(
        self, plans: Sequence[Plan], guides: Mapping[int, Guide] = {}, drafts: Mapping[int, Sequence[int]] = {}
    ) -> list[list[Output]]:
        """One output for each span. If it raises, the caches' contents are lost: call `drop_caches`.

        `guides` and `drafts` go by the request's id.
        """
        return self.start(plans, guides, drafts).outputs()

    def start(
        self, plans: Sequence[Plan], guides: Mapping[int, Guide] = {}, drafts: Mapping[int, Sequence[int]] = {}
    ) -> Started:
        """`run`, with no wait for the device."""
        if not any(plan.spans for plan in plans):
            return Started(self._dispatcher.submit(functools.partial(self._only_prepare, plans)))
        masks = {key: guide.masks(drafts.get(key, ())) for key, guide in guides.items()}
        drafts = {key: own[: len(masks[key]) - 1] if key in masks else own for key, own in drafts.items()}
        if checks := any(map(len, drafts.values())):
            spans = [[_with_drafts(s, drafts.get(s.state.id, ())) for s in plan.spans] for plan in plans]
        else:
            spans = [[s._replace(samples=p.trips) if s.samples > p.trips else s for s in p.spans] for p in plans]

        requests = [span.state.request for own in spans for span in own]
        layers, rules = Layers.of(requests), self.applies_rules and any(r.params.has_rules for r in requests)
        bucket = self._compile(bucket_for(self._buckets, spans, checks=checks), spans, layers, rules)
        with TraceAnnotation("pack"):
            shapes, join = self._batch_shapes(bucket), self.placement.join
            words = join([packer.pack(shapes, own) for packer, own in zip(self._packers, spans, strict=True)])
            taps = shapes.taps and join([shapes.taps.pack(layers, own) for own in spans])
            allowed = self._masks(shapes.masks, bucket, spans, masks)
            if self._dispatcher.threaded:
                # Sent now, so that the thread has only the call left to make when the step before ends.
                words = jax.device_put(words, self.placement.sharding.update(spec=BY_REPLICA))
            batch = dataclasses.replace(shapes, words=words, masks=allowed, taps=taps)
        launched = self._dispatcher.submit(functools.partial(self._launch, plans, bucket, batch))
        # A grammar's next mask needs these tokens on the host.
        return Started(lambda: self._outputs(spans, *launched(), layers, checks=checks), not guides)

    def compile_for(self, request: Request) -> None:
        """Compiles the steps that steer and record as many layers as it does, and that apply its rules."""
        layers, rules = Layers.of([request]), request.params.has_rules
        self.programs.prepare([self._variant(bucket, layers, rules) for bucket in self._buckets])

    def ids(self, tokens: Tokens) -> Tokens:
        """With the placeholder in place of an image's names."""
        vision = self._shape.vision
        return tokens if vision is None else np.where(tokens < 0, vision.image_token, tokens).astype(np.int32)

    def vacate(self, replica: int, slot: int) -> None:
        """For a request that gained tokens which no step here sampled from. Its slot is then filled anew."""
        self._dispatcher.drain()
        self._tenants.pop((replica, slot), None)

    def swap(self, weights: Weights) -> None:
        """Every request is then admitted again, perhaps to a slot that it had before and has not kept up."""
        self._dispatcher.drain()
        super().swap(weights)
        self._tenants = {}

    def replace_pool(self, number: int, arrays: Any) -> None:
        state = self.allocate()
        self._state = state._replace(pages=(*state.pages[:number], arrays, *state.pages[number + 1 :]))

    def drop_caches(self) -> None:
        self._dispatcher.drain()
        self.programs.stop_background()  # The caller may be about to lend the memory out.
        delete(self._state)
        self._state = None

    def close(self) -> None:
        super().close()
        delete(self._unused_masks)
        for mover in self.movers:
            mover.close()

    def _caches(self) -> DeviceState:
        if self._state is None:
            fix = "lower num_pages or cache_bytes, or gpu_memory_utilization if another program shares the device"
            with self.placement.allocating("the page pool", fix):
                state = self.programs.run("zeros", np.zeros(self.placement.split.replicas, np.int32))
                self._state, self._tenants = jax.block_until_ready(state), {}
        return self._state

    def _compile(self, bucket: Bucket, spans: Sequence[Sequence[Span]], layers: Layers, rules: bool) -> Bucket:
        """Compiles and returns the variant that this step needs, and gets ready those that are likely to follow it."""
        needed = [self._variant(bucket, layers, rules)]
        if sum(map(len, spans)) == 1 and (only := max(spans, key=len)[0].state).length + 1 < only.limit:
            # Compile the decode program now, so that streaming does not pause after the first token.
            needed.append(self._variant(self._buckets[0], layers, rules))
        self.programs.prepare(dict.fromkeys(needed))
        # A CPU needs its cores for the steps, and a lone request has no use for larger buckets.
        if self.config.platform != "cpu" and sum(map(len, spans)) > 1 and bucket in self._decodes and not any(layers):
            index = self._decodes.index(bucket)
            likely = [*reversed(self._decodes[:index]), *self._decodes[index:]]
            self.programs.prepare_in_background([self._variant(other, layers, rules) for other in likely])
        return needed[0]

    def _only_prepare(self, plans: Sequence[Plan]) -> list[list[Output]]:
        self._prepare(plans)
        return [[] for _ in plans]

    def _launch(self, plans: Sequence[Plan], bucket: Bucket, batch: Batch) -> tuple[Sampled, AuxOutputs]:
        self._prepare(plans)
        with TraceAnnotation("dispatch"):
            self._state, sampled, seen = self.programs.run(bucket, self.weights.arrays, self._state, batch)
        return sampled, seen

    def _variant(self, bucket: Bucket, layers: Layers, rules: bool) -> Bucket:
        """The bucket with probes or rules, whose program is compiled only once a request asks for it."""
        if any(layers):
            bucket = bucket._replace(probes=layers.sizes(len(self._shape.layers)))
        if any(layers) or rules:
            model: Any = self.weights.model
            bucket = bucket._replace(rules=bucket.rules or rules)
            self.programs.add(bucket, step_program(self.config, model, self.placement, self._blocks, bucket))
        return bucket

    @functools.partial(annotate_function, name="prepare")
    def _prepare(self, plans: Sequence[Plan]) -> None:
        """All that comes before the step: moves, the encoder, and the slots of new requests."""
        (*pages,), slots, latest = self._caches()
        for number in sorted({move.pool for plan in plans for move in plan.moves}):
            moves = [[move for move in plan.moves if move.pool == number] for plan in plans]
            pages[number] = self.movers[number].run(self.programs, pages[number], moves)
        if any(work := [[each for span in plan.spans for each in span.encodes] for plan in plans]):
            assert self._encoder is not None
            pages[-1] = self._encoder.run(self.programs, self.weights.arrays, pages[-1], work)
        new = ([s.state for s in plan.spans if self._moves_in(n, s.state)] for n, plan in enumerate(plans))
        for states in itertools.zip_longest(*new):
            slots = self.programs.run("fill", slots, *self.placement.join([self._tenant(own, slots) for own in states]))
        self._state = DeviceState(tuple(pages), slots, latest)

    def _moves_in(self, replica: int, state: RequestState) -> bool:
        """A request's slot is filled once for each stay in it. The step keeps the history from there on."""
        stay = state.id, state.history.preemptions
        needed = needs_slot(state.request) or self.config.logits_processor is not None
        if not needed or self._tenants.get((replica, state.slot)) == stay:
            return False
        self._tenants[replica, state.slot] = stay
        return True

    def _tenant(self, state: RequestState | None, slots: Slots) -> tuple[np.ndarray, Slots]:
        if state is None:
            return self._no_tenant
        contents = slot_contents(state.request, self.ids(state.tokens), slots, self.config.max_model_len)
        return np.array([state.slot], np.int32), contents

    def _masks(self, like: Any, bucket: Bucket, spans: Sequence[Sequence[Span]], masks: Mapping[int, Masks]) -> Any:
        """A row for each token that is sampled from. With no grammar in the step, nothing is sent."""
        if not masks:
            if like.shape not in self._unused_masks:
                block = np.full(like.shape, _ALL_BITS, np.uint32)
                self._unused_masks[like.shape] = self.placement.assemble(self.placement.spread(like), lambda _: block)
            return self._unused_masks[like.shape]
        blocks = np.full((len(spans), *like.shape), _ALL_BITS, np.uint32)
        for block, own in zip(blocks, spans, strict=True):
            start = 0
            for span in own:
                rows = span.length if bucket.checks else 1
                if span.state.id in masks:
                    block[start : start + rows] = masks[span.state.id]
                start += rows
        return blocks.reshape(-1, like.shape[1])

    def _outputs(
        self, spans: Sequence[Sequence[Span]], sampled: Sampled, seen: AuxOutputs, layers: Layers, *, checks: bool
    ) -> list[list[Output]]:
        """The large arrays come to the host only if a request asks for them."""
        fetch, samples = self.placement.fetch, sampled.samples
        with TraceAnnotation("device"):
            fields = fetch((samples.token, samples.logprob, sampled.length, sampled.finite))
        asked = [span.state.request.params for own in spans for span in own]
        top = fetch((samples.top_tokens, samples.top_logprobs)) if any(each.top_logprobs for each in asked) else ()
        rows = fetch(seen.logits) if any(each.return_logits for each in asked) else ()
        states = fetch(seen.states) if layers.recorded else ()
        readouts, outputs = read(self.config, self, spans, seen.hidden, self.ids), [list[Output]() for _ in spans]
        for replica, own in enumerate(spans):
            tokens, logprobs, counts, finite = (field[replica].T.tolist() for field in fields)
            starts = itertools.accumulate((span.length for span in own), initial=0)
            for row, (span, count, start) in enumerate(zip(own, counts, starts, strict=False)):
                params, drafted = span.state.request.params, checks * (span.length - 1)
                output = Output(tokens[row][:count], logprobs[row][:count], finite[row], drafted=drafted)
                if params.top_logprobs:
                    likeliest = (field[replica, :count, row] for field in top)
                    output = output._replace(top=tops(next(likeliest), next(likeliest), params.top_logprobs))
                if params.return_logits and count:
                    output = output._replace(logits=rows[replica][row].copy())
                if span.state.request.recorded and finite[row]:
                    output = output._replace(states=states_of(span, start, layers, states[replica]))
                if (readout := readouts.get(span.state.id)) is not None and finite[row]:
                    # The step saw only the hidden states, and the head may yet overflow.
                    output = output._replace(readout=readout) if readout.valid else Output(finite=False)
                outputs[replica].append(output)
        return outputs


def _zeros(shapes: DeviceState, anchor: Array) -> DeviceState:
    """`anchor` only tells the compiler which devices they are for."""
    return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), shapes)


def _fill_slot(slots: Slots, slot: Int[Array, " 1"], contents: Slots) -> Slots:
    """A negative slot is none."""
    index = jnp.maximum(slot[0], 0)

    def chosen(whole: Array, new: Array) -> Array:
        return jnp.where(slot < 0, lax.dynamic_slice_in_dim(whole, index, 1), new)

    return slots.fill(index, jax.tree.map(chosen, slots, contents))


def _with_drafts(span: Span, drafts: Sequence[int]) -> Span:
    tokens = frozen_ints(span.state.tokens, drafts, dtype=span.state.tokens.dtype) if drafts else span.state.tokens
    return span._replace(state=span.state._replace(tokens=tokens), length=1 + len(drafts), samples=1 + len(drafts))
