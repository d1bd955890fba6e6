"""Walks a ragged batch through the delta rule, a group of requests at a time and a chunk at a time.

Both loops take their length from the batch, so time follows the tokens present, and only one group's slots are
ever out of the pool.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax_kernels.attention.layout import RaggedBatch
from mirjax_kernels.recurrent.layout import DeltaShape, DeltaState, Inputs, Outputs
from mirjax_kernels.recurrent.rule import advance


class Tiling(NamedTuple):
    """The most requests in a group, and the most tokens in a chunk and in all of a group's chunks.

    `all_matmuls` is that of `advance`.
    """

    requests: int
    chunk: int
    tokens: int
    all_matmuls: bool


# A CPU wants a slot to stay in its cache. A GPU wants few trips, since the host reads the loop's condition on each.
_CPU = Tiling(1, 16, 16, all_matmuls=True)
_ACCELERATOR = Tiling(16, 128, 144, all_matmuls=False)


def unsupported_shape(shape: DeltaShape, *, interpret: bool) -> str | None:
    """Every shape runs."""
    return None


def unsupported_device(device: jax.Device) -> str | None:
    """Every device runs it."""
    return None


def run(
    inputs: Inputs,
    conv_weight: Float[Array, "taps channels"],
    state: DeltaState,
    batch: RaggedBatch,
    slots: Int[Array, " requests"],
    *,
    max_query_len: int,
    write: bool,
    in_turn: bool,
    interpret: bool,
) -> tuple[Outputs, DeltaState]:
    """Serves the requests with one token, then the longer ones. `inputs` are each token's x, log decay and beta."""
    _, heads, value_dim, _ = state.recurrent.shape

    def both_passes(tiling: Tiling) -> tuple[Outputs, DeltaState]:
        rule = functools.partial(advance, conv_weight, all_matmuls=tiling.all_matmuls)
        serve = functools.partial(_serve, inputs, rule, batch, slots, write=write)
        lens, zeros = batch.query_lens, jnp.zeros((len(inputs[0]), heads, value_dim), jnp.float32)
        out, pool = serve(zeros, state, jnp.where(lens == 1, lens, 0), 1 if in_turn else tiling.requests, 1)
        if max_query_len == 1:
            return out, pool
        chunk = min(tiling.chunk, max_query_len)
        size = min(tiling.requests, tiling.tokens // chunk)
        return serve(out, pool, jnp.where(lens > 1, lens, 0), size, chunk)

    out, pool = lax.platform_dependent(cpu=lambda: both_passes(_CPU), default=lambda: both_passes(_ACCELERATOR))
    return out, pool if write else state


def _serve(
    inputs: Inputs,
    rule: Callable[..., tuple[Array, DeltaState]],
    batch: RaggedBatch,
    slots: Int[Array, " requests"],
    out: Outputs,
    state: DeltaState,
    lens: Int[Array, " requests"],
    size: int,
    chunk: int,
    *,
    write: bool,
) -> tuple[Outputs, DeltaState]:
    """Fills `out` and moves the state on for the requests whose `lens` are not zero, `size` of them at a time."""
    size, ranks = min(size, len(lens)), jnp.cumsum(lens > 0)

    def serve_group(index: Int[Array, ""], carry: tuple[Outputs, DeltaState]) -> tuple[Outputs, DeltaState]:
        out, pool = carry
        wanted = index * size + jnp.arange(size)
        rows = jnp.minimum((ranks <= wanted[:, None]).sum(1), len(lens) - 1)
        counts, starts = jnp.where(wanted < ranks[-1], lens[rows], 0), batch.query_starts[rows]
        own_slots = jnp.where(counts > 0, slots[rows], len(pool.conv))

        def load(array: Array) -> Array:
            resumed = jnp.expand_dims(batch.context_lens[rows] > counts, range(1, array.ndim))
            return jnp.where(resumed, array.at[own_slots].get(mode="clip"), 0)

        def serve_chunk(step: Int[Array, ""], carry: tuple[Outputs, DeltaState]) -> tuple[Outputs, DeltaState]:
            out, own = carry
            offsets = step * chunk + jnp.arange(chunk)
            live = offsets < counts[:, None]
            tokens = jnp.where(live, starts[:, None] + offsets, len(out))
            x, log_decay, beta = (each.at[tokens].get(mode="fill", fill_value=0).astype(out.dtype) for each in inputs)
            result, own = rule(own, x, log_decay, beta, live.sum(1))
            return out.at[tokens].set(result, mode="drop"), own

        # A loop even for one chunk: a CPU would fuse the arithmetic with the store, run it slowly and copy the pool.
        out, own = lax.fori_loop(0, -(-counts.max() // chunk), serve_chunk, (out, jax.tree.map(load, pool)))
        if write:
            pool = jax.tree.map(lambda old, new: old.at[own_slots].set(new, mode="drop"), pool, own)
        return out, pool

    return lax.fori_loop(0, -(-ranks[-1] // size), serve_group, (out, state))
