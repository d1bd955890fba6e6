"""The Mosaic GPU kernel: one tile of a group's rows times a strip of that group's matrix.

It computes the transposed product, `weights.T @ x.T`. A matmul's left operand has 64 rows and may come from registers,
and its right operand may have as few as 8 columns. So a decode wastes little, and weights are unpacked in registers.
A row of `x` is a column of that product, and reaches no other, so rows of other groups are multiplied and dropped.

A block is one warpgroup. Pallas joins its warps before every copy into shared memory and around every store to it,
and the comments on synchronisation rely on that: never set `unsafe_no_auto_barriers`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels import mosaic_gpu as hardware
from mirjax_kernels.grouped.pallas_gpu_registers import Compiled, Emulated, Layout, Threads
from mirjax_kernels.grouped.pallas_gpu_tiles import STRIP, Grid, Index, Tile, scale_rows
from mirjax_kernels.grouped.pallas_gpu_unpack import CHUNK, correction, unpack, untranspose
from mirjax_kernels.grouped.weights import ExpertWeights, GroupedShape
from mirjax_kernels.mosaic_gpu import ROW_ALIGNMENT, Generation, Ref

Total = Float32[Array, "outputs rows"]

# A step copies the weights and the rows.
_COPIES_A_STEP = 2
# A thread has a register for each two rows of scales that are on their way to shared memory.
_SCALE_ROWS_AT_ONCE = 96


class _Buffers(NamedTuple):
    """A block's shared memory. Step `s` uses stage `s % stages` of the first three."""

    x: Ref
    weights: Ref
    signals: Ref
    scales: Ref | None


def multiply_tiles(
    x: Float[Array, "rows inputs"],
    weights: ExpertWeights,
    ends: Int[Array, " groups"],
    layer: Int[Array, ""] | None,
    *,
    grid: Grid,
    generation: Generation,
    interpret: bool,
) -> Float32[Array, "rows outputs"]:
    """Runs a block for each tile. Group `i` ends at row `ends[i]`. Rows of no group are not written."""
    shape, sizes = GroupedShape.of(weights, x.dtype), grid.sizes
    # `cp.async` gives each of the four warps whole pieces, and 16 rows have four only if they are half as wide.
    x_columns = STRIP // 2 if sizes.rows < 4 * ROW_ALIGNMENT and not _has_wgmma(generation) else STRIP
    weight_rows = sizes.depth * weights.kernel.shape[-2] // shape.inputs
    scratch = _Buffers(
        x=_swizzled((sizes.stages, sizes.rows, sizes.depth), x.dtype, x_columns),
        weights=_swizzled((sizes.stages, weight_rows, sizes.width), weights.kernel.dtype, STRIP),
        signals=generation.signals(sizes.stages, copies=_COPIES_A_STEP),
        scales=_unswizzled((scale_rows(shape), sizes.width), jnp.uint8) if scale_rows(shape) else None,
    )

    def run_block(x: Ref, weights: ExpertWeights, ends: Ref, layer: Ref | None, out: Ref, buffers: _Buffers) -> None:
        tile = grid.tile(lax.axis_index("block"), lambda group: ends[group])
        matrix = tile.group
        if layer is not None:
            matrix += layer[0] * grid.groups
        threads = Emulated() if interpret else Compiled()
        for index, height in enumerate(sizes.heights):
            block = _Block(generation, threads, shape, grid, tile, height, matrix, x, weights, out, buffers)
            pl.when((tile.start < tile.stop) & (grid.height_index(tile) == index))(block.run)

    kernel = plgpu.kernel(
        run_block,
        out_type=jax.ShapeDtypeStruct((len(x), shape.outputs), jnp.float32),
        scratch_types=[scratch],
        grid=(grid.blocks,),
        grid_names=("block",),
        kernel_name="grouped_matmul",
        compiler_params=plgpu.CompilerParams(
            reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
        ),
        interpret=hardware.interpreter() if interpret else None,
    )
    # A TMA descriptor has five axes at most, and tiling adds two. So layers and groups share one.
    matrices = jax.tree.map(lambda array: array.reshape(-1, *array.shape[-2:]), weights)
    return kernel(x, matrices, ends, None if layer is None else layer[None])


@dataclasses.dataclass(frozen=True)
class _Block:
    """A block's work on a tile of `height` rows. `matrix` indexes the weights."""

    generation: Generation
    threads: Threads
    shape: GroupedShape
    grid: Grid
    tile: Tile
    height: int
    matrix: Index
    x: Ref
    weights: ExpertWeights
    out: Ref
    buffers: _Buffers

    def run(self) -> None:
        sizes = self.grid.sizes
        steps, stages = self.shape.inputs // sizes.depth, sizes.stages

        def run_step(step: Index, total: Total) -> Total:
            stage = lax.rem(step, stages)
            # The other stages' copies were started after this one's, unless the steps have run out.
            self.generation.wait(self.buffers.signals, stage, (stages - 1) * _COPIES_A_STEP, step + stages <= steps)
            total = self._add_product(total, step, stage)

            # Each warp has its product, and the warps join before the copies: the stage has no reader. Every warp has
            # also seen its signal, so none can miss it.
            @pl.when(step + stages < steps)
            def refill() -> None:
                if self.shape.format != "float" and _has_wgmma(self.generation):
                    # Codes are loaded through the generic proxy, and TMA overwrites them through the async one.
                    self.generation.publish()
                self._fetch(step + stages, stage)

            return total

        pl.loop(0, stages)(lambda step: self._fetch(step, step))
        if self.buffers.scales is not None:
            self._fetch_scales()
        zeros = plgpu.layout_cast(jnp.zeros((sizes.width, self.height), jnp.float32), plgpu.Layout.WGMMA)
        # Exactly these steps are fetched and awaited, so no copy outlives the block.
        self._store(lax.fori_loop(0, steps, run_step, zeros))

    @property
    def _rows(self) -> pl.Slice:
        return pl.Slice(self.grid.first_band(self.tile, self.height) * ROW_ALIGNMENT, self.height)

    @property
    def _outputs(self) -> pl.Slice:
        return pl.Slice(self.grid.first_strip(self.tile) * STRIP, self.grid.sizes.width)

    def _fetch(self, step: Index, stage: Index) -> None:
        weights, x = self.buffers.weights.at[stage], self.buffers.x.at[stage, : self.height]
        source = self.weights.kernel.at[self.matrix, _part(step, weights.shape[0]), self._outputs]
        self.generation.fetch(source, weights, self.buffers.signals, stage)
        self.generation.fetch(self.x.at[self._rows, _part(step, x.shape[1])], x, self.buffers.signals, stage)

    def _fetch_scales(self) -> None:
        """Brings all the tile's scales through registers, while the ring fills. Their rows need not be whole bands.

        The warps join after each store, so every warp then sees them all.
        """
        scales: Ref = self.weights.scales
        buffer: Ref = self.buffers.scales
        count, width = buffer.shape
        tiling = plgpu.Tiling(((2, width), (width // 2,), (width // 64,)))
        layout = plgpu.Layout.TILED(tiling, warp_dims=(-4, -3), lane_dims=(-2,), vector_dim=-1)
        for first in range(0, count, _SCALE_ROWS_AT_ONCE):
            rows = slice(first, min(first + _SCALE_ROWS_AT_ONCE, count))
            buffer[rows] = _load(scales.at[self.matrix, rows, self._outputs], layout)

    def _add_product(self, total: Total, step: Index, stage: Index) -> Total:
        """Adds a step's product. This warp does not read the stage afterwards."""
        chunks = range(self.grid.sizes.depth // CHUNK)

        def rows(chunk: int) -> Ref:
            return self.buffers.x.at[stage, : self.height, _part(chunk, CHUNK)].transpose((1, 0))

        def weights(chunk: int, layout: Layout) -> Any:
            buffer, scales = self.buffers.weights, self.buffers.scales
            codes = buffer.at[stage, _part(chunk, buffer.shape[1] // len(chunks))]
            if self.shape.format == "float":
                return codes.transpose((1, 0))
            if scales is not None:
                scales = scales.at[_part(step * len(chunks) + chunk, CHUNK // self.weights.inputs_per_scale)]
            return unpack(self.threads, self.shape.format, codes, scales, self.shape.dtype, layout)

        if _has_wgmma(self.generation):
            return _add_by_wgmma(total, chunks, weights, rows)
        for chunk in chunks:
            left = weights(chunk, plgpu.Layout.MMA_LHS(self.shape.dtype))  # type: ignore[attr-defined]
            total = plgpu.mma(total, left[...], rows(chunk)[...])  # type: ignore[attr-defined]
        return total

    def _store(self, total: Total) -> None:
        total *= correction(self.shape.format, self.shape.dtype)
        products, layout = untranspose(self.threads, total, self.shape.format)
        if self.shape.format == "int8":
            scales: Ref = self.weights.scales
            by_channel = _load(scales.at[self.matrix, 0, self._outputs], layout.reduce(0))
            products *= lax.broadcast_in_dim(by_channel, products.shape, [1])
        rows = self._rows.start + plgpu.broadcasted_iota(jnp.int32, products.shape, 0, layout=layout)
        # Neighbouring blocks write the rest, so no two write the same entry.
        in_tile = (rows >= self.tile.start) & (rows < self.tile.stop)
        if self.shape.outputs % self.grid.sizes.width:
            outputs = self._outputs.start + plgpu.broadcasted_iota(jnp.int32, products.shape, 1, layout=layout)
            in_tile &= outputs >= self.tile.column * self.grid.sizes.width
        self.threads.store(self.out.at[self._rows, self._outputs], products, in_tile, layout)


def _add_by_wgmma(total: Total, chunks: range, weights: Callable[..., Any], rows: Callable[[int], Ref]) -> Total:
    def multiply(accumulator: Ref) -> None:
        # A chunk is unpacked while the one before it is multiplied.
        for chunk in chunks:
            plgpu.wgmma(accumulator, weights(chunk, plgpu.Layout.WGMMA), rows(chunk))

    # `run_state` awaits the matmuls before it returns the accumulator's value.
    return pl.run_state(multiply)(plgpu.ACC.init(total))


def _has_wgmma(generation: Generation) -> bool:
    return isinstance(generation, hardware.Hopper)


def _swizzled(shape: tuple[int, ...], dtype: jnp.dtype, columns: int) -> Any:
    transforms = plgpu.TilingTransform((ROW_ALIGNMENT, columns)), plgpu.SwizzleTransform(columns * dtype.itemsize)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def _unswizzled(shape: tuple[int, int], dtype: Any) -> Any:
    """Given no transforms, Mosaic may pick a swizzle, and then misreads a slice that starts inside a band."""
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.TilingTransform((2, shape[1])),))


def _part(index: Index, size: int) -> pl.Slice:
    return pl.Slice(index * size, size)


def _load(source: Ref, layout: Layout) -> Array:
    return plgpu.load(source, layout=layout, optimized=False)  # type: ignore[call-arg]
