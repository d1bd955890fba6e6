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

from mirjax_kernels.attention.layout import Pages

# Shared memory is swizzled in pieces of 8 rows by 128 bytes, and a copy moves whole pieces.
# So rows are addressed in bands of 8.
ROW_ALIGNMENT = 8
_SWIZZLE_COLUMNS = 64

Ref = Any
Scalar = Int[Array, ""]
Rows = Float[Array, "rows kv_heads dim"]
Scores = Float[Array, "rows keys"]


@dataclasses.dataclass(frozen=True)
class TileSizes:
    """Query rows in a tile and keys in a step, both multiples of 64, and buffers in the ring."""

    rows: int
    keys: int
    stages: int


class Tiles(NamedTuple):
    """The work list. A tile is consecutive rows of one request; one with `key_end` 0 is unused."""

    request: Int[Array, " tiles"]
    first_band: Int[Array, " tiles"]
    # How many bands hold rows of this request. The rest of the tile is computed and dropped.
    bands: Int[Array, " tiles"]
    # Row `i` of the tile is a query at position `(rank + i) // group`.
    rank: Int[Array, " tiles"]
    # One past the last key that any live row sees.
    key_end: Int[Array, " tiles"]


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
    *,
    sizes: TileSizes,
    group: int,
    scale: float,
    interpret: bool,
) -> Rows:
    """Runs a block for each tile and K/V head. Rows of no request come back undefined."""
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
    return kernel(q, by_head, block_tables.astype(jnp.int32), page_offset[None], tiles)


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
    index, head = _divmod(lax.axis_index("block"), kv_heads)
    tile = Tiles(*(field[index] for field in tiles))
    steps = pl.cdiv(tile.key_end, sizes.keys)
    ring = _Ring(pages, block_tables, kv_buffers, kv_arrived, tile, page_offset[0] * kv_heads + head, kv_heads)

    def attend_step(step: Scalar, softmax: _Softmax) -> _Softmax:
        first_key = step * sizes.keys
        # The table is read a step's work before the copy that needs it, which hides the latency.
        refill = ring.locate(step + sizes.stages)
        keys, values = ring.wait(step)
        pl.when(first_key + sizes.keys > tile.key_end)(lambda: _clear_from(values, tile.key_end - first_key))
        scores = _scores(q_buffer, keys) * (scale * math.log2(math.e))
        scores = _mask_future(scores, first_key, tile.rank, group)
        softmax = _accumulate(softmax, scores, values)
        # Each warp has awaited both matmuls, and the warps join before the copy: the buffer has no reader.
        pl.when(step + sizes.stages < steps)(lambda: ring.fetch(step + sizes.stages, refill))
        return softmax

    @pl.when(steps > 0)
    def attend_tile() -> None:
        rows = pl.ds(tile.first_band * ROW_ALIGNMENT, sizes.rows)
        plgpu.copy_gmem_to_smem(q.at[rows, head], q_buffer, q_arrived)
        pl.loop(0, jnp.minimum(steps, sizes.stages))(lambda step: ring.fetch(step, ring.locate(step)))
        plgpu.barrier_wait(q_arrived)
        # Exactly the steps below `steps` are fetched and awaited, so no copy outlives the block.
        softmax = lax.fori_loop(0, steps, attend_step, _empty_softmax(sizes.rows, dim))
        result = softmax.numerator * _along_rows(1 / softmax.denominator, dim)
        _store(result, q_buffer, out, tile, head)


@dataclasses.dataclass(frozen=True)
class _Ring:
    """Streams a tile's K and V through shared memory. Step `s` uses buffer and barrier `s % stages`.

    A step is copied in equal pieces, each within one page. Its barrier completes a phase when all have
    landed, and is awaited before the buffer's next fetch, so no phase is skipped.
    """

    pages: Ref
    block_tables: Ref
    buffers: Ref
    arrived: Ref
    tile: Tiles
    # Page `p` of the table is `pages[origin + p * kv_heads]`, for this layer and K/V head.
    origin: Scalar
    kv_heads: int

    @property
    def piece(self) -> int:
        return math.gcd(self.buffers.shape[1], self.pages.shape[1])

    def locate(self, step: Scalar) -> list[tuple[Scalar, Scalar]]:
        """The page of each of a step's pieces, and which piece of that page it is."""
        per_step, per_page = self.buffers.shape[1] // self.piece, self.pages.shape[1] // self.piece
        # Pieces past the end repeat the last: the barrier gets its count, and no dead table entry is read.
        last = pl.cdiv(self.tile.key_end, self.piece) - 1
        places = [_divmod(jnp.minimum(step * per_step + i, last), per_page) for i in range(per_step)]
        return [(self.block_tables[self.tile.request, entry], part) for entry, part in places]

    def fetch(self, step: Scalar, pieces: list[tuple[Scalar, Scalar]]) -> None:
        _, stage = _divmod(step, self.buffers.shape[0])
        for i, (page, part) in enumerate(pieces):
            plgpu.copy_gmem_to_smem(
                self.pages.at[self.origin + page * self.kv_heads, pl.ds(part * self.piece, self.piece)],
                self.buffers.at[stage, pl.ds(i * self.piece, self.piece)],
                self.arrived.at[stage],
            )

    def wait(self, step: Scalar) -> tuple[Ref, Ref]:
        """A step's keys and values, once they have landed."""
        stages, _, width = self.buffers.shape
        _, stage = _divmod(step, stages)
        plgpu.barrier_wait(self.arrived.at[stage])
        return self.buffers.at[stage, :, : width // 2], self.buffers.at[stage, :, width // 2 :]


def _clear_from(values: Ref, end: Scalar) -> None:
    """Zeroes the values from key `end` on. They may be NaN, which a weight of zero would not hide."""
    keys, dim = values.shape
    live = _iota((keys, _SWIZZLE_COLUMNS), 0) < end
    # A strip at a time, since the numerator leaves few registers.
    for column in range(0, dim, _SWIZZLE_COLUMNS):
        strip = slice(column, column + _SWIZZLE_COLUMNS)
        values[:, strip] = jnp.where(live, values[:, strip], 0)
    # wgmma reads through the async proxy, and sees plain stores only after this fence.
    plgpu.commit_smem()


def _scores(queries: Ref, keys: Ref) -> Scores:
    def multiply(accumulator: Ref) -> Scores:
        plgpu.wgmma(accumulator, queries, keys.transpose((1, 0)))
        return accumulator[...]  # Reading an accumulator awaits its matmul.

    return pl.run_scoped(multiply, plgpu.ACC((queries.shape[0], keys.shape[0]), jnp.float32))


def _mask_future(scores: Scores, first_key: Scalar, rank: Scalar, group: int) -> Scores:
    """Keeps key `j` for row `i` where `j <= (rank + i) // group`. Steps before the diagonal skip the work."""

    def mask() -> Scores:
        keys, ranks = first_key + _iota(scores.shape, 1), rank + _iota(scores.shape, 0)
        return jnp.where(keys * group <= ranks, scores, -jnp.inf)

    return lax.cond((first_key + scores.shape[1] - 1) * group > rank, mask, lambda: scores)


def _empty_softmax(rows: int, dim: int) -> _Softmax:
    # The maximum starts finite, so that a step in which a row sees no key gives weights of 0, not NaN.
    return _Softmax(
        maximum=jnp.full(rows, jnp.finfo(jnp.float32).min),
        denominator=jnp.zeros(rows, jnp.float32),
        numerator=plgpu.layout_cast(jnp.zeros((rows, dim), jnp.float32), plgpu.Layout.WGMMA),
    )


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


def _divmod(x: Scalar, divisor: int) -> tuple[Scalar, Scalar]:
    """For `x >= 0`, without the sign corrections of `//` and `%`."""
    return lax.div(x, jnp.int32(divisor)), lax.rem(x, jnp.int32(divisor))


def _iota(shape: tuple[int, ...], axis: int) -> Int[Array, "rows columns"]:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def _along_rows(x: Float[Array, " rows"], columns: int) -> Float[Array, "rows columns"]:
    return lax.broadcast_in_dim(x, (len(x), columns), [0])
