"""The model runner: it owns the KV cache on the devices, and runs a plan for each replica."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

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
from mirjax.runtime.hook_inputs import StepHooks, Work, work_in
from mirjax.runtime.hooks import hook_weights
from mirjax.runtime.host_memory import Promise
from mirjax.runtime.input_batch import Flagged, InputBatch
from mirjax.runtime.lora_bank import Loads, LoraBank
from mirjax.runtime.lora_layout import LoraLayout
from mirjax.runtime.masks import Guide, MaskPacker, Masks
from mirjax.runtime.mesh import BY_REPLICA
from mirjax.runtime.output import Outputs, Started
from mirjax.runtime.page_copy import Mover
from mirjax.runtime.programs import ProgramSpec
from mirjax.runtime.prompt_logprobs import reading_programs
from mirjax.runtime.resident import Resident, Weights
from mirjax.runtime.routes import Found, read_routes, routes_programs
from mirjax.runtime.step import AuxOutputs, DeviceState, StepOutputs, step_program
from mirjax.sampling import Slots, slot_contents
from mirjax.scheduler import Plan, RequestState, Spans
from mirjax.types.request import Request, Tokens
from mirjax_kernels.native.zeros import lazy_zeros

# Draft tokens, by the request's id.
Drafts = Mapping[int, Sequence[int]]
# Waits until a step has been handed to the devices, and gives its arrays there.
Launched = Callable[[], tuple[StepOutputs, AuxOutputs]]


class Variant(NamedTuple):
    """What a step needs beyond the ordinary program: hooks, rules and adapters."""

    hooks: StepHooks | None = None
    rules: bool = False
    lora: bool = False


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
        self._promise: Promise | None = None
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
        stores = zip(config.stores, shapes.pages, strict=True)
        self.movers = tuple(Mover(pool, pages, placement) for (_, pool), pages in stores)
        self._last_pool = len(config.pools) - 1
        self._encoder = (
            Encoder(config, model, placement, shapes.pages[self._last_pool], most_rows) if most_rows else None
        )
        self.loras = LoraBank(LoraLayout.of(config, model), placement)
        self._expects_loras = False
        self._hook_weights = hook_weights(config.hooks, placement)
        row = jax.tree.map(lambda whole: jax.ShapeDtypeStruct((1, whole.shape[1]), whole.dtype), shapes.slots)
        one = jax.ShapeDtypeStruct((1,), np.int32)
        self._no_tenant = jax.tree.map(lambda each: np.full(each.shape, -1).astype(each.dtype), (one, row))
        lazy = bool(placement.native)
        program_specs: dict[Hashable, ProgramSpec] = {
            "zeros": ProgramSpec(
                _zeros, lambda: (shapes, lazy, placement.spread(one)), DeviceState.specs(config), static=2
            ),
            "fill": ProgramSpec(_fill_slot, lambda: placement.spread((shapes.slots, one, row)), donated=0),
            **reading_programs(config, model, placement),
            **{name: program_spec for mover in self.movers for name, program_spec in mover.program_specs().items()},
            **(self._encoder.program_specs() if self._encoder else {}),
            **(routes_programs(shapes.pages[-1], placement) if config.routes else {}),
            **{bucket: step_program(config, model, placement, shapes, bucket) for bucket in self._buckets + resamplers},
        }
        super().__init__(weights, placement, program_specs, config)
        if config.max_loras is not None:
            self.expect_loras()

    def allocate(self) -> DeviceState:
        """`caches`, with all their memory taken now. A CPU would otherwise map each part when a step first uses it."""
        state = self.caches()
        if self._promise is not None:
            self._promise.fulfil()
        return state

    def caches(self) -> DeviceState:
        """The caches after the steps that were started. They are made on first use and after a failure."""
        self.allocate_loras()
        return self._made_state()

    def expect_loras(self) -> None:
        """From now on the adapters have their memory, and their programs are among those that a warm-up compiles."""
        if not self._expects_loras:
            self._expects_loras = True
            for name, program_spec in self.loras.program_specs().items():
                self.programs.add(name, program_spec)
            for bucket in self._buckets:
                self._variant(bucket, Variant(lora=True))

    def allocate_loras(self) -> None:
        self._dispatcher.drain()
        if self._expects_loras:
            self.loras.load(self.programs)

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
        variant = self._needs(spans, flagged)
        bucket = self._compile(bucket_for(self._buckets, spans, checks=checks), spans, variant)
        loads, lora_slots = self._assign_loras(spans, flagged)
        batch = self._pack(bucket, spans, guesses, masks, variant.hooks, lora_slots)
        launched = self._dispatcher.submit(functools.partial(self._launch, plans, flagged, loads, bucket, batch))
        if late and guides:
            launched = self._sample_under_grammars(bucket, batch, spans, guides, launched)
        activations = None
        if variant.hooks and bucket.hooks and bucket.hooks.keeps:
            activations = functools.partial(variant.hooks.read, bucket.hooks)
        sent = Sent(spans, [rows.details for rows in flagged], activations, checks, self._read_routes(spans, flagged))
        # A grammar's next mask needs these tokens on the host.
        return Started(lambda: fetch_outputs(self.config, self, sent, *launched(), self.ids), leads=not guides)

    def compile_for(self, request: Request) -> None:
        """Compiles the steps that have as many hooks as the request, and that apply its rules and adapter."""
        length, rules, lora = len(request.prompt), request.params.has_rules, request.lora is not None
        # Its prompt and its output may need different hooks.
        stages = [
            self._hooks([Work.of(request, positions)]) for positions in (range(length), range(length, length + 1))
        ]
        variants = [self._variant(bucket, Variant(hooks, rules, lora)) for hooks in stages for bucket in self._buckets]
        resamplers = [self._resampler(bucket) for bucket in variants if self._masks_late and not bucket.checks]
        self.programs.prepare(dict.fromkeys(variants + resamplers))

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

    def replace_store(self, number: int, arrays: Any) -> None:
        state = self.caches()
        self._state = state._replace(pages=(*state.pages[:number], arrays, *state.pages[number + 1 :]))

    def drop_caches(self) -> None:
        self._dispatcher.drain()
        self.programs.stop_background()  # The caller may be about to lend the memory out.
        delete(self._state)
        self._state = self._promise = None
        self.loras.drop()

    def close(self) -> None:
        super().close()
        self._hook_weights = {}
        self._masks.close()
        for mover in self.movers:
            mover.close()

    def _made_state(self) -> DeviceState:
        if self._state is None:
            fix = "lower num_pages or cache_bytes, or gpu_memory_utilization if another program shares the device"
            with self.placement.allocating("the page pool", fix):
                state = self.programs.run("zeros", np.zeros(self.placement.split.replicas, np.int32))
                self._state = jax.block_until_ready(state)
                self._promise = Promise(state) if self.placement.native else None
                self._tenants.fill(-1)
        return self._state

    def _needs(self, spans: Sequence[Spans], flagged: Sequence[Flagged]) -> Variant:
        hooks = self._hooks(work_in(spans, [rows.hooks for rows in flagged]))
        rules = self.applies_rules and any(rows.rules for rows in flagged)
        return Variant(hooks, rules, any(rows.lora for rows in flagged))

    def _hooks(self, work: Iterable[Work]) -> StepHooks | None:
        """None if the step has nothing to do at the model's sites."""
        if not (with_hooks := [one for one in work if one.request.uses_hooks]):
            return None
        return StepHooks(with_hooks, len(self._shape.layers), self._shape.width) or None

    def _assign_loras(self, spans: Sequence[Spans], flagged: Sequence[Flagged]) -> tuple[Loads, list[dict[int, int]]]:
        """The adapters to load before the step, and for each replica the slot of every row's adapter."""
        pairs = zip(spans, flagged, strict=True)
        by_row = [{row: replica.rows.records[row].request.lora for row in rows.lora} for replica, rows in pairs]
        loads = self.loras.assign(lora for replica in by_row for lora in replica.values())
        return loads, [{row: self.loras.slot_of(lora) for row, lora in replica.items()} for replica in by_row]

    def _read_routes(self, spans: Sequence[Spans], flagged: Sequence[Flagged]) -> Callable[[], Found] | None:
        """Must follow the step at once, since the next may give its pages to other requests."""
        if self.config.routes is None or not any(rows := [replica.routes for replica in flagged]):
            return None
        chosen = self.config.routes.chosen
        reading = self._dispatcher.submit(
            lambda: read_routes(self.programs, self.placement, self._made_state().pages[-1], chosen, spans, rows)
        )
        return lambda: reading()()

    def _compile(self, bucket: Bucket, spans: Sequence[Spans], variant: Variant) -> Bucket:
        """Compiles and returns the variant that this step needs, and gets ready those that are likely to follow it."""
        needed, requests = [self._variant(bucket, variant)], sum(map(len, spans))
        if requests == 1 and (only := max(spans, key=len).rows).length[0] + 1 < only.limit[0]:
            # Compile the decode program now, so that streaming does not pause after the first token.
            hooks = self._hooks([Work.of(only.records[0].request, range(only.length[0], only.length[0] + 1))])
            needed.append(self._variant(self._buckets[0], variant._replace(hooks=hooks)))
        self.programs.prepare(dict.fromkeys(needed))
        # A CPU needs its cores for the steps, and a lone request has no use for larger buckets.
        if self.config.platform != "cpu" and requests > 1 and bucket in self._decodes and not variant.hooks:
            index = self._decodes.index(bucket)
            likely = [*reversed(self._decodes[:index]), *self._decodes[index:]]
            self.programs.prepare_in_background([self._variant(other, variant) for other in likely])
        return needed[0]

    def _variant(self, bucket: Bucket, variant: Variant) -> Bucket:
        """The bucket with hooks, rules or adapters, whose program is compiled only once a request asks for it."""
        hooks, rules, lora = variant
        if hooks:
            bucket = bucket._replace(hooks=hooks.layout(bucket.tokens, bucket.rows))
        if hooks or rules or lora:
            bucket = self._add_program(bucket._replace(rules=bucket.rules or rules, lora=bucket.lora or lora))
        return bucket

    def _resampler(self, bucket: Bucket) -> Bucket:
        return self._add_program(bucket._replace(hooks=None, lora=False, resample=True))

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
        hooks: StepHooks | None,
        lora_slots: Sequence[Mapping[int, int]],
    ) -> Batch:
        shapes, join = self._batch_shapes(bucket), self.placement.join
        by_replica = zip(self._inputs, spans, guesses, lora_slots, strict=True)
        words = join([inputs.pack(shapes, replica, drafts, slots) for inputs, replica, drafts, slots in by_replica])
        if self._dispatcher.threaded:
            # Sent now, so that the thread has only the call left to make when the step before ends.
            words = jax.device_put(words, self.placement.sharding.update(spec=BY_REPLICA))
        allowed = self._masks.pack(shapes.masks, spans, masks, checks=bucket.checks)
        if hooks is None or bucket.hooks is None:
            return Batch(words, allowed, None, shapes.sections)
        inputs = join([hooks.pack(bucket.hooks, bucket.rows, replica) for replica in range(len(spans))])
        weights = tuple(self._hook_weights[kind.key] for kind, _ in bucket.hooks.calls)
        return Batch(words, allowed, inputs, shapes.sections, weights)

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
            masked = dataclasses.replace(batch, masks=allowed, hooks=None, hook_weights=())
            self._state, sampled = self.programs.run(resampler, self._state, masked, unmasked, aux.logits)
            return sampled, aux

        return self._dispatcher.submit(resample)

    def _only_prepare(self, plans: Sequence[Plan]) -> list[Outputs]:
        self._prepare(plans, ())
        return [Outputs.unsampled() for _ in plans]

    def _launch(
        self, plans: Sequence[Plan], flagged: Sequence[Flagged], loads: Loads, bucket: Bucket, batch: Batch
    ) -> tuple[StepOutputs, AuxOutputs]:
        self._prepare(plans, flagged)
        weights = self.weights.arrays + (self.loras.load(self.programs, loads) if bucket.lora else ())
        with TraceAnnotation("dispatch"):
            self._state, sampled, aux = self.programs.run(bucket, weights, self._state, batch)
        return sampled, aux

    @functools.partial(annotate_function, name="prepare")
    def _prepare(self, plans: Sequence[Plan], flagged: Sequence[Flagged]) -> None:
        """All that comes before the step: page copies, the encoder, and the device's slots for new requests."""
        (*pages,), slots, latest = self._made_state()
        for store, (pool, _) in enumerate(self.config.stores):
            if any(moves := [[move for move in plan.moves if move.pool == pool] for plan in plans]):
                pages[store] = self.movers[store].run(self.programs, pages[store], moves)
        if any(work := [list(itertools.chain(*plan.spans.encodes.values())) for plan in plans]):
            assert self._encoder is not None
            pages[self._last_pool] = self._encoder.run(self.programs, self.weights.arrays, pages[self._last_pool], work)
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


def _zeros(shapes: DeviceState, lazy: bool, anchor: Array) -> DeviceState:
    """`anchor` only tells the compiler which devices they are for."""
    return jax.tree.map(lazy_zeros if lazy else jnp.zeros_like, shapes)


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
