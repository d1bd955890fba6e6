"""The device step: one pure function from the weights, the device's state and a batch to new tokens."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.config import ResolvedConfig
from mirjax.models import Decoder
from mirjax.pools import PoolSpec
from mirjax.runtime.batch import Batch, Bucket, batch_shapes, history_length, max_positions
from mirjax.runtime.memory import Kernel, PagedMemory, batches_of
from mirjax.sampling import Slots, sample
from mirjax_kernels import RaggedBatch, pages_dtype, pages_shape
from mirjax_kernels.attention.layout import Pages, locate_tokens


class DeviceState(NamedTuple):
    """All that steps change, in place: an array for each pool, and the slots."""

    pages: tuple[Pages, ...]
    slots: Slots

    @staticmethod
    def shapes(config: ResolvedConfig, model: Decoder, platform: str) -> "DeviceState":
        shape, sizes = model.config, (pool.layers * pool.pages for pool in config.pools)
        pages = (pages_shape(size, config.page_size, shape.kv_heads, shape.head_dim) for size in sizes)
        slots = Slots.shapes(config.max_num_seqs, history_length(config), shape.vocab_size)
        dtype = pages_dtype(jnp.dtype(config.dtype), config.attention, platform)
        return DeviceState._make((tuple(jax.ShapeDtypeStruct(each, dtype) for each in pages), slots))


class Sampled(NamedTuple):
    """Each row's first `length` tokens. `finite` is False if the trip after them met NaN or infinity."""

    tokens: Int[Array, "trips rows"]
    logprobs: Float[Array, "trips rows"]
    length: Int[Array, " rows"]
    finite: Bool[Array, " rows"]


@dataclasses.dataclass(frozen=True)
class Program:
    """What is fixed when a step is compiled, beside its shapes. Engines with equal programs share the code.

    Where the context slides, queries meet the kept keys from no later than `last_position`.
    """

    model: Any
    width: int
    pools: tuple[PoolSpec, ...]
    last_position: int | None
    trips: int
    kernel: Kernel


class _Trip(NamedTuple):
    number: Int[Array, ""]
    tokens: Int[Array, " tokens"]
    spans: RaggedBatch
    state: DeviceState
    sampled: Sampled
    logits: Float[Array, "rows vocab"]
    hidden: Float[Array, "tokens width"]


@functools.partial(jax.jit, static_argnames="program", donate_argnames="state")
def step(
    program: Program, weights: list[Array], state: DeviceState, batch: Batch
) -> tuple[DeviceState, Sampled, Float[Array, "rows vocab"], Float[Array, "tokens width"]]:
    """Runs every span, and then each sampled token in its turn until every row has stopped.

    Returns the next state, the samples, and the logits and hidden states of the last trip.
    """
    rows, options = batch.unpack()
    graph, structure = program.model
    tables = tuple(map(jnp.asarray, batch.tables))

    def run(trip: _Trip) -> _Trip:
        model, spans = nnx.merge(graph, structure.unflatten(weights)), trip.spans
        owners, positions, owned = locate_tokens(spans, len(trip.tokens))
        batches = batches_of(program.pools, spans, rows, tables)
        memory = PagedMemory(trip.state.pages, batches, program.pools, program.kernel)
        kept = None if program.last_position is None else jnp.minimum(positions, program.last_position)
        hidden, memory = model.hidden(trip.tokens, positions, memory, kept, live=owned)
        logits = model.logits(hidden[spans.query_starts + jnp.maximum(spans.query_lens - 1, 0)])
        new = sample(logits, options, trip.state.slots, rows.slot, spans.context_lens)

        live, finite = spans.query_lens > 0, new.finite
        if program.kernel.max_query_len > 1:
            # Through windows, a NaN early in a chunk may never reach the chunk's last token.
            finite = finite.at[owners].min(jnp.isfinite(hidden).all(1) | ~owned)
        taken = live & finite & (trip.number < rows.samples)
        stopped = (new.token[:, None] == options.stop_tokens).any(1)
        going = (taken & ~stopped & (trip.number + 1 < rows.samples)).astype(jnp.int32)
        slot = jnp.where(taken, rows.slot, len(trip.state.slots.history))
        return _Trip(
            trip.number + 1,
            trip.tokens.at[jnp.where(going, spans.query_starts, len(trip.tokens))].set(new.token, mode="drop"),
            dataclasses.replace(spans, query_lens=going, context_lens=spans.context_lens + going),
            DeviceState(memory.pages, trip.state.slots.append(slot, spans.context_lens, new.token)),
            Sampled(
                trip.sampled.tokens.at[trip.number].set(new.token),
                trip.sampled.logprobs.at[trip.number].set(new.logprob),
                trip.sampled.length + taken,
                trip.sampled.finite & (finite | ~live),
            ),
            logits,
            hidden,
        )

    size = program.trips, len(rows.start)
    first = _Trip(
        jnp.int32(0),
        jnp.asarray(batch.tokens),
        RaggedBatch(rows.start, rows.length, rows.context, tables[0]),
        state,
        Sampled(jnp.zeros(size, jnp.int32), jnp.zeros(size, jnp.float32), rows.start * 0, rows.start >= 0),
        jnp.zeros((len(rows.start), state.slots.bias.shape[1]), jnp.float32),
        jnp.zeros((len(batch.tokens), program.width), jnp.float32),
    )
    last = lax.while_loop(lambda trip: trip.spans.query_lens.any(), run, first)
    return last.state, last.sampled, last.logits, last.hidden


def model_signature(model: Decoder) -> tuple[Any, list[Any]]:
    """The model as a static argument, and the shapes of its weights."""
    graph, variables = nnx.split(model)
    weights, structure = jax.tree.flatten(variables)
    return (graph, structure), [jax.ShapeDtypeStruct(np.shape(weight), weight.dtype) for weight in weights]


def step_signature(
    config: ResolvedConfig, model: Decoder, state: DeviceState, bucket: Bucket
) -> tuple[Program, Any, DeviceState, Batch]:
    """The arguments of `step`, with shapes for arrays. The model's weights need not be loaded."""
    definition, shapes = model_signature(model)
    program = Program(
        definition,
        model.config.width,
        tuple(dataclasses.replace(pool, host_pages=0) for pool in config.pools),
        last_position=config.max_model_len - 1 if config.context_overflow == "slide" else None,
        trips=min(config.decode_steps, max_positions(config)) if bucket.decode else 1,
        kernel=Kernel(1 if bucket.decode else bucket.tokens, config.attention, config.interpret),
    )
    return program, shapes, state, batch_shapes(config, bucket)
