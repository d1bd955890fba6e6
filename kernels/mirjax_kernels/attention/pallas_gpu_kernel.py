"""The Mosaic GPU kernel: flash attention (arXiv 2205.14135) of one tile of rows over one K/V head's pages.

A block is one warpgroup. It walks its split of the visible keys in steps, while copies fill a ring ahead of it. If a
head's output is too wide for its registers, several blocks compute the same scores, and each takes a slice of V.

Its four warps drift apart between barriers. Pallas joins them before every copy into shared memory and around
every store to it, and the comments on synchronisation rely on that: never set `unsafe_no_auto_barriers`.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from mirjax_kernels import mosaic_gpu as hardware
from mirjax_kernels.attention.layout import Pages, Sight
from mirjax_kernels.attention.pallas_gpu_keys import Ring, Scalar, Span, Tasks, Tiles, Walk, divide
from mirjax_kernels.attention.pallas_gpu_plan import Layout
from mirjax_kernels.attention.pallas_gpu_quantized import QuantizedRing, code_buffer
from mirjax_kernels.attention.pallas_gpu_sizes import value_slices
from mirjax_kernels.attention.quantized import SCALE_PLANES, kv_cache_dtype_of
from mirjax_kernels.mosaic_gpu import ROW_ALIGNMENT, SWIZZLE_COLUMNS, Generation, Hopper, Ref

_TO_BASE_2 = math.log2(math.e)

# The K/V heads lie side by side, since `cp.async` cannot index an axis between the two that it copies.
Rows = Float[Array, "rows kv_heads*dim"]
Scores = Float[Array, "rows keys"]


class Results(NamedTuple):
    """The kernel's outputs."""

    # The packed rows of the tiles that are not split, and then the parts: attention over one split alone.
    # A row is undefined if no task has it as a live one.
    outputs: Rows
    # The logarithm in base 2 of the denominator of each row of each part, or None if there are no parts.
    masses: Float[Array, "parts kv_heads tile_rows"] | None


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
    tasks: Tasks,
    sight: Sight,
    *,
    generation: Generation,
    layout: Layout,
    scale: float,
    interpret: bool,
) -> Results:
    """Runs a block for each task, K/V head and slice of V. `sight.kept_q` is laid out as `q` is."""
    _, kv_heads, page_rows, width = pages.shape
    sizes, page_size, dim = layout.sizes, layout.page_size, width // 2
    slices = value_slices(dim)

    def buffer(*shape: int, swizzle: int = SWIZZLE_COLUMNS) -> Ref:
        transforms = plgpu.TilingTransform((ROW_ALIGNMENT, swizzle)), plgpu.SwizzleTransform(2 * swizzle)
        return plgpu.SMEM(shape, q.dtype, transforms=transforms)

    # The last axis varies fastest, so tasks start in order. With one axis, its division would hold registers.
    grid = {"task": len(tasks.stop_step), "head": kv_heads}
    # The columns and the swizzle of each buffer that a step's K and V take.
    parts = [(width, SWIZZLE_COLUMNS)]
    if slices > 1:
        # A head's blocks start together, so one finds in L2 the keys that another has read.
        grid["slice"] = slices
        parts = [(dim, SWIZZLE_COLUMNS), (dim // slices, _value_swizzle(generation, sizes.keys))]
    if kv_cache_dtype_of(pages) is None:
        kv_buffers = [buffer(sizes.stages, sizes.keys, columns, swizzle=swizzle) for columns, swizzle in parts]
        planes, widening = None, dict[str, Any]()
    else:
        kv_buffers = [code_buffer(generation, (sizes.stages, sizes.keys, columns), pages.dtype) for columns, _ in parts]
        planes = pages.reshape(-1, page_rows * width // page_size, page_size)
        widening = {
            "plane_buffers": plgpu.SMEM((sizes.stages, SCALE_PLANES, sizes.keys), pages.dtype),
            "widened": [buffer(1, sizes.keys, columns, swizzle=swizzle) for columns, swizzle in parts],
        }
    pieces = sizes.keys // math.gcd(sizes.keys, page_size)
    # Only live bands are stored, so the result needs no room for a whole tile past the last.
    outputs = [jax.ShapeDtypeStruct((layout.result_rows, q.shape[1]), q.dtype)]
    if layout.parts:
        outputs.append(jax.ShapeDtypeStruct((layout.parts * kv_heads, sizes.rows), jnp.float32))
    kernel = plgpu.kernel(
        functools.partial(_block, generation=generation, layout=layout, scale=scale),
        out_type=outputs,
        scratch_types={
            "q_buffer": buffer(sizes.rows, dim),
            "kv_buffers": kv_buffers,
            "q_signal": generation.signals(1, copies=1),
            "kv_signals": generation.signals(sizes.stages, copies=pieces * len(kv_buffers)),
            **widening,
        },
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name="paged_attention",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            # A row never spans warps, so its reductions need no shared memory.
            reduction_scratch_bytes=0,
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup,
        ),
        interpret=hardware.interpreter() if interpret else None,
    )
    # A TMA descriptor has five axes at most, and tiling adds two. Its strides are 64-bit, so any pool fits.
    by_head = pages.reshape(-1, page_rows, width)
    out, *masses = kernel(q, by_head, planes, block_tables.astype(jnp.int32), page_offset[None], tasks, sight)
    return Results(out, masses[0].reshape(-1, kv_heads, sizes.rows) if masses else None)


def _block(
    q: Ref,
    pages: Ref,
    planes: Ref | None,
    block_tables: Ref,
    page_offset: Ref,
    tasks: Tasks,
    sight: Sight,
    out: Ref,
    masses: Ref | None = None,
    *,
    q_buffer: Ref,
    kv_buffers: list[Ref],
    q_signal: Ref,
    kv_signals: Ref,
    generation: Generation,
    layout: Layout,
    scale: float,
    **widening: Ref,
) -> None:
    sizes, group, dim = layout.sizes, layout.group, q_buffer.shape[1]
    kv_heads = q.shape[1] // dim
    task, head = lax.axis_index("task"), lax.axis_index("head")
    tile = jax.tree.map(lambda field: field[task], tasks.tile)
    first = 0 if tasks.first_step is None else tasks.first_step[task]
    steps = tasks.stop_step[task] - first
    walk = Walk(tile, sight, sizes.keys, layout.page_size)
    origin = page_offset[0] * kv_heads + head
    out_dim = dim // value_slices(dim)
    sliced = out_dim < dim
    first_column = lax.axis_index("slice") * out_dim if sliced else 0
    columns = [pl.ds(0, dim), pl.ds(dim + first_column, out_dim)] if sliced else [slice(None)]
    stream = generation, pages, block_tables, kv_buffers, columns, kv_signals, walk, first, steps, origin, kv_heads
    ring = Ring(*stream) if planes is None else QuantizedRing(*stream, planes, **widening)

    def rows_from(band: Scalar, count: int) -> tuple[pl.Slice | slice, ...]:
        return pl.ds(band * ROW_ALIGNMENT, count), pl.ds(head * dim, dim)

    def result_at(band: Scalar) -> Ref:
        if not sliced:
            return out.at[rows_from(band, ROW_ALIGNMENT)]
        return out.at[pl.ds(band * ROW_ALIGNMENT, ROW_ALIGNMENT), pl.ds(head * dim + first_column, out_dim)]

    def fetch_queries(source: Ref) -> None:
        generation.fetch(source.at[rows_from(tasks.tile.first_band[task], sizes.rows)], q_buffer, q_signal, 0)

    def attend_step(step: Scalar, softmax: _Softmax) -> _Softmax:
        span = walk.span(first + step)
        # `q` takes over the buffer of `kept_q`, as a second buffer would leave room for only one block in a core.
        when_queries_change = pl.when(sight.kept_q is not None and first + step == walk.kept_steps - 1)
        # The table is read a step's work before the copy that needs it, which hides the latency.
        refill = ring.locate(step + sizes.stages)
        keys, values = ring.wait(step)
        if planes is None:
            pl.when(span.overhangs(sizes.keys))(lambda: _clear_outside(generation, values, span))
        scores = sight.scores(generation.scores(q_buffer, keys), scale, _TO_BASE_2)
        # Each warp is done with `kept_q`, and the warps join before the copy. So the buffer has no reader, and every
        # warp has seen the first signal before the second can be given.
        when_queries_change(lambda: fetch_queries(q))
        softmax = _accumulate(generation, softmax, _mask(scores, span, tile, group), values)
        # Awaited in the step that began the copy, since the result goes to this buffer if no step follows.
        when_queries_change(lambda: generation.wait(q_signal, 0))
        # Each warp is done with both matmuls, and the warps join before the copy: the buffer has no reader.
        pl.when(step + sizes.stages < steps)(lambda: ring.fetch(step + sizes.stages, refill))
        return softmax

    @pl.when(steps > 0)
    def attend_tile() -> None:
        if sight.kept_q is None:
            fetch_queries(q)
        else:
            # Every row sees key 0 if it is kept, so step 0 is always over kept keys.
            among_kept = masses is None or first < walk.kept_steps
            pl.when(among_kept)(lambda: fetch_queries(sight.kept_q))
            pl.when(masses is not None and ~among_kept)(lambda: fetch_queries(q))
        pl.loop(0, jnp.minimum(sizes.stages, steps))(lambda step: ring.fetch(step, ring.locate(step)))
        softmax = _empty_softmax(sizes.rows, out_dim)
        if sight.sinks is not None:
            logits = [sight.sinks[head * group + i] for i in range(group)]
            softmax = _add_sinks(softmax, logits, tile.rank, counted=jnp.equal(first, 0))
        generation.wait(q_signal, 0, *ring.copies_after(0))
        # Exactly this block's steps are fetched and awaited, so no copy outlives it.
        softmax = lax.fori_loop(0, steps, attend_step, softmax)
        # A row may see no key in a split. It then gives zeros with the lowest mass, and any other row has 1 at least.
        denominator = jnp.maximum(softmax.denominator, 0.5)
        # These are read only now, since the loop has no register to keep them in.
        first_band, bands = tasks.tile.first_band[task], tasks.tile.bands[task]
        if masses is not None and tasks.part is not None:
            part = tasks.part[task]
            mass = softmax.maximum + jnp.log2(denominator)
            # No two tasks have the same part, and a tile's own rows are written only if it has one task.
            # A head's slices all have the same mass, so the first stores it.
            stores = (part >= 0) & (first_column == 0) if sliced else part >= 0
            pl.when(stores)(lambda: _store_row(masses.at[part * kv_heads + head], mass))
            first_band = jnp.where(part >= 0, layout.bands + part * layout.bands_per_part, first_band)
        # The result leaves by way of the queries' buffer, which no warp reads any more.
        result = q_buffer.at[:, :out_dim] if sliced else q_buffer
        result[...] = (softmax.numerator * _along_rows(1 / denominator, out_dim)).astype(q_buffer.dtype)
        generation.publish()
        generation.store_bands(result, bands, lambda band: result_at(first_band + band))


def _value_swizzle(generation: Generation, keys: int) -> int:
    """The columns in a swizzled piece of the values. `wgmma` sums over a multiple of that many keys."""
    return min(keys, SWIZZLE_COLUMNS) if isinstance(generation, Hopper) else SWIZZLE_COLUMNS


def _store_row(place: Ref, x: Float[Array, " rows"]) -> None:
    place[...] = plgpu.layout_cast(x, plgpu.Layout.WGMMA.reduce(1))


def _clear_outside(generation: Generation, values: Ref, span: Span) -> None:
    """Zeroes the values that do not count. They may be NaN, which a weight of zero would not hide."""
    keys, dim = values.shape
    columns = _value_swizzle(generation, keys)
    slots = generation.slots(keys) if columns == SWIZZLE_COLUMNS else _narrow_slots(keys, columns)
    live = span.counts(slots)
    # A strip at a time, since the numerator leaves few registers.
    for column in range(0, dim, columns):
        strip = slice(column, column + columns)
        values[:, strip] = jnp.where(live, values[:, strip], 0)
    # Before the matmul's reads, and before the copy that refills the buffer.
    generation.publish()


def _narrow_slots(keys: int, columns: int) -> Int[Array, "keys columns"]:
    """`Generation.slots` for a narrower swizzle. A warp has two rows of each band, and 16 threads share a row."""
    tiling = plgpu.Tiling(((ROW_ALIGNMENT, columns), (2, columns), (columns // 16,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
    return plgpu.broadcasted_iota(jnp.int32, (keys, columns), 0, layout=layout)


def _mask(scores: Scores, span: Span, tile: Tiles, group: int) -> Scores:
    """Hides the keys that each row does not see. A step that every live row sees whole skips the work."""
    keys = scores.shape[1]

    def mask() -> Scores:
        # Key `j` is compared as rank `j * group`, the first of its position, which saves a division for each row.
        key_ranks, ranks = (
            (span.first + hardware.iota(scores.shape, 1)) * group,
            tile.rank + hardware.iota(scores.shape, 0),
        )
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


def _add_sinks(empty: _Softmax, logits: list[Float[Array, ""]], rank: Scalar, counted: Bool[Array, ""]) -> _Softmax:
    """Starts the softmax from the sinks, each counted as a key with no value.

    `logits` has one for each head of the group.
    """
    _, heads = divide(rank + hardware.count_along(len(empty.maximum), 0), len(logits))
    maximum = empty.maximum
    for head, logit in enumerate(logits):
        maximum = jnp.where(heads == head, jnp.where(counted, logit * _TO_BASE_2, -jnp.inf), maximum)
    denominator = empty.denominator + counted.astype(jnp.float32)
    return _Softmax(jnp.maximum(maximum, empty.maximum), denominator, empty.numerator)


def _accumulate(generation: Generation, softmax: _Softmax, scores: Scores, values: Ref) -> _Softmax:
    keys, dim = values.shape
    maximum = jnp.maximum(softmax.maximum, scores.max(1))
    decay = jnp.exp2(softmax.maximum - maximum)
    weights = jnp.exp2(scores - _along_rows(maximum, keys))
    denominator = softmax.denominator * decay + weights.sum(1)
    numerator = generation.add_product(softmax.numerator * _along_rows(decay, dim), weights, values)
    return _Softmax(maximum, denominator, numerator)


def _along_rows(x: Float[Array, " rows"], columns: int) -> Float[Array, "rows columns"]:
    return lax.broadcast_in_dim(x, (len(x), columns), [0])
