"""The Mosaic GPU kernel's ring for 8-bit pages. It streams codes, and widens each step's into one 16-bit buffer.

A piece's scales are too few bytes for `cp.async`. So they are loaded into registers when the piece is located, and
stored to shared memory when it is fetched, which is a step's work later.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32, Shaped

from mirjax_kernels.attention.pallas_gpu_keys import Ring, Scalar, divide
from mirjax_kernels.attention.quantized import SCALE_PLANES
from mirjax_kernels.mosaic_gpu import ROW_ALIGNMENT, SWIZZLE_COLUMNS, Blackwell, Generation, Hopper, Ref

# Columns that are widened at once. Each store joins the warps, but the numerator leaves few registers.
_STRIP = SWIZZLE_COLUMNS


def code_buffer(generation: Generation, shape: tuple[int, int, int], dtype: jnp.dtype) -> Any:
    """Shared memory for a ring of codes. `cp.async` needs bands, but TMA cannot cut a page with scales into them."""
    if isinstance(generation, Hopper | Blackwell):
        return plgpu.SMEM(shape, dtype, transforms=(plgpu.TilingTransform((1, _STRIP)),))
    return plgpu.SMEM(
        shape, dtype, transforms=(plgpu.TilingTransform((ROW_ALIGNMENT, _STRIP)), plgpu.SwizzleTransform(_STRIP))
    )


@dataclasses.dataclass(frozen=True)
class QuantizedRing(Ring):
    """A ring whose `buffers` hold codes. `wait` gives keys and values that are zero wherever they do not count."""

    # The pool again, with each page in rows of `page_size` bytes, so that a plane of scales is a row.
    planes: Ref
    # `[stages, SCALE_PLANES, keys]`.
    plane_buffers: Ref
    # Like `buffers`, but with one stage, and in the dtype of the queries.
    widened: Sequence[Ref]

    def locate(self, step: Scalar) -> list[Any]:
        """Each piece's place, with the bytes of its scales. A step past the last repeats a piece, so is in bounds."""
        piece, first_plane = self.walk.piece, self.pages.shape[-1]
        layout = _by_rows(SCALE_PLANES, piece)

        def load(page: Scalar, part: Scalar) -> Array:
            place = self.origin + page * self.kv_heads, pl.ds(first_plane, SCALE_PLANES), pl.ds(part * piece, piece)
            return _load(self.planes.at[place], layout)

        return [(place, load(*place)) for place in super().locate(step)]

    def fetch(self, step: Scalar, pieces: list[Any]) -> None:
        """The stage's old codes and scales were last read before `wait` published, so no reader is left."""
        _, stage = divide(step, self.stages)
        super().fetch(step, [place for place, _ in pieces])
        # The warps join after each store, so all see these scales when their step comes.
        for i, (_, planes) in enumerate(pieces):
            target = self.plane_buffers.at[stage, :, pl.ds(i * self.walk.piece, self.walk.piece)]
            plgpu.store(target, planes, optimized=False)  # type: ignore[attr-defined]

    def wait(self, step: Scalar) -> tuple[Ref, Ref]:
        """Waits for a step's codes, and widens them.

        Each warp is done with the last step's matmuls, and the warps join before a store: `widened` has no reader.
        """
        _, stage = divide(step, self.stages)
        span, layout = self.walk.span(self.first_step + step), _by_rows(16, _STRIP).reduce(1)
        slots = plgpu.broadcasted_iota(jnp.int32, (self.walk.keys,), 0, layout=layout)
        # This index is 0. If the compiler knew that, it would keep every matmul's descriptors in registers.
        index = step >> 30
        targets = self.keys_and_values([buffer.at[index] for buffer in self.widened])
        for part, (codes, target) in enumerate(zip(super().wait(step), targets, strict=True)):
            _widen_into(target, codes, self._scales(stage, part, span.counts(slots), layout))
        # Before the matmuls read the values, and before the copy that overwrites the codes.
        self.generation.publish()
        return targets

    def _scales(self, stage: Scalar, part: int, counts: Bool[Array, " keys"], layout: Any) -> Float32[Array, " keys"]:
        """The scales of K or of V. Every code widens to a finite number, so a scale of 0 clears a slot's garbage."""
        planes = (_load(self.plane_buffers.at[stage, 4 * part + byte], layout) for byte in range(4))
        first, second, third, last = (plane.astype(jnp.int32) & 0xFF for plane in planes)
        bits = first | second << 8 | third << 16 | last << 24
        return lax.bitcast_convert_type(jnp.where(counts, bits, 0), jnp.float32)


def _widen_into(target: Ref, codes: Ref, scales: Float32[Array, " keys"]) -> None:
    # Unrolled, every strip's addresses would be kept in registers across the steps.
    @pl.loop(0, codes.shape[1] // _STRIP)
    def widen_strip(index: Scalar) -> None:
        strip = slice(None), pl.ds(index * _STRIP, _STRIP)
        values = _widen(_load(codes.at[strip], _by_rows(16, _STRIP)), scales).astype(target.dtype)
        plgpu.store(target.at[strip], values, optimized=False)  # type: ignore[attr-defined]


def _widen(codes: Shaped[Array, "keys columns"], scales: Float32[Array, " keys"]) -> Float32[Array, "keys columns"]:
    """Each code times its row's scale, by bit operations. Converting integers is slow, and an A100 has no float8."""
    if codes.dtype == jnp.int8:
        # Flipping its sign bit adds 128 to a code. That goes in the fraction of a float whose step is 1.
        bits = (codes.astype(jnp.int32) & 0xFF) ^ 0x4B00_0080
        values = lax.bitcast_convert_type(bits, jnp.float32) - (2.0**23 + 128)
    else:
        # The sign, exponent and fraction go in those fields of a float16, whose exponent has a bias that is 8 greater.
        bits = (lax.bitcast_convert_type(codes, jnp.int8).astype(jnp.int16) << 7) & ~0x4000
        values, scales = lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32), scales * 2.0**8
    return values * lax.broadcast_in_dim(scales, codes.shape, [0])


def _by_rows(rows: int, columns: int) -> Any:
    """A layout in which each thread has neighbouring entries of one row, in every tile of this shape."""
    tiling = plgpu.Tiling(((rows, columns), (rows // 4, columns), (rows * columns // 128,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def _load(source: Ref, layout: Any) -> Array:
    return plgpu.load(source, layout=layout, optimized=False)  # type: ignore[call-arg]
