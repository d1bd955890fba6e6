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
from mirjax_kernels.grouped.pallas_gpu_tiles import STRIP, Grid, Index, Tile, first_window_row, window_rows
from mirjax_kernels.grouped.pallas_gpu_unpack import (
    CHUNK,
    as_factors,
    as_offsets,
    by_column,
    correction,
    unpack,
    untranspose,
)
from mirjax_kernels.grouped.weights import GroupedShape, Kernel
from mirjax_kernels.mosaic_gpu import ROW_ALIGNMENT, Generation, Ref
from mirjax_kernels.quantized.weight import Quantized

Total = Float32[Array, "outputs rows"]

# A step copies the weights and the rows.
_COPIES_A_STEP = 2


class _Matrices(NamedTuple):
    """The arrays of the weights, with one leading axis. `kernel` holds floats or codes."""

    kernel: Ref
    scales: Ref | None = None
    zeros: Ref | None = None

    @staticmethod
    def of(kernel: Kernel) -> "_Matrices":
        """A TMA descriptor has five axes at most, and tiling adds two. So layers and groups share one."""
        arrays = jax.tree.leaves(kernel.plain() if isinstance(kernel, Quantized) else kernel)
        return _Matrices(*(array.reshape(-1, *array.shape[-2:]) for array in arrays))


class _Buffers(NamedTuple):
    """A block's shared memory. Step `s` uses stage `s % stages` of the first three, and the others are its window."""

    x: Ref
    weights: Ref
    signals: Ref
    factors: Ref | None
    offsets: Ref | None


def multiply_tiles(
    x: Float[Array, "rows inputs"],
    kernel: Kernel,
    ends: Int[Array, " groups"],
    layer: Int[Array, ""] | None,
    *,
    shape: GroupedShape,
    grid: Grid,
    generation: Generation,
    interpret: bool,
    name: str,
) -> Float32[Array, "splits*rows outputs"]:
    """Runs a block for each tile and split. Group `i` ends at row `ends[i]`. Rows of no group are not written."""
    sizes, packing, matrices = grid.sizes, shape.packing, _Matrices.of(kernel)
    # `cp.async` gives each of the four warps whole pieces, and 16 rows have four only if they are half as wide.
    x_columns = STRIP // 2 if sizes.rows < 4 * ROW_ALIGNMENT and not _has_wgmma(generation) else STRIP
    weight_rows = sizes.depth * matrices.kernel.shape[1] // shape.inputs
    window = window_rows(shape, sizes.window * sizes.depth), sizes.width
    scratch = _Buffers(
        x=_swizzled((sizes.stages, sizes.rows, sizes.depth), x.dtype, x_columns),
        weights=_swizzled((sizes.stages, weight_rows, sizes.width), matrices.kernel.dtype, STRIP),
        signals=generation.signals(sizes.stages, copies=_COPIES_A_STEP),
        factors=_unswizzled(window, x.dtype) if packing and packing.group else None,
        offsets=_unswizzled(window, x.dtype) if packing and packing.has_zeros else None,
    )

    def run_block(x: Ref, weights: _Matrices, ends: Ref, layer: Ref | None, out: Ref, buffers: _Buffers) -> None:
        tile = grid.tile(lax.axis_index("block"), lambda group: ends[group])
        matrix = tile.group
        if layer is not None:
            matrix += layer[0] * grid.groups
        threads = Emulated() if interpret else Compiled()
        split = lax.axis_index("split") if grid.splits > 1 else 0
        for index, height in enumerate(sizes.heights):
            block = _Block(generation, threads, shape, grid, tile, split, height, matrix, x, weights, out, buffers)
            pl.when((tile.start < tile.stop) & (grid.height_index(tile) == index))(block.run)

    call = plgpu.kernel(
        run_block,
        out_type=jax.ShapeDtypeStruct((grid.splits * len(x), shape.outputs), jnp.float32),
        scratch_types=[scratch],
        grid=(grid.splits, grid.blocks),
        grid_names=("split", "block"),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
        ),
        interpret=hardware.interpreter() if interpret else None,
    )
    return call(x, matrices, ends, None if layer is None else layer[None])


@dataclasses.dataclass(frozen=True)
class _Block:
    """A block's work on a tile of `height` rows. `matrix` indexes the weights."""

    generation: Generation
    threads: Threads
    shape: GroupedShape
    grid: Grid
    tile: Tile
    split: Index
    height: int
    matrix: Index
    x: Ref
    weights: _Matrices
    out: Ref
    buffers: _Buffers

    def run(self) -> None:
        sizes = self.grid.sizes
        steps, stages = sizes.steps, sizes.stages

        def run_step(step: Index, total: Total) -> Total:
            stage = lax.rem(step, stages)
            if sizes.window < steps:
                pl.when((lax.rem(step, sizes.window) == 0) & (step > 0))(lambda: self._fetch_window(step))
            # The other stages' copies were started after this one's, unless the steps have run out.
            self.generation.wait(self.buffers.signals, stage, (stages - 1) * _COPIES_A_STEP, step + stages <= steps)
            total = self._add_product(total, step, stage)

            # Each warp has its product, and the warps join before the copies: the stage has no reader. Every warp has
            # also seen its signal, so none can miss it.
            @pl.when(step + stages < steps)
            def refill() -> None:
                if self.shape.packing is not None and _has_wgmma(self.generation):
                    # Codes are loaded through the generic proxy, and TMA overwrites them through the async one.
                    self.generation.publish()
                self._fetch(step + stages, stage)

            return total

        pl.loop(0, stages)(lambda step: self._fetch(step, step))
        self._fetch_window(jnp.int32(0))
        zeros = plgpu.layout_cast(jnp.zeros((sizes.width, self.height), jnp.float32), plgpu.Layout.WGMMA)
        # Exactly these steps are fetched and awaited, so no copy outlives the block.
        self._store(lax.fori_loop(0, steps, run_step, zeros))

    @property
    def _rows(self) -> pl.Slice:
        return pl.Slice(self.grid.first_band(self.tile, self.height) * ROW_ALIGNMENT, self.height)

    @property
    def _outputs(self) -> pl.Slice:
        return pl.Slice(self.grid.first_strip(self.tile) * STRIP, self.grid.sizes.width)

    @property
    def _first_step(self) -> Index:
        """The steps of the splits before this one. The other methods count theirs from here."""
        return self.split * self.grid.sizes.steps

    def _fetch(self, step: Index, stage: Index) -> None:
        weights, x = self.buffers.weights.at[stage], self.buffers.x.at[stage, : self.height]
        step += self._first_step
        source = self.weights.kernel.at[self.matrix, _part(step, weights.shape[0]), self._outputs]
        self.generation.fetch(source, weights, self.buffers.signals, stage)
        self.generation.fetch(self.x.at[self._rows, _part(step, x.shape[1])], x, self.buffers.signals, stage)

    def _fetch_window(self, step: Index) -> None:
        """Brings the next scales and zero points through registers, while the ring fills. They are not whole bands.

        The warps join before and after each store, so the last window has no reader, and every warp sees this one.
        """
        shape, buffers, weights = self.shape, self.buffers, self.weights
        first = first_window_row(shape, self.grid.sizes, self._first_step + step)
        parts = [(weights.scales, as_factors, buffers.factors), (weights.zeros, as_offsets, buffers.offsets)]
        loaded = []
        for source, convert, buffer in parts:
            if source is not None and buffer is not None and shape.packing is not None:
                rows = source.at[self.matrix, pl.Slice(first, buffer.shape[0]), self._outputs]
                loaded.append((buffer, convert(_load(rows, by_column(buffer.shape[1])), shape.packing, shape.dtype)))
        for buffer, values in loaded:
            buffer[...] = values

    def _window_rows(self, step: Index, chunk: int) -> pl.Slice:
        """The rows of the window that a chunk of a step needs."""
        sizes, inputs = self.grid.sizes, self.shape.inputs
        group, opened = inputs // window_rows(self.shape, inputs), step - lax.rem(step, sizes.window)
        row = lax.div((self._first_step + step) * sizes.depth + chunk * CHUNK, group)
        return pl.Slice(row - first_window_row(self.shape, sizes, self._first_step + opened), max(CHUNK // group, 1))

    def _add_product(self, total: Total, step: Index, stage: Index) -> Total:
        """Adds a step's product. This warp does not read the stage afterwards."""
        chunks = range(self.grid.sizes.depth // CHUNK)

        def rows(chunk: int) -> Ref:
            return self.buffers.x.at[stage, : self.height, _part(chunk, CHUNK)].transpose((1, 0))

        def weights(chunk: int, layout: Layout) -> Any:
            buffers, packing = self.buffers, self.shape.packing
            codes = buffers.weights.at[stage, _part(chunk, buffers.weights.shape[1] // len(chunks))]
            if packing is None:
                return codes.transpose((1, 0))
            factors, offsets = (
                None if buffer is None else buffer.at[self._window_rows(step, chunk)]
                for buffer in (buffers.factors, buffers.offsets)
            )
            return unpack(self.threads, packing, codes, factors, offsets, self.shape.dtype, layout)

        if _has_wgmma(self.generation):
            return _add_by_wgmma(total, chunks, weights, rows)
        for chunk in chunks:
            left = weights(chunk, plgpu.Layout.MMA_LHS(self.shape.dtype))  # type: ignore[attr-defined]
            total = plgpu.mma(total, left[...], rows(chunk)[...])  # type: ignore[attr-defined]
        return total

    def _store(self, total: Total) -> None:
        packing = self.shape.packing
        products, layout = untranspose(self.threads, total * correction(packing, self.shape.dtype), packing)
        if packing is not None and packing.group is None:
            scales: Ref = self.weights.scales
            by_channel = _load(scales.at[self.matrix, 0, self._outputs], layout.reduce(0))
            products *= lax.broadcast_in_dim(by_channel.astype(jnp.float32), products.shape, [1])
        rows = self._rows.start + plgpu.broadcasted_iota(jnp.int32, products.shape, 0, layout=layout)
        # Neighbouring blocks write the rest, so no two write the same entry.
        in_tile = (rows >= self.tile.start) & (rows < self.tile.stop)
        if self.shape.outputs % self.grid.sizes.width:
            outputs = self._outputs.start + plgpu.broadcasted_iota(jnp.int32, products.shape, 1, layout=layout)
            in_tile &= outputs >= self.tile.column * self.grid.sizes.width
        place = pl.Slice(self.split * self.grid.rows + self._rows.start, self.height)
        self.threads.store(self.out.at[place, self._outputs], products, in_tile, layout)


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
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.TilingTransform((1, shape[1])),))


def _part(index: Index, size: int) -> pl.Slice:
    return pl.Slice(index * size, size)


def _load(source: Ref, layout: Layout) -> Array:
    return plgpu.load(source, layout=layout, optimized=False)  # type: ignore[call-arg]
