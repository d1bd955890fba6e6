"""The model runner: it owns the KV cache on the devices, and runs a plan for each replica."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.profiler import TraceAnnotation, annotate_function
from jaxtyping import Array, Int

from mirjax.config import ResolvedConfig
from mirjax.runtime.batch import Batch, Bucket, batch_shapes, bucket_for, buckets
from mirjax.runtime.device import Placement, delete
from mirjax.runtime.dispatch import Dispatcher
from mirjax.runtime.encoder import Encoder
from mirjax.runtime.fetch import Sent, fetch_outputs
from mirjax.runtime.hooks import Layers
from mirjax.runtime.input_batch import Flagged, InputBatch
from mirjax.runtime.masks import Guide, MaskPacker, Masks
from mirjax.runtime.mesh import BY_REPLICA
from mirjax.runtime.output import Outputs, Started
from mirjax.runtime.page_copy import Mover
from mirjax.runtime.programs import ProgramSpec
from mirjax.runtime.prompt_logprobs import reading_programs
from mirjax.runtime.resident import Resident, Weights
from mirjax.runtime.step import AuxOutputs, DeviceState, StepOutputs, step_program
from mirjax.sampling import Slots, slot_contents
from mirjax.scheduler import Plan, RequestState, Spans
from mirjax.types.request import Request, Tokens

# Draft tokens, by the request's id.
Drafts = Mapping[int, Sequence[int]]
# Waits until a step has been handed to the devices, and gives its arrays there.
Launched = Callable[[], tuple[StepOutputs, AuxOutputs]]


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
        self._inputs = [InputBatch(config) for _ in range(placement.split.replicas)]
        self._batch_shapes = functools.cache(functools.partial(batch_shapes, config, model.config))
        self._masks = MaskPacker(placement)
        # Whose history each slot on the device holds: a request's id, and its preemptions when it moved in.
        self._tenants = np.full((placement.split.replicas, 2, config.max_num_seqs), -1)
        # A CPU has no idle core to compute masks on, and a user's processor or exact repeats allow no second sampling.
        self._masks_late = config.overlap and config.platform != "cpu"
        self._masks_late &= config.logits_processor is None and not config.deterministic
        resamplers = [
            bucket._replace(resample=True) for bucket in self._buckets if self._masks_late and not bucket.checks
        ]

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
            **{bucket: step_program(config, model, placement, shapes, bucket) for bucket in self._buckets + resamplers},
        }
        super().__init__(weights, placement, program_specs, progress=config.progress)

    def allocate(self) -> DeviceState:
        """The caches, which are made on first use and after a failure."""
        self._dispatcher.drain()
        return self._caches()

    def run(
        self, plans: Sequence[Plan], guides: Mapping[int, Guide] = {}, drafts: Mapping[int, Sequence[int]] = {}
    ) -> list[Outputs]:
        """Runs a step, and gives each replica's outputs. If it raises, the KV cache is lost: call `drop_caches`.

        `guides` go by the request's id.
        """
        return self.start(plans, guides, drafts).outputs()

    def start(
        self, plans: Sequence[Plan], guides: Mapping[int, Guide] = {}, drafts: Mapping[int, Sequence[int]] = {}
    ) -> Started:
        """`run`, with no wait for the device."""
        if not any(plan.spans for plan in plans):
            return Started(self._dispatcher.submit(functools.partial(self._only_prepare, plans)))
        late = self._masks_late and not any(map(len, drafts.values()))
        masks = {} if late else {key: guide.masks(drafts.get(key, ())) for key, guide in guides.items()}
        # A grammar cuts a request's drafts at the first that it does not allow.
        drafts = {key: tokens[: len(masks[key]) - 1] if key in masks else tokens for key, tokens in drafts.items()}
        checks = any(map(len, drafts.values()))
        spans, guesses = zip(*(_with_drafts(plan, drafts, checks=checks) for plan in plans), strict=True)

        flagged = [inputs.update(replica) for inputs, replica in zip(self._inputs, spans, strict=True)]
        layers, rules = self._needs(spans, flagged)
        bucket = self._compile(bucket_for(self._buckets, spans, checks=checks), spans, layers, rules)
        batch = self._pack(bucket, spans, guesses, masks, layers)
        launched = self._dispatcher.submit(functools.partial(self._launch, plans, flagged, bucket, batch))
        if late and guides:
            launched = self._sample_under_grammars(bucket, batch, spans, guides, launched)
        sent = Sent(spans, [rows.details for rows in flagged], layers, checks)
        # A grammar's next mask needs these tokens on the host.
        return Started(lambda: fetch_outputs(self.config, self, sent, *launched(), self.ids), leads=not guides)

    def compile_for(self, request: Request) -> None:
        """Compiles the steps that steer and record as many layers as it does, and that apply its rules."""
        layers, rules = Layers.of([request]), request.params.has_rules
        variants = [self._variant(bucket, layers, rules) for bucket in self._buckets]
        resamplers = [self._resampler(bucket) for bucket in variants if self._masks_late and not bucket.checks]
        self.programs.prepare(variants + resamplers)

    def ids(self, tokens: Tokens) -> Tokens:
        """With the placeholder in place of an image's names."""
        vision = self._shape.vision
        return tokens if vision is None else np.where(tokens < 0, vision.image_token, tokens).astype(np.int32)

    def vacate(self, replica: int, slot: int) -> None:
        """For a request that gained tokens which no step here sampled from. Its slot is then filled anew."""
        self._dispatcher.drain()
        self._tenants[replica, :, slot] = -1

    def swap(self, weights: Weights) -> None:
        """Every request is then admitted again, perhaps to a slot that it had before and has not kept up."""
        self._dispatcher.drain()
        super().swap(weights)
        self._tenants.fill(-1)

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
        self._masks.close()
        for mover in self.movers:
            mover.close()

    def _caches(self) -> DeviceState:
        if self._state is None:
            fix = "lower num_pages or cache_bytes, or gpu_memory_utilization if another program shares the device"
            with self.placement.allocating("the page pool", fix):
                state = self.programs.run("zeros", np.zeros(self.placement.split.replicas, np.int32))
                self._state = jax.block_until_ready(state)
                self._tenants.fill(-1)
        return self._state

    def _needs(self, spans: Sequence[Spans], flagged: Sequence[Flagged]) -> tuple[Layers, bool]:
        """The layers that the step's requests steer or record, and whether any of them has rules."""
        pairs = zip(spans, flagged, strict=True)
        layers = Layers.of([replica.rows.records[row].request for replica, rows in pairs for row in rows.hooks])
        return layers, self.applies_rules and any(rows.rules for rows in flagged)

    def _compile(self, bucket: Bucket, spans: Sequence[Spans], layers: Layers, rules: bool) -> Bucket:
        """Compiles and returns the variant that this step needs, and gets ready those that are likely to follow it."""
        needed, requests = [self._variant(bucket, layers, rules)], sum(map(len, spans))
        if requests == 1 and (only := max(spans, key=len).rows).length[0] + 1 < only.limit[0]:
            # Compile the decode program now, so that streaming does not pause after the first token.
            needed.append(self._variant(self._buckets[0], layers, rules))
        self.programs.prepare(dict.fromkeys(needed))
        # A CPU needs its cores for the steps, and a lone request has no use for larger buckets.
        if self.config.platform != "cpu" and requests > 1 and bucket in self._decodes and not any(layers):
            index = self._decodes.index(bucket)
            likely = [*reversed(self._decodes[:index]), *self._decodes[index:]]
            self.programs.prepare_in_background([self._variant(other, layers, rules) for other in likely])
        return needed[0]

    def _variant(self, bucket: Bucket, layers: Layers, rules: bool) -> Bucket:
        """The bucket with hooks or rules, whose program is compiled only once a request asks for it."""
        if any(layers):
            bucket = bucket._replace(probes=layers.sizes(len(self._shape.layers)))
        if any(layers) or rules:
            bucket = self._add_program(bucket._replace(rules=bucket.rules or rules))
        return bucket

    def _resampler(self, bucket: Bucket) -> Bucket:
        return self._add_program(bucket._replace(probes=(0, 0), resample=True))

    def _add_program(self, bucket: Bucket) -> Bucket:
        model: Any = self.weights.model
        self.programs.add(bucket, step_program(self.config, model, self.placement, self._blocks, bucket))
        return bucket

    @functools.partial(annotate_function, name="pack")
    def _pack(
        self,
        bucket: Bucket,
        spans: Sequence[Spans],
        guesses: Sequence[Mapping[int, Sequence[int]]],
        masks: Mapping[int, Masks],
        layers: Layers,
    ) -> Batch:
        shapes, join = self._batch_shapes(bucket), self.placement.join
        by_replica = zip(self._inputs, spans, guesses, strict=True)
        words = join([inputs.pack(shapes, replica, drafts) for inputs, replica, drafts in by_replica])
        if self._dispatcher.threaded:
            # Sent now, so that the thread has only the call left to make when the step before ends.
            words = jax.device_put(words, self.placement.sharding.update(spec=BY_REPLICA))
        hooks = shapes.taps and join([shapes.taps.pack(layers, replica) for replica in spans])
        return Batch(words, self._masks.pack(shapes.masks, spans, masks, checks=bucket.checks), hooks, shapes.sections)

    def _sample_under_grammars(
        self, bucket: Bucket, batch: Batch, spans: Sequence[Spans], guides: Mapping[int, Guide], launched: Launched
    ) -> Launched:
        """Computes the grammars' masks while the step runs without them, and then samples its logits again."""
        self.programs.prepare([resampler := self._resampler(bucket)])
        with TraceAnnotation("masks"):
            masks = {key: guide.masks() for key, guide in guides.items()}
            allowed = self._masks.pack(self._batch_shapes(bucket).masks, spans, masks, checks=False)

        def resample() -> tuple[StepOutputs, AuxOutputs]:
            unmasked, aux = launched()
            masked = dataclasses.replace(batch, masks=allowed, taps=None)
            self._state, sampled = self.programs.run(resampler, self._state, masked, unmasked, aux.logits)
            return sampled, aux

        return self._dispatcher.submit(resample)

    def _only_prepare(self, plans: Sequence[Plan]) -> list[Outputs]:
        self._prepare(plans, ())
        return [Outputs.unsampled() for _ in plans]

    def _launch(
        self, plans: Sequence[Plan], flagged: Sequence[Flagged], bucket: Bucket, batch: Batch
    ) -> tuple[StepOutputs, AuxOutputs]:
        self._prepare(plans, flagged)
        with TraceAnnotation("dispatch"):
            self._state, sampled, aux = self.programs.run(bucket, self.weights.arrays, self._state, batch)
        return sampled, aux

    @functools.partial(annotate_function, name="prepare")
    def _prepare(self, plans: Sequence[Plan], flagged: Sequence[Flagged]) -> None:
        """All that comes before the step: page copies, the encoder, and the device's slots for new requests."""
        (*pages,), slots, latest = self._caches()
        for number in sorted({move.pool for plan in plans for move in plan.moves}):
            moves = [[move for move in plan.moves if move.pool == number] for plan in plans]
            pages[number] = self.movers[number].run(self.programs, pages[number], moves)
        if any(work := [list(itertools.chain(*plan.spans.encodes.values())) for plan in plans]):
            assert self._encoder is not None
            pages[-1] = self._encoder.run(self.programs, self.weights.arrays, pages[-1], work)
        new = (self._move_in(replica, plans[replica].spans, rows.history) for replica, rows in enumerate(flagged))
        for states in itertools.zip_longest(*new):
            contents = self.placement.join([self._tenant(state, slots) for state in states])
            slots = self.programs.run("fill", slots, *contents)
        self._state = DeviceState(tuple(pages), slots, latest)

    def _move_in(self, replica: int, spans: Spans, rows: Sequence[int]) -> list[RequestState]:
        """The requests among these rows whose slot must be filled. The step keeps their history from there on."""
        if not rows:
            return []
        slots, stays = spans.slots[rows], np.stack([spans.rows.request_id[rows], spans.rows.preemptions[rows]])
        new = (self._tenants[replica][:, slots] != stays).any(0)
        self._tenants[replica][:, slots] = stays
        return list(map(spans.rows.read, itertools.compress(rows, new)))

    def _tenant(self, state: RequestState | None, slots: Slots) -> tuple[np.ndarray, Slots]:
        if state is None:
            return self._no_tenant
        contents = slot_contents(state.request, self.ids(state.tokens), slots, self.config.max_model_len)
        return np.array([state.slot], np.int32), contents


def _zeros(shapes: DeviceState, anchor: Array) -> DeviceState:
    """`anchor` only tells the compiler which devices they are for."""
    return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), shapes)


def _fill_slot(slots: Slots, slot: Int[Array, " 1"], contents: Slots) -> Slots:
    """A negative slot is none."""
    index = jnp.maximum(slot[0], 0)

    def chosen(whole: Array, new: Array) -> Array:
        return jnp.where(slot < 0, lax.dynamic_slice_in_dim(whole, index, 1), new)

    return slots.fill(index, jax.tree.map(chosen, slots, contents))


def _with_drafts(plan: Plan, drafts: Drafts, *, checks: bool) -> tuple[Spans, dict[int, Sequence[int]]]:
    """The spans as the step runs them, and their drafts by row. A step either checks drafts or takes its trips."""
    spans = plan.spans
    if not checks:
        if np.count_nonzero(spans.samples > plan.trips):
            spans = dataclasses.replace(spans, samples=np.minimum(spans.samples, plan.trips))
        return spans, {}
    guesses = [drafts.get(request_id, ()) for request_id in spans.rows.request_id.tolist()]
    lengths = np.array([1 + len(tokens) for tokens in guesses], np.int64)
    return dataclasses.replace(spans, lengths=lengths, samples=lengths), dict(enumerate(guesses))
