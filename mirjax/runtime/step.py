"""The device step: one pure function from the weights, the device's state and a batch to new tokens.

It is a loop of three stages: the model's forward pass, sampling, and advancing each row by its new token.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int, UInt32

from mirjax.config import ResolvedConfig
from mirjax.config.parallel import REPLICA_AXES
from mirjax.kv_cache.pool_spec import PoolSpec, kernel_batches
from mirjax.kv_cache.specs import RoutesSpec
from mirjax.models import Generator
from mirjax.models.hooks.routing import Routing, experts_in
from mirjax.models.hooks.sites import FINAL_NORM, Hook, Sites
from mirjax.models.layers.core import Hidden
from mirjax.models.layers.rope import takes_short_rope
from mirjax.runtime.batch import Batch, Bucket, Rows, batch_shapes, history_length, max_positions
from mirjax.runtime.batch_invariant import Tiles, logits_apart, tile_rows
from mirjax.runtime.hooks import HookCode, HookInputs, HookLayout, PackedTokens, hooks_of, kept_by, logits_for_hooks
from mirjax.runtime.lora_layout import LoraLayout
from mirjax.runtime.memory import Kernels, PagedMemory, PatternRows, pool_sharding
from mirjax.runtime.mesh import BY_REPLICA, Grid
from mirjax.runtime.programs import ProgramSpec
from mirjax.runtime.resident import model_signature, with_weights
from mirjax.runtime.routes import store_routes
from mirjax.sampling import Options, Processor, Sample, Slots, no_sample, sample
from mirjax_kernels import RaggedBatch, pages_dtype
from mirjax_kernels.attention.layout import locate_tokens


class DeviceState(NamedTuple):
    """All that steps change, in place: the pages of each of the config's `stores`, and the slots.

    `latest` has the token with which each slot's request goes on, or -1 if its last step stopped it.
    """

    pages: tuple[Any, ...]
    slots: Slots
    latest: Int[Array, " slots"]

    @staticmethod
    def shapes(config: ResolvedConfig, model: Generator, platform: str) -> "DeviceState":
        """Those of one device's blocks."""
        slots = Slots.shapes(config.max_num_seqs, history_length(config), model.config.vocab_size)
        dtype = pages_dtype(jnp.dtype(config.dtype), config.attention, platform)
        latest = jax.ShapeDtypeStruct((config.max_num_seqs,), jnp.int32)
        return DeviceState._make((tuple(pool.shapes(dtype) for _, pool in config.stores), slots, latest))

    @staticmethod
    def specs(config: ResolvedConfig) -> "DeviceState":
        return DeviceState._make((tuple(pool_sharding(pool) for _, pool in config.stores), BY_REPLICA, BY_REPLICA))

    def spread(self, config: ResolvedConfig, grid: Grid) -> "DeviceState":
        return jax.tree.map(lambda spec, blocks: grid.spread(blocks, spec), DeviceState.specs(config), self)


class Sampled(NamedTuple):
    """Each row's first `length` samples, which lie on the axes `[samples, rows]`.

    `finite` is False if the position after them met NaN or infinity.
    """

    samples: Sample
    length: Int[Array, " rows"]
    finite: Bool[Array, " rows"]

    def pack(self) -> "StepOutputs":
        samples = self.samples
        lines = samples.token, samples.logprob.view(jnp.int32), self.length[None], self.finite[None]
        return StepOutputs(jnp.concatenate(lines, dtype=jnp.int32), samples.top_tokens, samples.top_logprobs)


class StepOutputs(NamedTuple):
    """`Sampled` as a program returns it. Every array costs a transfer, so all that every step fetches is in `words`."""

    words: Int[Array, "lines rows"]
    top_tokens: Int[Array, "samples rows most"]
    top_logprobs: Float[Array, "samples rows most"]

    def unpack(self) -> Sampled:
        tokens, logprobs, length, finite = unpack_words(self.words)
        return Sampled(Sample(tokens, logprobs, tokens >= 0, self.top_tokens, self.top_logprobs), length, finite)


def unpack_words(words: Any) -> tuple[Any, Any, Any, Any]:
    """The tokens, log-probabilities, lengths and finiteness in `StepOutputs.words`, on the device or on the host."""
    samples = len(words) // 2 - 1
    return words[:samples], words[samples:-2].view(np.float32), words[-2], words[-1] > 0


@dataclasses.dataclass(frozen=True)
class Program:
    """What is fixed when a step is compiled, beside its shapes. Engines with equal programs share the code.

    Attributes:
        last_position: Where the context slides, queries meet the kept keys from no later than this.
        samples: The most for one row.
        checks: A span's later tokens are drafts, so every token is sampled from, and there is one trip.
        together: There are several replicas. All take the same branches, so none waits in a collective for another
            that is idle.
        branches_sync: The host waits for the device at every branch and every test of a loop, as on a GPU.
        tile: In a deterministic engine, the rows that are run or sampled at a time.
        rules: The sampler applies the slots' rules.
        lora: Set if it applies adapters. Their arrays then follow the model's among the step's weights.
        routes: Set if it keeps each token's experts.
        short_rope: LongRoPE takes its short factors. Engines that share weights may differ in this.
        hooks: Set if it reads or changes activations. `hook_code` has the user's functions that it calls.
    """

    model: Any
    width: int
    pools: tuple[PoolSpec, ...]
    last_position: int | None
    samples: int
    checks: bool
    kernels: Kernels
    together: bool
    processor: Processor | None
    branches_sync: bool
    tile: int | None = None
    rules: bool = False
    lora: LoraLayout | None = None
    routes: RoutesSpec | None = None
    short_rope: bool = False
    hooks: HookLayout | None = None
    hook_code: tuple[HookCode, ...] = ()

    @property
    def tiles(self) -> Tiles | None:
        return None if self.tile is None else Tiles(self.tile, self.anyone)

    def anyone(self, rows: Array) -> Bool[Array, ""]:
        return lax.pmax(rows.any().astype(jnp.int32), REPLICA_AXES) > 0 if self.together else rows.any()

    def model_with(self, weights: tuple[Array, ...]) -> Any:
        model = with_weights(self.model, weights[: -self.lora.num_arrays] if self.lora else weights)
        model.short_rope = self.short_rope
        return model

    def hidden(self, weights: tuple[Array, ...], *inputs: Any, **by_token: Any) -> tuple[Hidden, PagedMemory]:
        """The model's `hidden`, which here also takes the slots of the tokens' `adapters`."""

        def layers(*inputs: Any, live: Array, adapters: Array, **others: Any) -> tuple[Hidden, PagedMemory]:
            model = self.model_with(weights)
            if self.lora is not None:
                self.lora.bind(model, weights[-self.lora.num_arrays :], jnp.where(live, adapters, -1))
            return model.hidden(*inputs, live=live, **others)

        run = layers if self.tiles is None else functools.partial(self.tiles.hidden, layers, self.width)
        return run(*inputs, **by_token)


class AuxOutputs(NamedTuple):
    """What the last forward pass computed. It stays on the device unless a request asks for it."""

    logits: Float[Array, "picks vocab"]
    hidden: Float[Array, "tokens width"]
    activations: tuple[Any, ...]


class StepInputs(NamedTuple):
    """A batch, unpacked. It is the same in every trip of the loop."""

    rows: Rows
    options: Options
    tables: tuple[Int[Array, "rows pages"], ...]
    shifts: Int[Array, "axes tokens"]
    masks: UInt32[Array, "picks words"]
    hooks: HookInputs | None
    hook_weights: tuple[tuple[Array, ...], ...]


class LoopCarry(NamedTuple):
    """What one trip of the loop hands to the next: the `tokens` and `spans` to run, and all that has been sampled."""

    number: Int[Array, ""]
    needed: Bool[Array, ""]
    tokens: Int[Array, " tokens"]
    spans: RaggedBatch
    state: DeviceState
    sampled: Sampled
    aux: AuxOutputs


class Forward(NamedTuple):
    """A forward pass's results, with each packed token's row and position, and whether it is `live` or padding.

    `routes` has the one store that is no pool, if the model has it.
    """

    hidden: Float[Array, "tokens width"]
    activations: tuple[Any, ...]
    memory: PagedMemory
    routes: tuple[Array, ...]
    owners: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    live: Bool[Array, " tokens"]


class Picks(NamedTuple):
    """The packed tokens that are sampled from, the row of each, and which of them are `wanted`."""

    tokens: Int[Array, " picks"]
    rows: Int[Array, " picks"]
    wanted: Bool[Array, " picks"]


def step(
    program: Program, weights: tuple[Array, ...], state: DeviceState, batch: Batch
) -> tuple[DeviceState, StepOutputs, AuxOutputs]:
    """Runs every span, and then each sampled token in its turn until every row has stopped."""
    inputs, first = _begin(program, state, batch)

    def trip(carry: LoopCarry) -> LoopCarry:
        model = program.model_with(weights)
        forward = _forward(program, weights, inputs, carry)
        picks = _picks(program, inputs, carry, forward)
        slots, new, logits = _sample(program, model, inputs, carry, forward, picks)
        carry = carry._replace(
            state=carry.state._replace(slots=slots), aux=AuxOutputs(logits, forward.hidden, forward.activations)
        )
        return _advance(program, inputs, carry, forward, picks, new)

    if program.hooks is not None and program.hooks.keeps:
        last = trip(first)  # The scheduler gives a step that returns activations one trip.
    elif program.branches_sync and (program.checks or program.samples == 1):
        last = trip(first)  # A loop would cost two syncs, and could only skip a step whose rows have all stopped.
    else:
        with jax.named_scope("decode_loop"):
            last = lax.while_loop(lambda carry: carry.needed, trip, first)
    return _keep_latest(last.state, last.sampled, inputs.rows, inputs.options), last.sampled.pack(), last.aux


def resample(
    program: Program, state: DeviceState, batch: Batch, outputs: StepOutputs, logits: Float[Array, "rows vocab"]
) -> tuple[DeviceState, StepOutputs]:
    """Samples the logits of a step of one trip again, under masks that were not ready when that step began."""
    (_, rows, options), unmasked = batch.unpack(), outputs.unpack()
    arguments = options, state.slots, rows.slot, rows.context, jnp.asarray(batch.masks), None
    new = sample(logits, *arguments, rules=program.rules, avoid_syncs=program.branches_sync)
    samples = jax.tree.map(lambda whole, first: whole.at[0].set(first), unmasked.samples, new)
    sampled = Sampled(samples, unmasked.length * new.finite, unmasked.finite & (new.finite | (unmasked.length == 0)))
    return _keep_latest(state, sampled, rows, options), sampled.pack()


def _begin(program: Program, state: DeviceState, batch: Batch) -> tuple[StepInputs, LoopCarry]:
    """Unpacks the batch. A row that was planned ahead takes its token from the step before, unless that stopped it."""
    (tokens, _, shifts, tables), rows, options = batch.unpack()
    latest = state.latest[rows.slot]
    tokens = tokens.at[jnp.where(rows.follows, rows.start, len(tokens))].set(jnp.maximum(latest, 0), mode="drop")
    rows = rows._replace(length=jnp.where((rows.follows > 0) & (latest < 0), 0, rows.length))
    first = LoopCarry(
        number=jnp.int32(0),
        needed=program.anyone(rows.length),
        tokens=tokens,
        spans=RaggedBatch(rows.start, rows.length, rows.context, tables[0]),
        state=state,
        sampled=_nothing_sampled(program.samples, len(rows.start)),
        aux=AuxOutputs(
            jnp.zeros((len(batch.masks), state.slots.bias.shape[1]), jnp.float32),
            jnp.zeros((len(tokens), program.width), jnp.float32),
            (),
        ),
    )
    return StepInputs(rows, options, tables, shifts, jnp.asarray(batch.masks), batch.hooks, batch.hook_weights), first


def _nothing_sampled(samples: int, rows: int) -> Sampled:
    return Sampled(no_sample((samples, rows)), jnp.zeros(rows, jnp.int32), jnp.ones(rows, jnp.bool_))


def _forward(program: Program, weights: tuple[Array, ...], inputs: StepInputs, carry: LoopCarry) -> Forward:
    """The model's layers over the packed tokens, which write their K and V into the pages."""
    count, pools = len(carry.tokens), len(program.pools)
    pages, routes = carry.state.pages[:pools], carry.state.pages[pools:]
    owners, positions, live = tokens = PackedTokens(*locate_tokens(carry.spans, count))
    batches = kernel_batches(program.pools, carry.spans, inputs.rows, inputs.tables)
    memory = PagedMemory(pages, batches, program.pools, program.kernels)
    memory = _with_hooks(program, weights, inputs, carry.spans, tokens, memory)
    if program.checks:
        memory = memory.tentative(count)
    kept = None if program.last_position is None else jnp.minimum(positions, program.last_position)
    rotary = positions + inputs.shifts if len(inputs.shifts) else positions
    by_token = {"live": live, "features": memory.features(carry.tokens), "adapters": inputs.rows.lora[owners] - 1}
    hidden, memory = program.hidden(weights, carry.tokens, rotary, memory, kept, **by_token)
    if (experts := experts_in(memory.hooks)) is not None:
        routes = (store_routes(routes[0], experts, batches[0], owners, positions, live),)
    activations: tuple[Any, ...] = ()
    if program.hooks is not None and program.hooks.keeps:
        model = program.model_with(weights)
        depth = len(model.config.layers)
        sites = Sites(memory.hooks, depth - 1, range(depth - 1, depth))
        sites(FINAL_NORM, model.norm(hidden))
        activations = kept_by(sites.hooks)
    return Forward(hidden, activations, memory, routes, owners, positions, live)


def _with_hooks(
    program: Program,
    weights: tuple[Array, ...],
    inputs: StepInputs,
    spans: RaggedBatch,
    tokens: PackedTokens,
    memory: PagedMemory,
) -> PagedMemory:
    """Gives the memory the hook that collects routed experts, and those that the step's requests ask for."""
    hooks: tuple[Hook, ...] = ()
    if program.routes is not None:
        hooks += (Routing.collecting(program.model_with(weights).config, len(tokens.owners)),)
    if program.hooks is not None and inputs.hooks is not None:
        functions = list(map(HookCode.with_arrays, program.hook_code, inputs.hook_weights))
        logits = logits_for_hooks(lambda weights, states: program.model_with(weights).logits(states), weights)
        hooks += hooks_of(program.hooks, inputs.hooks, functions, logits, spans, tokens)
        if inputs.hooks.patterns is not None:
            rows = PatternRows(jnp.asarray(inputs.hooks.patterns), spans.context_lens, program.hooks.keys)
            memory = dataclasses.replace(memory, patterns=rows)
    return dataclasses.replace(memory, hooks=hooks)


def _picks(program: Program, inputs: StepInputs, carry: LoopCarry, forward: Forward) -> Picks:
    """Every token if the step checks drafts, and otherwise the last of each span."""
    every, spans = jnp.arange(len(inputs.masks)), carry.spans
    if program.checks:
        return Picks(every, forward.owners, forward.live)
    last = spans.query_starts + jnp.maximum(spans.query_lens - 1, 0)
    return Picks(last, every, (spans.query_lens > 0) & (inputs.rows.samples > 0))


def _sample(
    program: Program, model: Any, inputs: StepInputs, carry: LoopCarry, forward: Forward, picks: Picks
) -> tuple[Slots, Sample, Float[Array, "picks vocab"]]:
    """Adds the picked tokens to their slots' histories, and then runs the head and the sampler on them."""
    fed, positions, slot_of = carry.tokens[picks.tokens], forward.positions[picks.tokens], inputs.rows.slot[picks.rows]
    nowhere = len(carry.state.slots.history)
    slots = carry.state.slots.append(jnp.where(picks.wanted & (fed >= 0), slot_of, nowhere), positions, fed)
    nothing = no_sample(picks.wanted.shape), carry.aux.logits

    def draw() -> tuple[Sample, Array]:
        # A CPU's matmul skips rows of zeros.
        logits = model.logits(jnp.where(picks.wanted[:, None], forward.hidden[picks.tokens], 0))
        options = jax.tree.map(lambda field: field[picks.rows], inputs.options)
        arguments = options, slots, slot_of, positions + 1, inputs.masks, program.processor
        return sample(logits, *arguments, rules=program.rules, avoid_syncs=program.branches_sync), logits

    def draw_tile(_: None, tile: Array, live: Array) -> tuple[None, tuple[Sample, Array]]:
        options = jax.tree.map(lambda field: field[picks.rows[tile]], inputs.options)
        gathered = options, slot_of[tile], positions[tile] + 1, inputs.masks[tile]
        options, slot, position, mask = lax.optimization_barrier(gathered)
        logits = logits_apart(model, forward.hidden[picks.tokens[tile]])
        arguments = options, slots, slot, position, mask, program.processor
        return None, (sample(logits, *arguments, rules=program.rules, exact=True), logits)

    if program.tiles is not None:
        _, (new, logits) = program.tiles.run(draw_tile, picks.wanted, None, nothing)
    elif program.checks or program.kernels.max_query_len == 1:
        new, logits = draw()
    else:
        with jax.named_scope("if_sampling"):
            new, logits = lax.cond(program.anyone(picks.wanted), draw, lambda: nothing)
    return slots, new, logits


def _advance(
    program: Program, inputs: StepInputs, carry: LoopCarry, forward: Forward, picks: Picks, new: Sample
) -> LoopCarry:
    """Records the new samples, and makes each row that goes on a span of its one new token."""
    spans, memory = carry.spans, forward.memory
    if program.checks:
        sampled, going = _accept(program.samples, carry.tokens, new, inputs.rows, inputs.options), spans.query_lens * 0
        memory = memory.settle(sampled.length)
    else:
        # Through windows, a NaN early in a chunk may never reach the chunk's last token.
        finite = (
            (new.finite | ~picks.wanted).at[forward.owners].min(jnp.isfinite(forward.hidden).all(1) | ~forward.live)
        )
        sampled, going = _take(carry, new, picks.wanted & finite, finite, inputs)
    places = jnp.where(going[picks.rows], picks.tokens, len(carry.tokens))
    return carry._replace(
        number=carry.number + 1,
        needed=program.anyone(going),
        tokens=carry.tokens.at[places].set(new.token, mode="drop"),
        spans=dataclasses.replace(spans, query_lens=going, context_lens=spans.context_lens + going),
        state=carry.state._replace(pages=memory.pages + forward.routes),
        sampled=sampled,
    )


def _keep_latest(state: DeviceState, sampled: Sampled, rows: Rows, options: Options) -> DeviceState:
    """Leaves each slot's last token on the device, for a step that was planned before the host has seen it."""
    final = sampled.samples.token[jnp.maximum(sampled.length - 1, 0), jnp.arange(len(rows.start))]
    goes_on = (sampled.length == rows.samples) & sampled.finite & ~_stops(final, options)
    slot = jnp.where(rows.samples > 0, rows.slot, len(state.latest))
    return state._replace(latest=state.latest.at[slot].set(jnp.where(goes_on, final, -1), mode="drop"))


def _take(
    carry: LoopCarry, new: Sample, taken: Bool[Array, " rows"], finite: Bool[Array, " rows"], inputs: StepInputs
) -> tuple[Sampled, Int[Array, " rows"]]:
    """Adds a trip's samples, and says which rows go on."""
    samples = jax.tree.map(lambda whole, latest: whole.at[carry.number].set(latest), carry.sampled.samples, new)
    going = taken & ~_stops(new.token, inputs.options) & (carry.number + 1 < inputs.rows.samples)
    return Sampled(samples, carry.sampled.length + taken, carry.sampled.finite & finite), going.astype(jnp.int32)


def _accept(most: int, tokens: Int[Array, " tokens"], new: Sample, rows: Rows, options: Options) -> Sampled:
    """A row takes samples for as long as each equals the draft that was run in its place."""
    offsets = jnp.arange(most)[:, None]
    index = jnp.minimum(rows.start + offsets, len(tokens) - 1)
    samples = jax.tree.map(lambda field: field[index], new)
    follows = (samples.token[:-1] == tokens[index[1:]]) & ~_stops(samples.token[:-1], options)
    valid = (offsets < rows.length) & samples.finite & jnp.pad(follows, ((1, 0), (0, 0)), constant_values=True)
    length = jnp.cumprod(valid.astype(jnp.int32), 0).sum(0)
    # A wrong draft's NaN can spread to the tokens before it. So only a row with no draft is blamed.
    return Sampled(samples, length, (length > 0) | (rows.length != 1))


def _stops(tokens: Int[Array, "*samples rows"], options: Options) -> Bool[Array, "*samples rows"]:
    return (tokens[..., None] == options.stop_tokens).any(-1)


def program_for(config: ResolvedConfig, model: Generator, grid: Grid, bucket: Bucket) -> Program:
    trips = min(config.decode_steps, max_positions(config)) if bucket.decode or config.deterministic else 1
    return Program(
        model_signature(model, grid, config)[0],
        model.config.width,
        tuple(dataclasses.replace(pool, host_pages=0, page_bytes=0) for pool in config.pools),
        last_position=config.max_model_len - 1 if config.context_overflow == "slide" else None,
        samples=bucket.longest if bucket.checks else trips,
        checks=bucket.checks,
        kernels=Kernels(
            bucket.longest, config.attention, config.moe_backend, config.recurrent_backend, config.interpret
        ),
        together=grid.split.replicas > 1,
        processor=config.logits_processor,
        branches_sync=config.platform == "gpu",
        tile=tile_rows(config, grid),
        rules=bucket.rules,
        lora=LoraLayout.of(config, model) if bucket.lora else None,
        routes=config.routes,
        short_rope=takes_short_rope(model.config, config.max_model_len),
        hooks=bucket.hooks,
        hook_code=tuple(code for code, _ in _hook_functions(config, bucket)),
    )


def _hook_functions(config: ResolvedConfig, bucket: Bucket) -> list[tuple[HookCode, tuple[Any, ...]]]:
    """The code and the arrays of each hook function that the bucket calls."""
    calls = bucket.hooks.calls if bucket.hooks else ()
    return [HookCode.split((config.hooks or {})[kind.key]) for kind, _ in calls]


def step_program(
    config: ResolvedConfig, model: Generator, grid: Grid, state: DeviceState, bucket: Bucket
) -> ProgramSpec:
    """`state` has the shapes of one device's blocks. The model's weights need not be loaded."""

    def arguments() -> tuple[Program, Any, DeviceState, Batch]:
        program = program_for(config, model, grid, bucket)
        weights = model_signature(model, grid)[1] + (program.lora.shapes(grid) if program.lora else ())
        arrays = tuple(arrays for _, arrays in _hook_functions(config, bucket))
        hook_weights = grid.spread(jax.eval_shape(lambda same: same, arrays), PartitionSpec())
        batch = dataclasses.replace(grid.spread(batch_shapes(config, model.config, bucket)), hook_weights=hook_weights)
        return program, weights, state.spread(config, grid), batch

    def resample_arguments() -> tuple[Any, ...]:
        program, _, device_state, batch = arguments()
        unmasked = jax.eval_shape(lambda: _nothing_sampled(program.samples, bucket.rows).pack())
        logits = jax.ShapeDtypeStruct((bucket.rows, state.slots.bias.shape[1]), jnp.float32)
        return program, device_state, batch, *grid.spread((unmasked, logits))

    if bucket.resample:
        return ProgramSpec(resample, resample_arguments, (DeviceState.specs(config), BY_REPLICA), donated=0, static=1)
    return ProgramSpec(step, arguments, (DeviceState.specs(config), BY_REPLICA, BY_REPLICA), donated=1, static=1)
