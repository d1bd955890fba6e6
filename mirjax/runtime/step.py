"""The device step: one pure function from the weights, the device's state and a batch to new tokens."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.config import ResolvedConfig
from mirjax.config.parallel import REPLICA_AXES
from mirjax.kv_cache.pools import PoolSpec
from mirjax.models import Generator
from mirjax.runtime.batch import Batch, Bucket, Rows, batch_shapes, history_length, max_positions
from mirjax.runtime.batch_invariant import Tiles, logits_apart, tile_rows
from mirjax.runtime.hooks import Probe
from mirjax.runtime.memory import Kernels, PagedMemory, batches_of, pool_shapes, pool_spec
from mirjax.runtime.mesh import BY_REPLICA, Grid
from mirjax.runtime.programs import ProgramSpec
from mirjax.runtime.resident import model_signature, with_weights
from mirjax.sampling import Options, Processor, Sample, Slots, no_sample, sample
from mirjax_kernels import RaggedBatch, pages_dtype
from mirjax_kernels.attention.layout import locate_tokens


class DeviceState(NamedTuple):
    """All that steps change, in place: the arrays of each pool, and the slots.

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
        return DeviceState._make((tuple(pool_shapes(pool, dtype) for pool in config.pools), slots, latest))

    @staticmethod
    def specs(config: ResolvedConfig) -> "DeviceState":
        return DeviceState._make((tuple(map(pool_spec, config.pools)), BY_REPLICA, BY_REPLICA))

    def spread(self, config: ResolvedConfig, grid: Grid) -> "DeviceState":
        return jax.tree.map(lambda spec, blocks: grid.spread(blocks, spec), DeviceState.specs(config), self)


class Sampled(NamedTuple):
    """Each row's first `length` samples, which lie on the axes `[samples, rows]`.

    `finite` is False if the position after them met NaN or infinity.
    """

    samples: Sample
    length: Int[Array, " rows"]
    finite: Bool[Array, " rows"]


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

    def anyone(self, rows: Array) -> Bool[Array, ""]:
        return lax.pmax(rows.any().astype(jnp.int32), REPLICA_AXES) > 0 if self.together else rows.any()


class AuxOutputs(NamedTuple):
    """What the last trip computed. It stays on the device unless a request asks for it."""

    logits: Float[Array, "picks vocab"]
    hidden: Float[Array, "tokens width"]
    states: Float[Array, "recorded tokens width"] | None


class LoopCarry(NamedTuple):
    number: Int[Array, ""]
    needed: Bool[Array, ""]
    tokens: Int[Array, " tokens"]
    spans: RaggedBatch
    state: DeviceState
    sampled: Sampled
    seen: AuxOutputs


def step(
    program: Program, weights: tuple[Array, ...], state: DeviceState, batch: Batch
) -> tuple[DeviceState, Sampled, AuxOutputs]:
    """Runs every span, and then each sampled token in its turn until every row has stopped."""
    (tokens, _, shifts, tables), rows, options = batch.unpack()
    masks, picks, latest = jnp.asarray(batch.masks), len(batch.masks), state.latest[rows.slot]
    tokens = tokens.at[jnp.where(rows.follows, rows.start, len(tokens))].set(jnp.maximum(latest, 0), mode="drop")
    rows = rows._replace(length=jnp.where((rows.follows > 0) & (latest < 0), 0, rows.length))
    tiles = None if program.tile is None else Tiles(program.tile, program.anyone)

    def run(trip: LoopCarry) -> LoopCarry:
        model, spans = with_weights(program.model, weights), trip.spans
        owners, positions, owned = locate_tokens(spans, len(trip.tokens))
        batches = batches_of(program.pools, spans, rows, tables)
        probe = batch.taps and Probe(batch.taps, owners, trip.seen.states)
        memory = PagedMemory(trip.state.pages, batches, program.pools, program.kernels, probe=probe)
        memory = memory.tentative(len(trip.tokens)) if program.checks else memory
        kept = None if program.last_position is None else jnp.minimum(positions, program.last_position)
        turned = positions + shifts if len(shifts) else positions
        features = memory.features(trip.tokens)
        forward = model.hidden if tiles is None else functools.partial(tiles.hidden, model)
        hidden, memory = forward(trip.tokens, turned, memory, kept, live=owned, features=features)
        states = memory.probe and memory.probe.record(len(model.config.layers), model.norm(hidden)).states

        # The tokens to sample from, and the row of each.
        if program.checks:
            pick, row, wanted = jnp.arange(picks), owners, owned
        else:
            pick, row = spans.query_starts + jnp.maximum(spans.query_lens - 1, 0), jnp.arange(picks)
            wanted = (spans.query_lens > 0) & (rows.samples > 0)
        slot = jnp.where(wanted & (trip.tokens[pick] >= 0), rows.slot[row], len(trip.state.slots.history))
        slots = trip.state.slots.append(slot, positions[pick], trip.tokens[pick])

        def draw_tile(_: None, own: Array, live: Array) -> tuple[None, tuple[Sample, Array]]:
            by_row = jax.tree.map(lambda field: field[row[own]], (options, rows.slot))
            (chosen, slot), position, mask = lax.optimization_barrier((by_row, positions[pick[own]] + 1, masks[own]))
            logits = logits_apart(model, hidden[pick[own]])
            arguments = chosen, slots, slot, position, mask, program.processor
            return None, (sample(logits, *arguments, rules=program.rules, exact=True), logits)

        def draw() -> tuple[Sample, Array]:
            logits = model.logits(jnp.where(wanted[:, None], hidden[pick], 0))  # A CPU's matmul skips zeros.
            own = jax.tree.map(lambda field: field[row], options)
            arguments = own, slots, rows.slot[row], positions[pick] + 1, masks, program.processor
            return sample(logits, *arguments, rules=program.rules, avoid_syncs=program.branches_sync), logits

        if tiles is not None:
            _, (new, logits) = tiles.run(draw_tile, wanted, None, (no_sample((picks,)), trip.seen.logits))
        elif program.checks or program.kernels.max_query_len == 1:
            new, logits = draw()
        else:
            with jax.named_scope("if_sampling"):
                new, logits = lax.cond(program.anyone(wanted), draw, lambda: (no_sample((picks,)), trip.seen.logits))
        if program.checks:
            sampled, going = _accept(program.samples, trip.tokens, new, rows, options), spans.query_lens * 0
            memory = memory.settle(sampled.length)
        else:
            # Through windows, a NaN early in a chunk may never reach the chunk's last token.
            finite = (new.finite | ~wanted).at[owners].min(jnp.isfinite(hidden).all(1) | ~owned)
            sampled, going = _take(trip, new, wanted & finite, finite, rows, options)
        return LoopCarry(
            trip.number + 1,
            program.anyone(going),
            trip.tokens.at[jnp.where(going[row], pick, len(trip.tokens))].set(new.token, mode="drop"),
            dataclasses.replace(spans, query_lens=going, context_lens=spans.context_lens + going),
            trip.state._replace(pages=memory.pages, slots=slots),
            sampled,
            AuxOutputs(logits, hidden, states),
        )

    hidden, recorded = jnp.zeros((len(tokens), program.width), jnp.float32), batch.taps and batch.taps.recorded
    first = LoopCarry(
        jnp.int32(0),
        program.anyone(rows.length),
        tokens,
        RaggedBatch(rows.start, rows.length, rows.context, tables[0]),
        state,
        Sampled(no_sample((program.samples, len(rows.start))), rows.start * 0, rows.start >= 0),
        AuxOutputs(
            jnp.zeros((picks, state.slots.bias.shape[1]), jnp.float32),
            hidden,
            None if recorded is None else jnp.broadcast_to(hidden, (len(recorded), *hidden.shape)),
        ),
    )
    if program.branches_sync and (program.checks or program.samples == 1):
        last = run(first)  # A loop would cost two syncs, and could only skip a step whose rows have all stopped.
    else:
        with jax.named_scope("decode_loop"):
            last = lax.while_loop(lambda trip: trip.needed, run, first)
    final = last.sampled.samples.token[jnp.maximum(last.sampled.length - 1, 0), jnp.arange(len(rows.start))]
    goes_on = (last.sampled.length == rows.samples) & last.sampled.finite & ~_stops(final, options)
    slot = jnp.where(rows.samples > 0, rows.slot, len(state.latest))
    latest = state.latest.at[slot].set(jnp.where(goes_on, final, -1), mode="drop")
    return last.state._replace(latest=latest), last.sampled, last.seen


def _take(
    trip: LoopCarry,
    new: Sample,
    taken: Bool[Array, " rows"],
    finite: Bool[Array, " rows"],
    rows: Rows,
    options: Options,
) -> tuple[Sampled, Int[Array, " rows"]]:
    """Adds a trip's samples, and says which rows go on."""
    samples = jax.tree.map(lambda whole, own: whole.at[trip.number].set(own), trip.sampled.samples, new)
    going = taken & ~_stops(new.token, options) & (trip.number + 1 < rows.samples)
    return Sampled(samples, trip.sampled.length + taken, trip.sampled.finite & finite), going.astype(jnp.int32)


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


def step_program(
    config: ResolvedConfig, model: Generator, grid: Grid, state: DeviceState, bucket: Bucket
) -> ProgramSpec:
    """`state` has the shapes of one device's blocks. The model's weights need not be loaded."""

    def arguments() -> tuple[Program, Any, DeviceState, Batch]:
        definition, weights = model_signature(model, grid)
        trips = min(config.decode_steps, max_positions(config)) if bucket.decode or config.deterministic else 1
        program = Program(
            definition,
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
        )
        return program, weights, state.spread(config, grid), grid.spread(batch_shapes(config, model.config, bucket))

    return ProgramSpec(step, arguments, (DeviceState.specs(config), BY_REPLICA, BY_REPLICA), donated=1, static=1)
