"""The Mosaic GPU kernel of the causal convolution and SiLU, which updates each row's history in place.

A block takes some channels of a tile of one row's tokens. Only a row's first tile touches its history, and each
thread writes just the entries that it has read, so there is no race.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels import mosaic_gpu as hardware
from mirjax_kernels.mosaic_gpu import Ref
from mirjax_kernels.recurrent.layout import Spans

THREADS = 128
# A history is no longer than this, so a later tile finds all that it needs in its row's tokens.
TILE_TOKENS = 16

Window = tuple[Float32[Array, " width"], ...]


def _block_width(channels: int) -> int:
    """The channels of a block: four for each thread, if they divide so."""
    return math.gcd(channels, 4 * THREADS)


def convolve_tiles(
    x: Float[Array, "tokens channels"],
    conv_weight: Float32[Array, "taps channels"],
    spans: Spans,
    offsets: Int[Array, " tiles"],
    pool: Ref,
    *,
    padding: int,
    write: bool,
    interpret: bool,
) -> Float32[Array, "padded_tokens channels"]:
    """Tile `i` starts `offsets[i]` tokens into span `i`. Results of no tile are undefined, as is the `padding`."""
    tokens, channels = x.shape
    kernel = plgpu.kernel(
        functools.partial(_block, write=write),
        out_type=jax.ShapeDtypeStruct((tokens + padding, channels), jnp.float32),
        grid=(len(offsets) * (channels // _block_width(channels)),),
        grid_names=("block",),
        kernel_name="gated_delta_conv",
        compiler_params=plgpu.CompilerParams(
            reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
        ),
        interpret=hardware.interpreter() if interpret else None,
    )
    return kernel(x, conv_weight, spans, offsets, pool)


def _block(x: Ref, conv_weight: Ref, spans: Spans, offsets: Ref, pool: Ref, out: Ref, *, write: bool) -> None:
    taps, channels = conv_weight.shape
    block, width = lax.axis_index("block"), _block_width(channels)
    tile, first_channel = lax.div(block, channels // width), lax.rem(block, channels // width) * width
    span, offset = jax.tree.map(lambda field: field[tile], spans), offsets[tile]
    columns, layout = pl.ds(first_channel, width), plgpu.Layout.WG_STRIDED((width,), vec_size=width // THREADS)

    def load(source: Ref) -> Float32[Array, " width"]:
        return plgpu.layout_cast(source[...], layout).astype(jnp.float32)

    def history(tap: int) -> Ref:
        # Indexed axis by axis, so that the offset is computed in 64 bits.
        return pool.at[span.slot, pl.ds(tap * channels + first_channel, width)]

    def inputs_before(end: Int[Array, ""]) -> Window:
        return tuple(load(x.at[span.start + end - back, columns]) for back in range(taps - 1, 0, -1))

    def stored_window() -> Window:
        zeros = plgpu.layout_cast(jnp.zeros(width, jnp.float32), layout)
        return lax.cond(
            span.earlier > 0,
            lambda: tuple(load(history(tap)) for tap in range(taps - 1)),
            lambda: (zeros,) * (taps - 1),
        )

    @pl.when(offset < span.length)
    def convolve_tile() -> None:
        weights = [load(conv_weight.at[tap, columns]) for tap in range(taps)]

        def convolve(i: Int[Array, ""], window: Window) -> Window:
            window = *window, load(x.at[span.start + i, columns])
            total = functools.reduce(jnp.add, map(jnp.multiply, window, weights))
            out[span.start + i, columns] = total / (1 + jnp.exp(-total))
            return window[1:]

        window = lax.cond(offset == 0, stored_window, lambda: inputs_before(offset))
        window = lax.fori_loop(offset, jnp.minimum(offset + TILE_TOKENS, span.length), convolve, window)

        @pl.when(write and offset == 0)
        def store_history() -> None:
            last = lax.cond(span.length > TILE_TOKENS, lambda: inputs_before(span.length), lambda: window)
            for tap, inputs in enumerate(last):
                history(tap)[...] = inputs
