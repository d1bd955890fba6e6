"""Both attention ops for Hopper GPUs: what they support, the tile sizes, and the packing around the kernel.

The query heads that share a K/V head are rows of one matrix, a row for each token and head, so a page is read
once for all of them. A request's rows are cut into tiles, and a decode is just a tile with few live rows.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from mirjax_kernels.attention.layout import (
    AttentionShape,
    KeysOrValues,
    Pages,
    Queries,
    RaggedBatch,
    Sight,
    locate_tokens,
    write_pages,
)
from mirjax_kernels.attention.pallas_gpu_kernel import ROW_ALIGNMENT, Rows, TileSizes, attend_tiles
from mirjax_kernels.attention.pallas_gpu_keys import Tiles

# By head size. Up to 128, two blocks fit in a core's shared memory and registers, so that one's softmax can
# overlap the other's matmuls. Prefill has as many rows as the registers hold, to read each page less often.
DECODE_SIZES = {
    64: TileSizes(rows=64, keys=128, stages=3),
    128: TileSizes(rows=64, keys=64, stages=3),
    256: TileSizes(rows=64, keys=64, stages=3),
}
PREFILL_SIZES = {
    64: TileSizes(rows=128, keys=64, stages=3),
    128: TileSizes(rows=128, keys=64, stages=2),
    256: TileSizes(rows=64, keys=64, stages=2),
}


def unsupported_shape(shape: AttentionShape, *, interpret: bool) -> str | None:
    """Why the kernel cannot run this shape with the installed jax, or None if it can."""
    if shape.beyond_pallas:
        return shape.beyond_pallas
    if shape.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, but the dtype is {jnp.dtype(shape.dtype).name}"
    if shape.head_dim not in DECODE_SIZES:
        return f"it needs a head size of 64, 128 or 256, but the model's is {shape.head_dim}"
    if shape.page_size % 16:
        return f"it needs a page_size that is a multiple of 16, such as 64, but it is {shape.page_size}"
    if interpret and jax.__version_info__ < (0, 12):
        return f"its interpreter needs jax 0.12, but this is {jax.__version__} (upgrade, on Python 3.12)"
    return None


def unsupported_device(device: jax.Device) -> str | None:
    """Why the kernel cannot run on this device, or None if it can."""
    # An AMD GPU has this attribute too, with a value such as "gfx942".
    capability = str(getattr(device, "compute_capability", ""))
    if device.platform == "gpu" and capability.startswith("9."):
        return None
    found = f"{device.device_kind} ({capability})" if capability else device.device_kind
    return f"it needs an NVIDIA Hopper GPU (compute capability 9.x), but the device is {found}"


def attend(
    q: Queries,
    k: KeysOrValues,
    v: KeysOrValues,
    pages: Pages,
    batch: RaggedBatch,
    sight: Sight,
    *,
    page_offset: Int[Array, ""],
    scale: float,
    max_query_len: int,
    interpret: bool,
) -> tuple[Queries, Pages]:
    """Either op, with its arguments checked and its defaults filled in."""
    tokens, heads, dim = q.shape
    kv_heads = pages.shape[1]
    group = heads // kv_heads
    sizes = DECODE_SIZES[dim] if max_query_len * group <= DECODE_SIZES[dim].rows else PREFILL_SIZES[dim]

    # Shapes are static, so they allow for the worst batch: every request ends just past an edge.
    requests = min(len(batch.query_lens), tokens)
    num_tiles, num_bands = (
        min((tokens * group + requests * (unit - 1)) // unit, requests * pl.cdiv(max_query_len * group, unit))
        for unit in (sizes.rows, ROW_ALIGNMENT)
    )
    # A tile is loaded whole, so there is room for one past the last request.
    num_rows = num_bands * ROW_ALIGNMENT + sizes.rows

    pages = write_pages(k, v, pages, batch, page_offset)
    rows = _rows_of_tokens(batch, tokens, group, nowhere=num_rows)

    def pack(queries: Queries) -> Rows:
        by_row = queries.reshape(tokens, kv_heads, group, dim).swapaxes(1, 2)
        return jnp.zeros((num_rows, kv_heads, dim), q.dtype).at[rows].set(by_row, mode="drop")

    packed = attend_tiles(
        pack(q),
        pages,
        batch.block_tables,
        page_offset,
        _cut_into_tiles(batch, sight, num_tiles, group, sizes.rows),
        sight if sight.kept_q is None else dataclasses.replace(sight, kept_q=pack(sight.kept_q)),
        sizes=sizes,
        group=group,
        scale=scale,
        interpret=interpret,
    )
    by_row = packed.at[rows].get(mode="fill", fill_value=0)
    return by_row.swapaxes(1, 2).reshape(q.shape), pages


def _first_bands(batch: RaggedBatch, group: int) -> Int[Array, " requests"]:
    """Where each request's rows start. No two share a band, so no tile's store touches another's rows."""
    bands = pl.cdiv(batch.query_lens * group, ROW_ALIGNMENT)
    return jnp.cumsum(bands) - bands


def _rows_of_tokens(batch: RaggedBatch, tokens: int, group: int, nowhere: int) -> Int[Array, "tokens group"]:
    """The row of each token's query heads, or `nowhere` for a token of no request."""
    request, _, live = locate_tokens(batch, tokens)
    origins = _first_bands(batch, group) * ROW_ALIGNMENT - batch.query_starts * group
    rows = origins[request, None] + jnp.arange(tokens * group).reshape(tokens, group)
    return jnp.where(live[:, None], rows, nowhere)


def _cut_into_tiles(batch: RaggedBatch, sight: Sight, num_tiles: int, group: int, tile_rows: int) -> Tiles:
    """Lists each request's tiles, last first: those see the most keys, so they should start the soonest."""
    ends = jnp.cumsum(pl.cdiv(batch.query_lens * group, tile_rows))
    tile = jnp.arange(num_tiles)
    request = jnp.minimum((tile[:, None] >= ends).sum(1), len(ends) - 1)
    rows_before = (ends[request] - 1 - tile) * tile_rows
    live_rows = jnp.minimum(batch.query_lens[request] * group - rows_before, tile_rows)
    rank = (batch.context_lens - batch.query_lens)[request] * group + rows_before
    first_keys = None if batch.first_keys is None else batch.first_keys[request]
    from_zero = sight.window is None and first_keys is None and not sight.keep_tokens
    tiles = Tiles(
        request=request,
        first_band=_first_bands(batch, group)[request] + rows_before // ROW_ALIGNMENT,
        bands=pl.cdiv(live_rows, ROW_ALIGNMENT),
        rank=rank,
        key_start=None if from_zero else sight.window_start(rank // group, first_keys),
        key_end=jnp.where(tile < ends[-1], pl.cdiv(rank + live_rows, group), 0),
    )
    return jax.tree.map(lambda field: field.astype(jnp.int32), tiles)
