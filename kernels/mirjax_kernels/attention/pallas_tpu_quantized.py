"""How the TPU kernel reads and writes 8-bit pages.

Codes are exact in bfloat16, so they are multiplied as they are, and the scales go on the scores and the weights. A
page has a multiple of 128 tokens, so each plane of its scales is whole runs of lanes, in the order of the scores.
"""

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Int32, Shaped

from mirjax_kernels.attention.pallas_tpu_tasks import LANES
from mirjax_kernels.attention.quantized import FORMATS, SCALE_PLANES, kv_cache_dtype_of, page_rows

PAGE_SIZES = (128, 256)

# The rows of a page that follow its codes.
ScaleRows = Shaped[Array, "kv_heads scale_rows two_dim"]


def as_scale_rows(
    planes: Shaped[Array, "tiles kv_heads tile_tokens 8"], page_size: int, width: int
) -> Shaped[Array, "tiles kv_heads scale_rows two_dim"]:
    """Lays out each tile's new scales as those of a page in which the tile starts at every 128th slot."""
    tiles, kv_heads, tokens, _ = planes.shape
    by_plane = jnp.pad(planes.swapaxes(2, 3), [(0, 0), (0, 0), (0, 0), (0, LANES - tokens)])
    flat = jnp.tile(by_plane, page_size // LANES).reshape(tiles, kv_heads, -1)
    rows = page_rows(page_size, width, kv_cache_dtype_of(planes)) - page_size
    return jnp.pad(flat, [(0, 0), (0, 0), (0, rows * width - flat.shape[-1])]).reshape(tiles, kv_heads, rows, width)


def merge_scales(old: ScaleRows, new: ScaleRows, page_size: int, origin: Array, start: Array, stop: Array) -> ScaleRows:
    """A page's scales, with those of the slots `start:stop` taken from a tile whose first token has slot `origin`."""
    width = old.shape[-1]
    runs = jnp.split(as_words(new), width // LANES, axis=-1)
    moved = jnp.concatenate([pltpu.roll(run, origin & (LANES - 1), axis=2) for run in runs], axis=-1)
    places = lax.broadcasted_iota(jnp.int32, old.shape, 1) * width + lax.broadcasted_iota(jnp.int32, old.shape, 2)
    slots = places & (page_size - 1)
    is_new = (slots >= start) & (slots < stop) & (places < SCALE_PLANES * page_size)
    return as_bytes(jnp.where(is_new, moved, as_words(old)), old.dtype)


def read_scales(pages: list[ScaleRows], page_size: int, slots: int) -> list[Float32[Array, "kv_heads 1 slots"]]:
    """The scales of K and of V in the first `slots` slots of these pages."""
    words = [as_words(rows) & 0xFF for rows in pages]

    def run(part: int, first: int) -> Int32[Array, "kv_heads 1 lanes"]:
        rows, bits = words[first // page_size], jnp.int32(0)
        for byte in range(4):
            row, column = divmod((4 * part + byte) * page_size + first % page_size, rows.shape[-1])
            bits |= rows[:, row : row + 1, column : column + LANES] << 8 * byte
        return bits

    parts = (jnp.concatenate([run(part, first) for first in range(0, slots, LANES)], axis=-1) for part in range(2))
    return [lax.bitcast_convert_type(bits, jnp.float32) for bits in parts]


def widen_codes(codes: Shaped[Array, "..."], dtype: jnp.dtype) -> Float[Array, "..."]:
    known = FORMATS[str(kv_cache_dtype_of(codes))]
    return lax.bitcast_convert_type(codes, known.codes).astype(jnp.float32).astype(dtype)


def as_words(data: Shaped[Array, "..."]) -> Int32[Array, "..."]:
    """Each byte as a signed word. A TPU has few operations on bytes."""
    return lax.bitcast_convert_type(data, jnp.int8).astype(jnp.int32)


def as_bytes(words: Int32[Array, "..."], dtype: jnp.dtype) -> Shaped[Array, "..."]:
    return lax.bitcast_convert_type(words.astype(jnp.int8), dtype)
