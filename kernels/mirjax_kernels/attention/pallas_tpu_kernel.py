"""The TPU kernel: flash attention over blocks of pages, with the K/V write fused in.

The grid is a list of tasks. Pallas moves each task's tile of queries, new K/V and outputs. The kernel moves
the pages itself, a block at a time into one of two buffers, and is always a block ahead, across tasks too.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from mirjax_kernels.attention.layout import Pages

SUBLANES, LANES = 8, 128
STRIP = 16  # The fewest slots of a page that can be written alone: a register holds 16 rows of bfloat16.

_HIDDEN = -1e30  # The score of a masked key. It is finite, so that a row with no visible key gives no NaN.
_TEMPORARY_BYTES = 16 << 20  # Vector memory for the scores and whatever else does not fit in registers.

Ref = Any


@dataclasses.dataclass(frozen=True)
class Tiles:
    """How much the kernel takes at once."""

    tokens: int  # Packed tokens in a tile: 1, or a power of two from STRIP.
    keys: int  # Positions in a block: a power of two, no less than a page or LANES.
    kv_heads: int  # K/V heads whose work is unrolled together: a divisor of their number.


class Task(NamedTuple):
    """The tokens of one request in one tile. They have the positions `start:stop`."""

    request: Array
    tile: Array
    origin: Array  # The position that the tile's first token would have, if it belonged to the request.
    start: Array
    stop: Array


def run_tasks(
    tasks: Task,
    count: Int[Array, ""],
    block_tables: Int[Array, "requests max_pages"],
    page_offset: Int[Array, ""],
    queries: Float[Array, "tiles kv_heads rows width"],
    new: Float[Array, "tiles kv_heads tile_tokens two_dim"],
    pages: Pages,
    *,
    tiles: Tiles,
    scale: float,
    buffer_bytes: int,
    interpret: bool,
) -> tuple[Float[Array, "tiles kv_heads rows width"], Pages]:
    """Runs the first `count` tasks, which an empty one must follow. Outputs of no task are undefined.

    Row `r` of a tile belongs to its token `r % tiles.tokens`. Queries meet the first `width` lanes of a page,
    and weights the last `width`. At head size 64 both are all 128 lanes, so nothing is shuffled: the second
    half of a query must then be zero, and only the second half of an output has a meaning.
    """
    _, kv_heads, rows, width = queries.shape

    def tile_of(array: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, *array.shape[1:]), lambda index, tasks, *_: (tasks.tile[index], 0, 0, 0))

    scalars = tasks, block_tables, page_offset[None]
    in_place = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(
        lambda *refs: _Kernel(tiles, scale, *refs).run_task(pl.program_id(0)),
        out_shape=tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (queries, pages)),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=(jnp.maximum(count, 1),),
            in_specs=(tile_of(queries), tile_of(new), in_place),
            out_specs=(tile_of(queries), in_place),
            scratch_shapes=(
                pltpu.VMEM((2, kv_heads, tiles.keys, pages.shape[-1]), pages.dtype),
                pltpu.SMEM((1,), jnp.int32),
                pltpu.SemaphoreType.DMA((2,)),
                pltpu.SemaphoreType.DMA(()),
                pltpu.VMEM((kv_heads, rows, LANES), jnp.float32),
                pltpu.VMEM((kv_heads, rows, LANES), jnp.float32),
                pltpu.VMEM((kv_heads, rows, width), jnp.float32),
            ),
        ),
        input_output_aliases={len(jax.tree.leaves(scalars)) + 2: 1},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary",), vmem_limit_bytes=buffer_bytes + _TEMPORARY_BYTES
        ),
        interpret=pltpu.InterpretParams() if interpret else False,
        name="paged_decode" if tiles.tokens == 1 else "paged_prefill",
    )(*scalars, queries, new, pages)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """The kernel's settings, then its references in the order that `pallas_call` passes them."""

    tiles: Tiles
    scale: float

    tasks: Task
    block_tables: Ref
    page_offset: Ref
    queries: Ref
    new: Ref
    aliased_pages: Ref  # The same memory as `pages`, through which all reads and writes go.

    out: Ref
    pages: Ref

    buffers: Ref
    first_buffer: Ref  # Which buffer the next task's first block arrives in.
    fetched: Ref
    written: Ref
    maximum: Ref  # The running softmax, in base 2. This and the denominator repeat across the lanes.
    denominator: Ref
    numerator: Ref

    def run_task(self, index: Array) -> None:
        task, following = (Task(*(field[at] for field in self.tasks)) for at in (index, index + 1))

        @pl.when(index == 0)
        def _() -> None:
            self.first_buffer[0] = 0
            self.fetch(task, self.blocks_of(task)[0], 0, _start)

        self.begin_softmax()
        run_block = functools.partial(self.run_block, task, following)
        self.first_buffer[0] = lax.fori_loop(*self.blocks_of(task), run_block, self.first_buffer[0])
        self.finish_softmax(task)

    def run_block(self, task: Task, following: Task, block: Array, buffer: Array) -> Array:
        """Attends to a block that is on its way into `buffer`, and sends for the next one."""
        last = block + 1 == self.blocks_of(task)[1]
        next_task = Task(*(lax.select(last, *pair) for pair in zip(following, task, strict=True)))
        next_block = lax.select(last, self.blocks_of(following)[0], block + 1)
        fetch_next = functools.partial(self.fetch, next_task, next_block, 1 - buffer, _start)
        # A request's next tile can begin with this very block, and must then see what is written to it here.
        rereads = (next_task.request == task.request) & (next_block == block)

        def attend_to_past() -> None:
            self.accumulate(task, block, buffer, masked=False)

        def write_and_attend() -> None:
            self.for_new_strips(task, block, functools.partial(self.write_strip, task, buffer))
            self.accumulate(task, block, buffer, masked=True)
            # The writes read this buffer, so they must end before the next block sends for its successor.
            self.for_new_strips(task, block, lambda first: self.strip_copy(task, buffer, first).wait())
            pl.when(rereads)(fetch_next)

        pl.when(~rereads)(fetch_next)
        self.fetch(task, block, buffer, _wait)
        lax.cond((block + 1) * self.tiles.keys <= task.start, attend_to_past, write_and_attend)
        return 1 - buffer

    # Moving pages.

    def visible_keys(self, task: Task) -> tuple[Array, Array]:
        """The range of positions that any token of the task attends to. No page outside it is fetched."""
        return jnp.int32(0), task.stop

    def blocks_of(self, task: Task) -> tuple[Array, Array]:
        return _covering(*self.visible_keys(task), self.tiles.keys)

    def fetch(self, task: Task, block: Array, buffer: Array | int, action: Callable[[Any], None]) -> None:
        """Starts, or waits for, the copy of each page of `block` that the task can see."""
        page_size = self.pages.shape[2]

        def copy_page(first: Array) -> None:
            target = self.buffers.at[buffer, :, _aligned(first, page_size, within=self.tiles.keys)]
            action(pltpu.make_async_copy(self.page_at(task, first), target, self.fetched.at[buffer]))

        self.for_pieces(block, *self.visible_keys(task), page_size, copy_page)

    def write_strip(self, task: Task, buffer: Array, first: Array) -> None:
        """Merges new K/V into the buffered strip at position `first`, and starts its copy to the page."""
        strip = buffer, slice(None), _aligned(first, STRIP, within=self.tiles.keys)
        old = self.buffers[strip]
        positions = first + lax.broadcasted_iota(jnp.int32, old.shape, 1)
        is_new = (positions >= task.start) & (positions < task.stop)
        self.buffers[strip] = jnp.where(is_new, self.new_strip(first - task.origin), old)
        self.strip_copy(task, buffer, first).start()

    def new_strip(self, token: Array) -> Array:
        """The new K/V of STRIP tokens from `token`, which may be negative. Any outside the tile are junk."""
        kv_heads, tokens, two_dim = self.new.shape
        shape = kv_heads, STRIP, two_dim
        if tokens == 1:
            return jnp.broadcast_to(self.new[...], shape)
        # Loads must be aligned, so it is pieced together from two strips. Only 32-bit rows can be rotated.
        low, high = (
            self.new[:, _aligned(at & -STRIP, STRIP, within=tokens)].astype(jnp.float32)
            for at in (token, token + STRIP)
        )
        rotated = jnp.where(lax.broadcasted_iota(jnp.int32, shape, 1) >= (token & (STRIP - 1)), low, high)
        return pltpu.roll(rotated, -token & (STRIP - 1), axis=1).astype(self.new.dtype)

    def strip_copy(self, task: Task, buffer: Array, first: Array) -> Any:
        source = self.buffers.at[buffer, :, _aligned(first, STRIP, within=self.tiles.keys)]
        target = self.page_at(task, first).at[:, _aligned(first, STRIP, within=self.pages.shape[2])]
        return pltpu.make_async_copy(source, target, self.written)

    def page_at(self, task: Task, position: Array) -> Ref:
        entry = lax.div(position, self.pages.shape[2])
        return self.pages.at[self.block_tables[task.request, entry] + self.page_offset[0]]

    def for_new_strips(self, task: Task, block: Array, body: Callable[[Array], None]) -> None:
        self.for_pieces(block, task.start, task.stop, STRIP, body)

    def for_pieces(self, block: Array, start: Array, stop: Array, size: int, body: Callable[[Array], None]) -> None:
        """Calls `body` with the first position of each piece of `block` that overlaps `start:stop`."""
        start = jnp.maximum(start, block * self.tiles.keys)
        stop = jnp.minimum(stop, (block + 1) * self.tiles.keys)
        pl.loop(*_covering(start, stop, size))(lambda piece: body(piece * size))

    # The online softmax.

    def begin_softmax(self) -> None:
        for ref, value in (self.maximum, _HIDDEN), (self.denominator, 0), (self.numerator, 0):
            ref[...] = jnp.full(ref.shape, value, ref.dtype)

    def accumulate(self, task: Task, block: Array, buffer: Array, *, masked: bool) -> None:
        """Folds a block into the running softmax. Unless it is `masked`, every query must see all of it."""
        kv_heads, width = self.queries.shape[0], self.queries.shape[-1]
        first_key = block * self.tiles.keys

        @pl.loop(0, kv_heads // self.tiles.kv_heads)
        def _(step: Array) -> None:
            heads = pl.ds(step * self.tiles.kv_heads, self.tiles.kv_heads)
            keys = self.buffers[buffer, heads, :, :width]
            values = self.buffers[buffer, heads, :, self.buffers.shape[-1] - width :]
            scores = _matmul("hrd,hkd->hrk", self.queries[heads], keys) * (self.scale * math.log2(math.e))
            if masked:
                key_positions = first_key + lax.broadcasted_iota(jnp.int32, scores.shape, 2)
                scores = jnp.where(key_positions <= self.positions_of(task, scores.shape), scores, _HIDDEN)
                # A weight of zero does not cancel the NaN that an unused slot or a stale buffer may hold.
                live = lax.broadcasted_iota(jnp.int32, values.shape, 1) < task.stop - first_key
                values = jnp.where(live, values, 0)

            previous = self.maximum[heads]
            maximum = jnp.maximum(previous, scores.max(-1, keepdims=True))
            weights = jnp.exp2(scores - _widen(maximum, self.tiles.keys))
            decay = jnp.exp2(previous - maximum)
            weighted = _matmul("hrk,hkd->hrd", weights.astype(values.dtype), values)
            self.maximum[heads] = maximum
            self.denominator[heads] = decay * self.denominator[heads] + weights.sum(-1, keepdims=True)
            self.numerator[heads] = _widen(decay, width) * self.numerator[heads] + weighted

    def finish_softmax(self, task: Task) -> None:
        out = self.numerator[...] * _widen(1 / self.denominator[...], self.out.shape[-1])
        # Tasks that share a tile are consecutive, so it stays in place and holds the earlier ones' rows.
        earlier = self.positions_of(task, out.shape) < task.start
        self.out[...] = jnp.where(earlier, self.out[...], out.astype(self.out.dtype))

    def positions_of(self, task: Task, shape: tuple[int, ...]) -> Array:
        """The position of each row's token, for an array shaped `[heads, rows, any]`."""
        return task.origin + (lax.broadcasted_iota(jnp.int32, shape, 1) & (self.tiles.tokens - 1))


def _start(copy: Any) -> None:
    copy.start()


def _wait(copy: Any) -> None:
    copy.wait()


def _covering(start: Array, stop: Array, size: int) -> tuple[Array, Array]:
    """The range of pieces of `size` that covers `start:stop`."""
    return lax.div(start, size), lax.div(stop + size - 1, size)


def _aligned(first: Array, size: int, *, within: int) -> pl.Slice | slice:
    """`size` rows from `first % within`, where `size` divides `first` and `within` is a power of two."""
    return pl.ds(pl.multiple_of(first & (within - 1), size), size)


def _widen(lanes: Array, width: int) -> Array:
    """Broadcasts a value that repeats across the lanes, by reusing its registers."""
    return jnp.concatenate([lanes] * (width // LANES), axis=-1)


def _matmul(subscripts: str, left: Array, right: Array) -> Array:
    # By default a TPU rounds float32 operands to bfloat16.
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)
