"""The Mosaic GPU kernel: flash attention (arXiv 2205.14135) of one tile of rows over a request's latents.

A tile's result, 64 rows of 512 channels in float32, is too large for one warpgroup's registers. So a block has two,
and each keeps half of the channels, as in DeepSeek's FlashMLA. The *leader* fetches the latents and computes the
softmax weights. It hands those to the *follower* through shared memory, and both multiply them by their half of the
values. The two take strict turns: the leader signals `posted`, and posts nothing more until it has seen `consumed`.

Every thread of a warpgroup arrives at a barrier, so a signal means that all four of its warps have got there.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from mirjax_kernels import mosaic_gpu as hardware
from mirjax_kernels.attention.layout import Sight
from mirjax_kernels.attention.pallas_gpu_kernel import (
    _TO_BASE_2,
    Results,
    _along_rows,
    _clear_outside,
    _empty_softmax,
    _mask,
    _Softmax,
    _store_row,
)
from mirjax_kernels.attention.pallas_gpu_keys import Ring, Scalar, Tasks, Walk, divide
from mirjax_kernels.attention.pallas_gpu_plan import Layout
from mirjax_kernels.latent.layout import Pages
from mirjax_kernels.mosaic_gpu import ROW_ALIGNMENT, SWIZZLE_COLUMNS, Generation, Matrix, Ref

_LEADER, _FOLLOWER = 0, 1


class _Scratch(NamedTuple):
    """A block's shared memory and barriers."""

    queries: Ref
    latents: Ref
    # What the leader posts: a step's softmax weights, and a factor for each row of the result so far.
    weights: Ref
    factors: Ref
    queries_fetched: Ref
    latents_fetched: Ref
    posted: Ref
    consumed: Ref


def attend_tiles(
    q: Float[Array, "rows groups*width"],
    pages: Pages,
    block_tables: Int[Array, "requests max_pages"],
    page_offset: Scalar,
    tasks: Tasks,
    *,
    generation: Generation,
    layout: Layout,
    rank: int,
    scale: float,
    interpret: bool,
) -> Results:
    """Runs a block for each task and group of heads. The groups stand where paged attention has K/V heads."""
    _, page_size, width = pages.shape
    sizes, groups = layout.sizes, q.shape[1] // width
    swizzled = plgpu.TilingTransform((ROW_ALIGNMENT, SWIZZLE_COLUMNS)), plgpu.SwizzleTransform(128)
    outputs = [jax.ShapeDtypeStruct((layout.result_rows, groups * rank), q.dtype)]
    if layout.parts:
        outputs.append(jax.ShapeDtypeStruct((layout.parts * groups, sizes.rows), jnp.float32))
    scratch = _Scratch(
        queries=plgpu.SMEM((sizes.rows, width), q.dtype, transforms=swizzled),
        latents=plgpu.SMEM((sizes.stages, sizes.keys, width), q.dtype, transforms=swizzled),
        weights=plgpu.SMEM((sizes.rows, sizes.keys), q.dtype, transforms=swizzled),
        factors=plgpu.SMEM((sizes.rows,), jnp.float32),
        queries_fetched=generation.signals(1, copies=1),
        latents_fetched=generation.signals(sizes.stages, copies=sizes.keys // math.gcd(sizes.keys, page_size)),
        posted=plgpu.Barrier(),
        consumed=plgpu.Barrier(),
    )
    kernel = plgpu.kernel(
        functools.partial(_run_block, generation=generation, layout=layout, rank=rank, scale=scale),
        out_type=outputs,
        scratch_types={"scratch": scratch},
        # The last axis varies fastest, so a task's groups run side by side, and share its latents through L2.
        grid=(len(tasks.stop_step), groups),
        grid_names=("task", "group"),
        num_threads=2,
        thread_name="warpgroup",
        kernel_name="latent_attention",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            # A row never spans warps, so its reductions need no shared memory.
            reduction_scratch_bytes=0,
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup,
        ),
        interpret=hardware.interpreter() if interpret else None,
    )
    out, *masses = kernel(q, pages, block_tables.astype(jnp.int32), page_offset[None], tasks)
    return Results(out, masses[0].reshape(-1, groups, sizes.rows) if masses else None)


def _run_block(
    q: Ref,
    pages: Ref,
    block_tables: Ref,
    page_offset: Ref,
    tasks: Tasks,
    out: Ref,
    masses: Ref | None = None,
    *,
    scratch: _Scratch,
    generation: Generation,
    layout: Layout,
    rank: int,
    scale: float,
) -> None:
    task, group, warpgroup = map(lax.axis_index, ("task", "group", "warpgroup"))
    first = 0 if tasks.first_step is None else tasks.first_step[task]
    steps = tasks.stop_step[task] - first
    walk = Walk(jax.tree.map(lambda field: field[task], tasks.tile), Sight(), layout.sizes.keys, layout.page_size)
    buffers = [scratch.latents], [slice(None)], scratch.latents_fetched
    ring = Ring(generation, pages, block_tables, *buffers, walk, first, steps, origin=page_offset[0], kv_heads=1)
    block = _Block(generation, layout, rank, scratch, ring, tasks, task, group, out)
    pl.when((steps > 0) & (warpgroup == _LEADER))(lambda: block.lead(q, masses, scale))
    pl.when((steps > 0) & (warpgroup == _FOLLOWER))(block.follow)


@dataclasses.dataclass(frozen=True)
class _Block:
    """One task for one group of heads, and what each warpgroup does for it."""

    generation: Generation
    layout: Layout
    rank: int
    scratch: _Scratch
    ring: Ring
    tasks: Tasks
    task: Scalar
    group: Scalar
    out: Ref

    def lead(self, q: Ref, masses: Ref | None, scale: float) -> None:
        """Fetches the queries and the latents, computes the softmax, and sums the first half of the values."""
        generation, scratch, ring, sizes = self.generation, self.scratch, self.ring, self.layout.sizes
        tile, width, half = ring.walk.tile, scratch.queries.shape[1], self.rank // 2

        def attend_step(step: Scalar, softmax: _Softmax) -> _Softmax:
            span = ring.walk.span(ring.first_step + step)
            # The table is read a step's work before the copy that needs it, which hides the latency.
            refill = ring.locate(step + sizes.stages)
            latents = self._wait_for_latents(step)
            # The follower reads these values only after `posted`.
            pl.when(span.overhangs(sizes.keys))(lambda: _clear_outside(generation, latents.at[:, : self.rank], span))
            scores = generation.scores(scratch.queries, latents) * (scale * _TO_BASE_2)
            scores = _mask(scores, span, tile, self.layout.group)
            maximum = jnp.maximum(softmax.maximum, scores.max(1))
            decay = jnp.exp2(softmax.maximum - maximum)
            weights = jnp.exp2(scores - _along_rows(maximum, sizes.keys))
            scratch.weights[...] = weights.astype(scratch.weights.dtype)
            generation.publish()  # Before the follower's matmul reads them.
            self._post(decay)
            denominator = softmax.denominator * decay + weights.sum(1)
            numerator = softmax.numerator * _along_rows(decay, half)
            numerator = generation.add_product(numerator, weights, self._half(latents, _LEADER))
            # After this, neither warpgroup reads the step's latents, weights or factors.
            plgpu.barrier_wait(scratch.consumed)
            pl.when(step + sizes.stages < ring.steps)(lambda: ring.fetch(step + sizes.stages, refill))
            return _Softmax(maximum, denominator, numerator)

        source = q.at[pl.ds(tile.first_band * ROW_ALIGNMENT, sizes.rows), pl.ds(self.group * width, width)]
        generation.fetch(source, scratch.queries, scratch.queries_fetched, 0)
        pl.loop(0, jnp.minimum(sizes.stages, ring.steps))(lambda step: ring.fetch(step, ring.locate(step)))
        generation.wait(scratch.queries_fetched, 0)
        # Exactly this block's steps are fetched and awaited, so no copy outlives it.
        softmax = lax.fori_loop(0, ring.steps, attend_step, _empty_softmax(sizes.rows, half))
        # A row may see no key in a split. It then gives zeros with the lowest mass, and any other row has 1 at least.
        denominator = jnp.maximum(softmax.denominator, 0.5)
        self._post(1 / denominator)
        if masses is not None and self.tasks.part is not None:
            part, groups = self.tasks.part[self.task], q.shape[1] // width
            mass = softmax.maximum + jnp.log2(denominator)
            pl.when(part >= 0)(lambda: _store_row(masses.at[part * groups + self.group], mass))
        self._store(softmax.numerator * _along_rows(1 / denominator, half), _LEADER)

    def follow(self) -> None:
        """Sums the second half of the values, with the leader's weights."""
        scratch, half = self.scratch, self.rank // 2

        def attend_step(step: Scalar, numerator: Matrix) -> Matrix:
            # The buffer is not refilled before `consumed`, so this warpgroup misses none of its signals.
            values = self._half(self._wait_for_latents(step), _FOLLOWER)
            start = plgpu.ACC.init(numerator * _along_rows(self._wait_for_factors(), half))
            # `run_state` awaits the matmul before it returns the accumulator's value.
            numerator = pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, scratch.weights, values))(start)
            plgpu.barrier_arrive(scratch.consumed)
            return numerator

        zeros = _empty_softmax(self.layout.sizes.rows, half).numerator
        numerator = lax.fori_loop(0, self.ring.steps, attend_step, zeros)
        self._store(numerator * _along_rows(self._wait_for_factors(), half), _FOLLOWER)

    def _wait_for_latents(self, step: Scalar) -> Ref:
        _, stage = divide(step, self.layout.sizes.stages)
        self.generation.wait(self.scratch.latents_fetched, stage)
        return self.scratch.latents.at[stage]

    def _post(self, factors: Float[Array, " rows"]) -> None:
        _store_row(self.scratch.factors, factors)
        plgpu.barrier_arrive(self.scratch.posted)

    def _wait_for_factors(self) -> Float[Array, " rows"]:
        plgpu.barrier_wait(self.scratch.posted)
        return plgpu.layout_cast(self.scratch.factors[...], plgpu.Layout.WGMMA.reduce(1))

    def _half(self, buffer: Ref, warpgroup: int) -> Ref:
        """A warpgroup's half of the first `rank` channels."""
        half = self.rank // 2
        return buffer.at[:, warpgroup * half : (warpgroup + 1) * half]

    def _store(self, result: Matrix, warpgroup: int) -> None:
        """Writes a warpgroup's half of the result to the task's part if it has one, or else to the tile's rows."""
        tasks, layout, half = self.tasks, self.layout, self.rank // 2
        # These are read only now, since the loop has no register to keep them in.
        first_band, bands = tasks.tile.first_band[self.task], tasks.tile.bands[self.task]
        if tasks.part is not None:
            part = tasks.part[self.task]
            first_band = jnp.where(part >= 0, layout.bands + part * layout.bands_per_part, first_band)
        columns = pl.ds(self.group * self.rank + warpgroup * half, half)

        def place(band: Scalar) -> Ref:
            return self.out.at[pl.ds((first_band + band) * ROW_ALIGNMENT, ROW_ALIGNMENT), columns]

        # It leaves by way of the queries' buffer. The leader last read that before it posted the last weights.
        buffer = self._half(self.scratch.queries, warpgroup)
        buffer[...] = result.astype(buffer.dtype)
        self.generation.publish()
        self.generation.store_bands(buffer, bands, place)
