"""How the TPU kernel's work is divided: a batch into tasks, and each task's keys into blocks."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from mirjax_kernels.attention.layout import RaggedBatch, Sight

SUBLANES, LANES = 8, 128


class Task(NamedTuple):
    """The tokens of one request in one tile. They have the positions `start:stop`."""

    request: Array
    tile: Array
    origin: Array  # The position that the tile's first token would have, if it belonged to the request.
    start: Array
    stop: Array
    first_key: Array | None  # Where the first token's window starts. None if every window starts at 0.
    first_write: Array | None  # The first of its positions that is not read-only. None if none ever is.


class Block(NamedTuple):
    """The keys `start:stop` of a request, and the position of the first slot in the buffer that takes them."""

    request: Array
    origin: Array
    start: Array
    stop: Array


def plan_tasks(batch: RaggedBatch, sight: Sight, tokens: int, tile_tokens: int) -> tuple[Task, Int[Array, ""]]:
    """A task for each tile that each request has tokens in, in order, and their number.

    The rest of the list, one entry at least, is tasks of all zeros, which have nothing to do.
    """
    starts, lens, contexts = batch.query_starts, batch.query_lens, batch.context_lens
    first_tiles = starts // tile_tokens
    counts = jnp.where(lens > 0, (starts + lens - 1) // tile_tokens - first_tiles + 1, 0)

    # Every task but the first begins a new tile or a new request.
    most = min(tokens, pl.cdiv(tokens, tile_tokens) + len(lens) - 1)
    nth = jnp.arange(most + 1)[:, None] - (jnp.cumsum(counts) - counts)
    tile = first_tiles + nth
    origin = tile * tile_tokens - starts + contexts - lens
    start = jnp.maximum(origin, contexts - lens)
    from_zero = sight.window is None and not sight.keep_tokens and batch.first_keys is None
    candidates = Task(
        request=jnp.arange(len(lens)),
        tile=tile,
        origin=origin,
        start=start,
        stop=jnp.minimum(origin + tile_tokens, contexts),
        first_key=None if from_zero else sight.window_start(start, batch.first_keys),
        first_write=None if batch.first_writes is None else jnp.maximum(start, batch.first_writes),
    )
    # A masked sum over the requests, since a gather is slow on a TPU.
    owner = (nth >= 0) & (nth < counts)
    return jax.tree.map(lambda field: jnp.where(owner, field, 0).sum(1), candidates), counts.sum()


@dataclasses.dataclass(frozen=True)
class Walk:
    """The blocks that hold what a task sees: those of the kept keys, then those from its window's first page on."""

    task: Task
    keep_tokens: int
    block_keys: int
    page_size: int

    def length(self) -> Array:
        first_page, stop_page = covering(self._first_key(), self.task.stop, self.page_size)
        return self.kept_length() + _pieces(stop_page - first_page, self.block_keys // self.page_size)

    def kept_length(self) -> Array | int:
        return _pieces(self._kept_stop(), self.block_keys) if self.keep_tokens else 0

    def block(self, index: Array | int) -> Block:
        """The block at `index`. It is empty for a task that has nothing to do."""
        start, stop = self._first_key(), self.task.stop
        if self.keep_tokens:
            kept = index < self.kept_length()
            start, stop = jnp.where(kept, 0, start), jnp.where(kept, self._kept_stop(), stop)
            index = jnp.where(kept, index, index - self.kept_length())
        origin = jnp.int32((start & -self.page_size) + index * self.block_keys)
        start = origin if self.task.first_key is None else jnp.maximum(start, origin)
        return Block(self.task.request, origin, start, jnp.minimum(stop, origin + self.block_keys))

    def written_in(self, block: Block) -> Block:
        """The part of `block` that the task writes, which may be empty."""
        first_write = self.task.start if self.task.first_write is None else self.task.first_write
        return block._replace(start=jnp.maximum(block.start, first_write))

    def _first_key(self) -> Array | int:
        return 0 if self.task.first_key is None else self.task.first_key

    def _kept_stop(self) -> Array:
        return jnp.minimum(self.task.stop, self.keep_tokens)


def covering(start: Array | int, stop: Array, size: int) -> tuple[Array | int, Array]:
    """The range of pieces of `size`, a power of two, that covers `start:stop`. It is empty if that is."""
    bits = size.bit_length() - 1
    return start >> bits, jnp.where(start < stop, (stop + size - 1) >> bits, start >> bits)


def share_a_page(block: Block, other: Block, page_size: int) -> Array:
    (first, stop), (other_first, other_stop) = (covering(side.start, side.stop, page_size) for side in (block, other))
    return (block.request == other.request) & (jnp.maximum(first, other_first) < jnp.minimum(stop, other_stop))


def _pieces(count: Array, size: int) -> Array:
    return lax.div(count + size - 1, size)
