"""The Mosaic GPU kernel: flash attention (arXiv 2205.14135) of one tile of rows over one K/V head's pages.

A block is one warpgroup. It walks the visible keys in steps, while TMA fills a ring of buffers ahead of it.

Its four warps drift apart between barriers. Pallas joins them before every copy into shared memory and around
every store to it, and the comments on synchronisation rely on that: never set `unsafe_no_auto_barriers`.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from mirjax_kernels.attention.layout import Pages, Sight
from mirjax_kernels.attention.pallas_gpu_keys import Ref, Ring, Scalar, Span, Tiles, Walk, divide

# Shared memory is swizzled in pieces of 8 rows by 128 bytes, and a copy moves whole pieces.
# So rows are addressed in bands of 8.
ROW_ALIGNMENT = 8
_SWIZZLE_COLUMNS = 64
_TO_BASE_2 = math.log2(math.e)

Rows = Float[Array, "rows kv_heads dim"]
Scores = Float[Array, "rows keys"]


@dataclasses.dataclass(frozen=True)
class TileSizes:
    """Query rows in a tile and keys in a step, both multiples of 64, and buffers in the ring."""

    rows: int
    keys: int
    stages: int


class _Softmax(NamedTuple):
    """The online softmax so far. Scores are in base 2, and the other two are relative to `maximum`."""

    maximum: Float[Array, " rows"]
    denominator: Float[Array, " rows"]
    numerator: Float[Array, "rows dim"]


def attend_tiles(
    q: Rows,
    pages: Pages,
    block_tables: Int[Array, "requests max_pages"],
    page_offset: Scalar,
    tiles: Tiles,
    sight: Sight,
    *,
    sizes: TileSizes,
    group: int,
    scale: float,
    interpret: bool,
) -> Rows:
    """Runs a block for each tile and K/V head. `sight.kept_q` is laid out as `q` is.

    Rows of no request come back undefined.
    """
    _, kv_heads, page_size, width = pages.shape
    swizzled = plgpu.TilingTransform((ROW_ALIGNMENT, _SWIZZLE_COLUMNS)), plgpu.SwizzleTransform(128)
    copies = sizes.keys // math.gcd(sizes.keys, page_size)
    kernel = plgpu.kernel(
        functools.partial(_block, sizes=sizes, group=group, scale=scale),
        out_type=jax.ShapeDtypeStruct(q.shape, q.dtype),
        scratch_types=(
            plgpu.SMEM((sizes.rows, width // 2), q.dtype, transforms=swizzled),
            plgpu.SMEM((sizes.stages, sizes.keys, width), q.dtype, transforms=swizzled),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=copies, num_barriers=sizes.stages),
        ),
        grid=(len(tiles.request) * kv_heads,),
        grid_names=("block",),
        kernel_name="paged_attention",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            # A row never spans warps, so its reductions need no shared memory.
            reduction_scratch_bytes=0,
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup,
        ),
        interpret=_interpreter() if interpret else None,
    )
    # A TMA descriptor has five axes at most, and tiling adds two. Its strides are 64-bit, so any pool fits.
    by_head = pages.reshape(-1, page_size, width)
    return kernel(q, by_head, block_tables.astype(jnp.int32), page_offset[None], tiles, sight)


def _interpreter() -> Any:
    """Imports on use: the module is private, and a real GPU should not depend on it."""
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams()


def _block(
    q: Ref,
    pages: Ref,
    block_tables: Ref,
    page_offset: Ref,
    tiles: Tiles,
    sight: Sight,
    out: Ref,
    q_buffer: Ref,
    kv_buffers: Ref,
    q_arrived: Ref,
    kv_arrived: Ref,
    *,
    sizes: TileSizes,
    group: int,
    scale: float,
) -> None:
    _, kv_heads, dim = q.shape
    index, head = divide(lax.axis_index("block"), kv_heads)
    tile = jax.tree.map(lambda field: field[index], tiles)
    walk = Walk(tile, sight, sizes.keys, pages.shape[1])
    ring = Ring(pages, block_tables, kv_buffers, kv_arrived, walk, page_offset[0] * kv_heads + head, kv_heads)

    def fetch_queries(source: Ref) -> None:
        rows = pl.ds(tile.first_band * ROW_ALIGNMENT, sizes.rows)
        plgpu.copy_gmem_to_smem(source.at[rows, head], q_buffer, q_arrived)

    def attend_step(step: Scalar, softmax: _Softmax) -> _Softmax:
        span = walk.span(step)
        # `q` takes over the buffer of `kept_q`, as a second buffer would leave room for only one block in a core.
        when_queries_change = pl.when(sight.kept_q is not None and step == walk.kept_steps - 1)
        # The table is read a step's work before the copy that needs it, which hides the latency.
        refill = ring.locate(step + sizes.stages)
        keys, values = ring.wait(step)
        pl.when(span.overhangs(sizes.keys))(lambda: _clear_outside(values, span))
        scores = _scores(q_buffer, keys) * (scale * _TO_BASE_2)
        # Each warp has awaited the last matmul of `kept_q`, and the warps join before the copy. So the buffer has
        # no reader, and every warp has seen the barrier's first phase before its second can end.
        when_queries_change(lambda: fetch_queries(q))
        softmax = _accumulate(softmax, _mask(scores, span, tile, group), values)
        # Each warp has awaited both matmuls, and the warps join before the copy: the buffer has no reader.
        pl.when(step + sizes.stages < walk.steps)(lambda: ring.fetch(step + sizes.stages, refill))
        # Awaited in the step that began the copy, since `_store` writes to this buffer if no step follows.
        when_queries_change(lambda: plgpu.barrier_wait(q_arrived))
        return softmax

    @pl.when(walk.steps > 0)
    def attend_tile() -> None:
        # Every row sees key 0 if it is kept, so with `kept_q` the first step is always over kept keys.
        fetch_queries(q if sight.kept_q is None else sight.kept_q)
        pl.loop(0, jnp.minimum(walk.steps, sizes.stages))(lambda step: ring.fetch(step, ring.locate(step)))
        softmax = _empty_softmax(sizes.rows, dim)
        if sight.sinks is not None:
            softmax = _meet_sinks(softmax, [sight.sinks[head * group + i] for i in range(group)], tile.rank)
        plgpu.barrier_wait(q_arrived)
        # Exactly the steps below `walk.steps` are fetched and awaited, so no copy outlives the block.
        softmax = lax.fori_loop(0, walk.steps, attend_step, softmax)
        result = softmax.numerator * _along_rows(1 / softmax.denominator, dim)
        _store(result, q_buffer, out, tile, head)


def _clear_outside(values: Ref, span: Span) -> None:
    """Zeroes the values that do not count. They may be NaN, which a weight of zero would not hide."""
    keys, dim = values.shape
    slots = _iota((keys, _SWIZZLE_COLUMNS), 0)
    live = slots < span.end - span.first
    if span.start is not None:
        live &= slots >= span.start - span.first
    # A strip at a time, since the numerator leaves few registers.
    for column in range(0, dim, _SWIZZLE_COLUMNS):
        strip = slice(column, column + _SWIZZLE_COLUMNS)
        values[:, strip] = jnp.where(live, values[:, strip], 0)
    # This fence puts the stores before what follows in the async proxy: wgmma's reads, and the copy that
    # refills the buffer.
    plgpu.commit_smem()


def _scores(queries: Ref, keys: Ref) -> Scores:
    def multiply(accumulator: Ref) -> Scores:
        plgpu.wgmma(accumulator, queries, keys.transpose((1, 0)))
        return accumulator[...]  # Reading an accumulator awaits its matmul.

    return pl.run_scoped(multiply, plgpu.ACC((queries.shape[0], keys.shape[0]), jnp.float32))


def _mask(scores: Scores, span: Span, tile: Tiles, group: int) -> Scores:
    """Hides the keys that each row does not see. A step that every live row sees whole skips the work."""
    keys = scores.shape[1]

    def mask() -> Scores:
        # Key `j` is compared as rank `j * group`, the first of its position, which saves a division for each row.
        key_ranks, ranks = (span.first + _iota(scores.shape, 1)) * group, tile.rank + _iota(scores.shape, 0)
        if span.start is None:
            return jnp.where(key_ranks <= ranks, scores, -jnp.inf)
        oldest, newest = span.start * group, jnp.minimum(ranks, (span.end - 1) * group)
        if span.window is not None:
            oldest = jnp.maximum(oldest, ranks - (span.window * group - 1))
        return jnp.where((key_ranks >= oldest) & (key_ranks <= newest), scores, -jnp.inf)

    needed = (span.first + keys - 1) * group > tile.rank
    if span.start is not None:
        needed |= span.overhangs(keys)
    if span.window is not None:
        needed |= span.first < tile.key_end - span.window
    return lax.cond(needed, mask, lambda: scores)


def _empty_softmax(rows: int, dim: int) -> _Softmax:
    # The maximum starts finite, so that a step in which a row sees no key gives weights of 0, not NaN.
    return _Softmax(
        maximum=jnp.full(rows, jnp.finfo(jnp.float32).min),
        denominator=jnp.zeros(rows, jnp.float32),
        numerator=plgpu.layout_cast(jnp.zeros((rows, dim), jnp.float32), plgpu.Layout.WGMMA),
    )


def _meet_sinks(empty: _Softmax, logits: list[Float[Array, ""]], rank: Scalar) -> _Softmax:
    """A sink is a key that has already been met, with no value. `logits` has one for each head of the group."""
    _, heads = divide(rank + _count(len(empty.maximum), 0), len(logits))
    maximum = empty.maximum
    for head, logit in enumerate(logits):
        maximum = jnp.where(heads == head, logit * _TO_BASE_2, maximum)
    return _Softmax(jnp.maximum(maximum, empty.maximum), empty.denominator + 1, empty.numerator)


def _accumulate(softmax: _Softmax, scores: Scores, values: Ref) -> _Softmax:
    keys, dim = values.shape
    maximum = jnp.maximum(softmax.maximum, scores.max(1))
    decay = jnp.exp2(softmax.maximum - maximum)
    weights = jnp.exp2(scores - _along_rows(maximum, keys))
    denominator = softmax.denominator * decay + weights.sum(1)
    narrow = weights.astype(values.dtype)
    # `run_state` awaits the matmul before it returns the accumulator's value.
    numerator = pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, narrow, values))(
        plgpu.ACC.init(softmax.numerator * _along_rows(decay, dim))
    )
    return _Softmax(maximum, denominator, numerator)


def _store(result: Float[Array, "rows dim"], buffer: Ref, out: Ref, tile: Tiles, head: Scalar) -> None:
    """Writes the tile's live bands, by way of the queries' buffer, whose every matmul has been awaited."""
    buffer[...] = result.astype(buffer.dtype)
    plgpu.commit_smem()  # TMA too reads through the async proxy.

    @pl.loop(0, tile.bands)
    def store_band(band: Scalar) -> None:
        plgpu.copy_smem_to_gmem(
            buffer.at[pl.ds(band * ROW_ALIGNMENT, ROW_ALIGNMENT)],
            out.at[pl.ds((tile.first_band + band) * ROW_ALIGNMENT, ROW_ALIGNMENT), head],
        )

    # The next block takes over this shared memory, so the copies must be done before this one ends.
    plgpu.wait_smem_to_gmem(0)


def _iota(shape: tuple[int, ...], axis: int) -> Int[Array, "rows columns"]:
    """Broadcast from one axis. In a 2-D iota LLVM misses that entries repeat, and holds so many that some spill."""
    return lax.broadcast_in_dim(_count(shape[axis], axis), shape, [axis])


def _count(length: int, axis: int) -> Int[Array, " length"]:
    """`arange(length)`, spread over the threads as that axis of a matmul's result is."""
    return plgpu.broadcasted_iota(jnp.int32, (length,), 0, layout=plgpu.Layout.WGMMA.reduce(1 - axis))


def _along_rows(x: Float[Array, " rows"], columns: int) -> Float[Array, "rows columns"]:
    return lax.broadcast_in_dim(x, (len(x), columns), [0])
