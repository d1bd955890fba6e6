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
from jaxtyping import Array, Float, Int, Shaped

from mirjax_kernels.attention import pallas_tpu_quantized as quantized
from mirjax_kernels.attention.layout import Pages, Sight
from mirjax_kernels.attention.pallas_tpu_tasks import LANES, SUBLANES, Block, Task, Walk, covering, share_a_page
from mirjax_kernels.attention.quantized import page_size_of

STRIP = 16  # The fewest slots of a page that can be written alone: a register holds 16 rows of bfloat16.
CODE_STRIP = 32  # The same for 8-bit pages.

_HIDDEN = -1e30  # The score of a masked key. It is finite, so that a row with no visible key gives no NaN.
_LOG2_E = math.log2(math.e)
_TEMPORARY_BYTES = 16 << 20  # Vector memory for the scores and whatever else does not fit in registers.

Ref = Any


class Tiles(NamedTuple):
    """The kernel's tile sizes."""

    tokens: int  # Packed tokens in a tile: 1, or a power of two from STRIP.
    keys: int  # Positions in a block: a multiple of a page and of LANES.
    kv_heads: int  # K/V heads whose work is unrolled together: a divisor of their number.


def run_tasks(
    tasks: Task,
    count: Int[Array, ""],
    block_tables: Int[Array, "requests max_pages"],
    page_offset: Int[Array, ""],
    queries: Float[Array, "tiles kv_heads rows width"],
    new: Float[Array, "tiles kv_heads tile_tokens two_dim"],
    new_scales: Shaped[Array, "tiles kv_heads scale_rows two_dim"] | None,
    sight: Sight,
    pages: Pages,
    *,
    tiles: Tiles,
    scale: float,
    buffer_bytes: int,
    interpret: bool,
) -> tuple[Float[Array, "tiles kv_heads rows width"], Pages]:
    """Runs the first `count` tasks, which an empty one must follow. Outputs of no task are undefined.

    Row `r` of a tile belongs to its token `r % tiles.tokens`. Queries multiply the first `width` lanes of a page, and
    weights the last `width`. At head size 64 both are all 128 lanes, so nothing is shuffled: the second half of a query
    must then be zero, and only the second half of an output has a meaning.

    For 8-bit pages, `new` holds the bytes of the codes as signed numbers, and `new_scales` is from `as_scale_rows`.
    """
    (_, kv_heads, rows, width), scale_buffers = queries.shape, None
    if new_scales is not None:
        scale_buffers = pltpu.VMEM((2, tiles.keys // page_size_of(pages), *new_scales.shape[1:]), pages.dtype)

    def tile_of(array: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, *array.shape[1:]), lambda index, tasks, *_: (tasks.tile[index], 0, 0, 0))

    scalars = tasks, block_tables, page_offset[None]
    inputs = queries, new, new_scales, sight, pages
    in_place = pl.BlockSpec(memory_space=pl.ANY)
    sight_specs = dataclasses.replace(
        sight,
        sinks=jax.tree.map(lambda _: pl.BlockSpec(memory_space=pltpu.VMEM), sight.sinks),
        kept_q=jax.tree.map(tile_of, sight.kept_q),
    )
    return pl.pallas_call(
        lambda *refs: _Kernel(tiles, scale, *refs).run_task(pl.program_id(0)),
        out_shape=tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (queries, pages)),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=(jnp.maximum(count, 1),),
            in_specs=(tile_of(queries), tile_of(new), jax.tree.map(tile_of, new_scales), sight_specs, in_place),
            out_specs=(tile_of(queries), in_place),
            scratch_shapes=(
                pltpu.VMEM((2, kv_heads, tiles.keys, pages.shape[-1]), pages.dtype),
                scale_buffers,
                pltpu.SMEM((1,), jnp.int32),
                pltpu.SemaphoreType.DMA((2,)),
                pltpu.SemaphoreType.DMA(()),
                pltpu.VMEM((kv_heads, rows, LANES), jnp.float32),
                pltpu.VMEM((kv_heads, rows, LANES), jnp.float32),
                pltpu.VMEM((kv_heads, rows, width), jnp.float32),
            ),
        ),
        input_output_aliases={len(jax.tree.leaves((scalars, inputs))) - 1: 1},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary",), vmem_limit_bytes=buffer_bytes + _TEMPORARY_BYTES
        ),
        interpret=pltpu.InterpretParams() if interpret else False,
        name="paged_attention_decode" if tiles.tokens == 1 else "paged_attention_prefill",
    )(*scalars, *inputs)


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
    new_scales: Ref  # This and `scale_buffers` are None unless the pages are in 8 bits.
    sight: Sight
    aliased_pages: Ref  # The same memory as `pages`, through which all reads and writes go.

    out: Ref
    pages: Ref

    buffers: Ref
    scale_buffers: Ref  # The rows of scales of each page in each buffer.
    first_buffer: Ref  # Which buffer the next task's first block arrives in.
    fetched: Ref
    written: Ref
    maximum: Ref  # The running softmax, in base 2. This and the denominator repeat across the lanes.
    denominator: Ref
    numerator: Ref

    def run_task(self, index: Array) -> None:
        walk, following = self.walk_of(index), self.walk_of(index + 1)

        @pl.when(index == 0)
        def _() -> None:
            self.first_buffer[0] = 0
            self.fetch(walk.block(0), 0)

        self.begin_softmax()
        run_block = functools.partial(self.run_block, walk, following.block(0))
        self.first_buffer[0] = lax.fori_loop(0, walk.length(), run_block, self.first_buffer[0])
        self.finish_softmax(walk.task)

    def walk_of(self, index: Array) -> Walk:
        task = jax.tree.map(lambda field: field[index], self.tasks)
        return Walk(task, self.sight.keep_tokens, self.tiles.keys, self.page_size)

    def run_block(self, walk: Walk, after_last: Block, index: Array, buffer: Array) -> Array:
        """Attends to the block that is being fetched into `buffer`, and prefetches the next one."""
        task, block, last = walk.task, walk.block(index), index + 1 == walk.length()
        next_block = jax.tree.map(functools.partial(lax.select, last), after_last, walk.block(index + 1))
        accumulate = functools.partial(self.accumulate, task, block, buffer)
        # A request's next tile, or the window after its kept keys, can begin in a page that is written here.
        written = walk.written_in(block)
        rereads = share_a_page(written, next_block, self.page_size)

        def write_and_attend() -> None:
            _for_pieces(written, self.strip, functools.partial(self.write_strip, task, written, buffer))
            if self.is_quantized:
                _for_pieces(written, self.page_size, functools.partial(self.write_scales, task, written, buffer))
            if self.sight.keep_tokens:
                lax.cond(index < walk.kept_length(), lambda: accumulate(kept=True), accumulate)
            else:
                accumulate()
            # The writes read this buffer, so they must end before the next block prefetches its successor.
            _for_pieces(written, self.strip, lambda first: self.strip_copy(block, buffer, first).wait())
            if self.is_quantized:
                _for_pieces(written, self.page_size, lambda first: self.scales_copy(block, buffer, first).wait())
            pl.when(rereads)(lambda: self.fetch(next_block, 1 - buffer))

        pl.when(~rereads)(lambda: self.fetch(next_block, 1 - buffer, unroll=True))
        self.await_pages(block, buffer)
        if self.sight.window is not None and self.sight.window <= self.tiles.keys:
            write_and_attend()  # No block lies wholly inside so short a window.
        else:
            lax.cond(self.needs_no_mask(task, block), lambda: accumulate(masked=False), write_and_attend)
        return 1 - buffer

    def needs_no_mask(self, task: Task, block: Block) -> Array:
        """Whether the whole buffer lies before every token of the task, and inside the window of each."""
        past = block.origin + self.tiles.keys <= task.start
        if task.first_key is None:
            return past
        return past & (block.origin >= self.sight.window_start(task.stop - 1, task.first_key))

    # Moving pages.

    @property
    def page_size(self) -> int:
        return page_size_of(self.pages)

    @property
    def is_quantized(self) -> bool:
        return self.scale_buffers is not None

    @property
    def strip(self) -> int:
        return CODE_STRIP if self.is_quantized else STRIP

    def fetch(self, block: Block, buffer: Array | int, *, unroll: bool = False) -> None:
        """Starts the copy of each page that holds a key of `block`.

        A copy's address is a long chain of scalar steps, and chains overlap only if they are unrolled.
        """
        first, stop = covering(block.start, block.stop, self.page_size)
        most = self.tiles.keys // self.page_size

        def start(nth: Array) -> None:
            target = self.buffers.at[buffer, :, _aligned(nth * self.page_size, self.page_size)]
            page, fetched = self.page_at(block, first + nth), self.fetched.at[buffer]
            if self.is_quantized:
                page, scales = page.at[:, : self.page_size], page.at[:, self.page_size :]
                pltpu.make_async_copy(scales, self.scale_buffers.at[buffer, nth], fetched).start()
            pltpu.make_async_copy(page, target, fetched).start()

        if unroll:
            whole = stop - first == most
            lax.cond(whole, lambda: pl.loop(0, most, unroll=True)(start), lambda: pl.loop(0, stop - first)(start))
        else:
            pl.loop(0, stop - first)(start)

    def await_pages(self, block: Block, buffer: Array) -> None:
        """Waits for a buffer's pages. A semaphore counts bytes, so one wait serves all the copies that fill it."""
        first, stop = covering(block.start, block.stop, self.page_size)

        def wait(slots: int) -> None:
            part = self.buffers.at[buffer, :, :slots]
            pltpu.make_async_copy(part, part, self.fetched.at[buffer]).wait()
            if self.is_quantized:
                part = self.scale_buffers.at[buffer, : slots // self.page_size]
                pltpu.make_async_copy(part, part, self.fetched.at[buffer]).wait()

        lax.cond(
            (stop - first) * self.page_size == self.tiles.keys,
            lambda: wait(self.tiles.keys),
            lambda: pl.loop(first, stop)(lambda _: wait(self.page_size)),
        )

    def write_strip(self, task: Task, written: Block, buffer: Array, first: Array) -> None:
        """Merges new K/V into the buffered strip at position `first`, and starts its copy to the page."""
        strip = buffer, slice(None), _aligned(first - written.origin, self.strip)
        old = self.buffers[strip]
        positions = first + lax.broadcasted_iota(jnp.int32, old.shape, 1)
        is_new = (positions >= written.start) & (positions < written.stop)
        if self.is_quantized:
            halves = [self.new_strip(first - task.origin + row).astype(jnp.float32) for row in (0, STRIP)]
            new = jnp.concatenate(halves, axis=1).astype(jnp.int32)
            self.buffers[strip] = quantized.as_bytes(jnp.where(is_new, new, quantized.as_words(old)), old.dtype)
        else:
            self.buffers[strip] = jnp.where(is_new, self.new_strip(first - task.origin), old)
        self.strip_copy(written, buffer, first).start()

    def write_scales(self, task: Task, written: Block, buffer: Array, first: Array) -> None:
        """Merges new scales into those of the buffered page at position `first`, and starts their copy to the page."""
        scales = self.scale_buffers.at[buffer, self.pages_in(first - written.origin)]
        slots = (position - first for position in (task.origin, written.start, written.stop))
        scales[...] = quantized.merge_scales(scales[...], self.new_scales[...], self.page_size, *slots)
        self.scales_copy(written, buffer, first).start()

    def new_strip(self, token: Array) -> Array:
        """The new K/V of STRIP tokens from `token`, which may be negative. Any outside the tile are junk."""
        kv_heads, tokens, two_dim = self.new.shape
        shape = kv_heads, STRIP, two_dim
        if tokens == 1:
            return jnp.broadcast_to(self.new[...], shape)
        # Loads must be aligned, so it is pieced together from two strips. Only 32-bit rows can be rotated.
        low, high = (
            self.new[:, _aligned(at & (tokens - STRIP), STRIP)].astype(jnp.float32) for at in (token, token + STRIP)
        )
        rotated = jnp.where(lax.broadcasted_iota(jnp.int32, shape, 1) >= (token & (STRIP - 1)), low, high)
        return pltpu.roll(rotated, -token & (STRIP - 1), axis=1).astype(self.new.dtype)

    def strip_copy(self, block: Block, buffer: Array, first: Array) -> Any:
        source = self.buffers.at[buffer, :, _aligned(first - block.origin, self.strip)]
        page = self.page_at(block, self.pages_in(first))
        target = page.at[:, _aligned(first & (self.page_size - 1), self.strip)]
        return pltpu.make_async_copy(source, target, self.written)

    def scales_copy(self, block: Block, buffer: Array, first: Array) -> Any:
        source = self.scale_buffers.at[buffer, self.pages_in(first - block.origin)]
        target = self.page_at(block, self.pages_in(first)).at[:, self.page_size :]
        return pltpu.make_async_copy(source, target, self.written)

    def pages_in(self, slots: Array) -> Array:
        return slots >> (self.page_size.bit_length() - 1)

    def page_at(self, block: Block, entry: Array) -> Ref:
        return self.pages.at[self.block_tables[block.request, entry] + self.page_offset[0]]

    # The online softmax.

    def begin_softmax(self) -> None:
        """Initialises the online softmax. A sink counts as an earlier key whose value is zero."""
        maximum, denominator = jnp.float32(_HIDDEN), 0
        if self.sight.sinks is not None:
            maximum, denominator = jnp.maximum(self.sight.sinks[...] * _LOG2_E, _HIDDEN), 1
        for ref, value in (self.maximum, maximum), (self.denominator, denominator), (self.numerator, 0):
            ref[...] = jnp.full(ref.shape, value, ref.dtype)

    def accumulate(self, task: Task, block: Block, buffer: Array, *, masked: bool = True, kept: bool = False) -> None:
        """Folds a block of the window, or of `kept` keys, into the running softmax."""
        kv_heads, width = self.queries.shape[0], self.queries.shape[-1]
        queries = self.sight.kept_q if kept and self.sight.kept_q is not None else self.queries
        slots = min(self.tiles.keys, pl.cdiv(self.sight.keep_tokens, LANES) * LANES) if kept else self.tiles.keys
        if masked:  # Once for all heads, and as numbers: a TPU has few registers for booleans.
            live, ceiling = self.live_bits(task, block, slots, kept), self.ceiling(task, block, slots, kept)

        @pl.loop(0, kv_heads // self.tiles.kv_heads)
        def _(step: Array) -> None:
            heads = pl.ds(step * self.tiles.kv_heads, self.tiles.kv_heads)
            keys = self.buffers[buffer, heads, :slots, :width]
            values = self.buffers[buffer, heads, :slots, self.buffers.shape[-1] - width :]
            if masked:
                keys, values = _keep_bits(keys, live), _keep_bits(values, live)
            if self.is_quantized:
                keys, values = (quantized.widen_codes(codes, queries.dtype) for codes in (keys, values))
                key_scales, value_scales = self.scales(block, buffer, heads, slots)
                products = _matmul("hrd,hkd->hrk", queries[heads], keys) * key_scales
            else:
                products = _matmul("hrd,hkd->hrk", queries[heads], keys)
            scores = self.sight.scores(products, self.scale, _LOG2_E)
            if masked:
                scores = jnp.minimum(scores, ceiling)

            previous = self.maximum[heads]
            maximum = jnp.maximum(previous, scores.max(-1, keepdims=True))
            weights = jnp.exp2(scores - _widen(maximum, slots))
            decay = jnp.exp2(previous - maximum)
            factors = weights * value_scales if self.is_quantized else weights
            weighted = _matmul("hrk,hkd->hrd", factors.astype(values.dtype), values)
            self.maximum[heads] = maximum
            self.denominator[heads] = decay * self.denominator[heads] + weights.sum(-1, keepdims=True)
            self.numerator[heads] = _widen(decay, width) * self.numerator[heads] + weighted

    def scales(self, block: Block, buffer: Array, heads: Any, slots: int) -> list[Array]:
        """The scales of K and of V, shaped `[heads, 1, slots]`. They are zero in a slot with no key of `block`."""
        pages = [self.scale_buffers[buffer, nth, heads] for nth in range(pl.cdiv(slots, self.page_size))]
        keys = block.origin + lax.broadcasted_iota(jnp.int32, (1, 1, slots), 2)
        live = (keys >= block.start) & (keys < block.stop)
        return [jnp.where(live, scales, 0) for scales in quantized.read_scales(pages, self.page_size, slots)]

    def live_bits(self, task: Task, block: Block, slots: int, kept: bool) -> Array:
        """A bit mask with ones over the slots that hold a key of `block`.

        A slot out of view or a stale buffer may hold NaN, which neither a ceiling nor a weight of zero would cancel.
        """
        keys = block.origin + lax.broadcasted_iota(jnp.int32, (1, slots, LANES), 1)
        live = keys < block.stop
        if not kept and task.first_key is not None:
            live &= keys >= block.start
        bits = jnp.where(live, -1, 0).astype(f"int{8 * self.buffers.dtype.itemsize}")
        return _widen(pltpu.bitcast(bits, jnp.int32), self.queries.shape[-1])

    def ceiling(self, task: Task, block: Block, slots: int, kept: bool) -> Array:
        """The mask as an upper bound on each score: infinity where the row attends to that key, or else `_HIDDEN`."""
        shape = 1, max(self.tiles.tokens, SUBLANES), slots  # These rows repeat for each head of a group.
        rows, keys = self.positions_of(task, shape), block.origin + lax.broadcasted_iota(jnp.int32, shape, 2)
        visible = keys <= rows
        if kept:
            visible &= keys < block.stop
        elif task.first_key is not None:
            visible &= keys >= self.sight.window_start(rows, task.first_key)
        return jnp.concatenate([jnp.where(visible, jnp.inf, _HIDDEN)] * (self.queries.shape[1] // shape[1]), axis=1)

    def finish_softmax(self, task: Task) -> None:
        out = self.numerator[...] * _widen(1 / self.denominator[...], self.out.shape[-1])
        # Tasks that share a tile are consecutive, so it stays in place and holds the earlier ones' rows.
        earlier = self.positions_of(task, out.shape) < task.start
        self.out[...] = jnp.where(earlier, self.out[...], out.astype(self.out.dtype))

    def positions_of(self, task: Task, shape: tuple[int, ...]) -> Array:
        """The position of each row's token, for an array shaped `[heads, rows, any]`."""
        return task.origin + (lax.broadcasted_iota(jnp.int32, shape, 1) & (self.tiles.tokens - 1))


def _for_pieces(block: Block, size: int, body: Callable[[Array], None]) -> None:
    """Calls `body` with the first position of each piece of `size` that holds a key of `block`."""
    pl.loop(*covering(block.start, block.stop, size))(lambda piece: body(piece * size))


def _aligned(first: Array, size: int) -> pl.Slice | slice:
    """`size` rows from `first`, which is a multiple of it."""
    return pl.ds(pl.multiple_of(first, size), size)


def _widen(lanes: Array, width: int) -> Array:
    """Broadcasts a value that repeats across the lanes, by reusing its registers."""
    return jnp.concatenate([lanes] * (width // LANES), axis=-1)


def _keep_bits(array: Array, words: Array) -> Array:
    return pltpu.bitcast(pltpu.bitcast(array, jnp.int32) & words, array.dtype)


def _matmul(subscripts: str, left: Array, right: Array) -> Array:
    # By default a TPU rounds float32 operands to bfloat16.
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)
