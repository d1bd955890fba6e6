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
from mirjax.models.layers import Heads, LayerIndex
from mirjax.runtime.batch import Batch, Bucket, batch_shapes, max_positions
from mirjax.sampling import Slots, sample
from mirjax_kernels import RaggedBatch, paged_attention, pages_dtype, pages_shape
from mirjax_kernels.attention.layout import Pages, locate_tokens


class DeviceState(NamedTuple):
    """All that steps change, in place. Layer `l` keeps page `p` at `pages[l * num_pages + p]`."""

    pages: Pages
    slots: Slots

    @staticmethod
    def shapes(config: ResolvedConfig, model: Decoder, platform: str) -> "DeviceState":
        spec = model.cache_specs[0]
        pages = pages_shape(spec.layers * config.num_pages, config.page_size, spec.kv_heads, spec.head_dim)
        slots = Slots.shapes(config.max_num_seqs, max_positions(config), model.config.vocab_size)
        dtype = pages_dtype(jnp.dtype(config.dtype), config.attention, platform)
        return DeviceState._make((jax.ShapeDtypeStruct(pages, dtype), slots))


class Sampled(NamedTuple):
    """Each row's first `length` tokens. `finite` is False if the trip after them met NaN or infinity."""

    tokens: Int[Array, "trips rows"]
    logprobs: Float[Array, "trips rows"]
    length: Int[Array, " rows"]
    finite: Bool[Array, " rows"]


@dataclasses.dataclass(frozen=True)
class Program:
    """What is fixed when a step is compiled, beside its shapes. Engines with equal programs share the code."""

    model: Any
    num_pages: int
    trips: int
    max_query_len: int
    attention: str
    interpret: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedMemory:
    """The engine's `Memory`: every layer's K and V in one pool of pages."""

    pages: Pages
    batch: RaggedBatch
    program: Program = dataclasses.field(metadata={"static": True})

    def attend(self, layer: LayerIndex, q: Heads, k: Heads, v: Heads, *, scale: float) -> tuple[Heads, "PagedMemory"]:
        out, pages = paged_attention(
            q,
            k,
            v,
            self.pages,
            self.batch,
            scale=scale,
            page_offset=layer * self.program.num_pages,
            max_query_len=self.program.max_query_len,
            implementation=self.program.attention,
            interpret=self.program.interpret,
        )
        return out, dataclasses.replace(self, pages=pages)


class _Trip(NamedTuple):
    number: Int[Array, ""]
    tokens: Int[Array, " tokens"]
    spans: RaggedBatch
    state: DeviceState
    sampled: Sampled
    logits: Float[Array, "rows vocab"]


@functools.partial(jax.jit, static_argnames="program", donate_argnames="state")
def step(
    program: Program, weights: list[Array], state: DeviceState, batch: Batch
) -> tuple[DeviceState, Sampled, Float[Array, "rows vocab"]]:
    """Runs every span, and then each sampled token in its turn until every row has stopped.

    Returns the next state, the samples, and the logits of the last trip.
    """
    rows, options = batch.unpack()
    graph, structure = program.model

    def run(trip: _Trip) -> _Trip:
        model, spans = nnx.merge(graph, structure.unflatten(weights)), trip.spans
        _, positions, _ = locate_tokens(spans, len(trip.tokens))
        hidden, memory = model.hidden(trip.tokens, positions, PagedMemory(trip.state.pages, spans, program))
        logits = model.logits(hidden[spans.query_starts + jnp.maximum(spans.query_lens - 1, 0)])
        new = sample(logits, options, trip.state.slots, rows.slot, spans.context_lens)

        live = spans.query_lens > 0
        taken = live & new.finite & (trip.number < rows.samples)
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
                trip.sampled.finite & (new.finite | ~live),
            ),
            logits,
        )

    size = program.trips, len(rows.start)
    first = _Trip(
        jnp.int32(0),
        jnp.asarray(batch.tokens),
        RaggedBatch(rows.start, rows.length, rows.context, jnp.asarray(batch.tables)),
        state,
        Sampled(jnp.zeros(size, jnp.int32), jnp.zeros(size, jnp.float32), rows.start * 0, rows.start >= 0),
        jnp.zeros((len(rows.start), state.slots.bias.shape[1]), jnp.float32),
    )
    last = lax.while_loop(lambda trip: trip.spans.query_lens.any(), run, first)
    return last.state, last.sampled, last.logits


def step_signature(
    config: ResolvedConfig, model: Decoder, state: DeviceState, bucket: Bucket
) -> tuple[Program, Any, DeviceState, Batch]:
    """The arguments of `step`, with shapes for arrays. The model's weights need not be loaded."""
    graph, variables = nnx.split(model)
    weights, structure = jax.tree.flatten(variables)
    program = Program(
        (graph, structure),
        config.num_pages,
        trips=min(config.decode_steps, max_positions(config)) if bucket.decode else 1,
        max_query_len=1 if bucket.decode else bucket.tokens,
        attention=config.attention,
        interpret=config.interpret,
    )
    shapes = [jax.ShapeDtypeStruct(np.shape(weight), weight.dtype) for weight in weights]
    return program, shapes, state, batch_shapes(config, bucket)
