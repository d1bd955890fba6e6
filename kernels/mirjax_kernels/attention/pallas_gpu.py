"""Both attention ops for Ampere, Ada and Hopper GPUs: what they support, and the packing around the kernel.

The query heads that share a K/V head are rows of one matrix, a row for each token and head, so a page is read
once for all of them. A request's rows are cut into tiles, and a decode is just a tile with few live rows.
Where that gives too few blocks to fill the GPU, each tile's keys are split over several, and merged afterwards.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from mirjax_kernels import mosaic_gpu as hardware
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
from mirjax_kernels.attention.pallas_gpu_kernel import Rows, attend_tiles
from mirjax_kernels.attention.pallas_gpu_keys import Tiles
from mirjax_kernels.attention.pallas_gpu_sizes import DECODE_ROWS, HEAD_SIZES, TileSizes, default_sizes, sizes_to_try
from mirjax_kernels.attention.tuning import Phase, tuned
from mirjax_kernels.mosaic_gpu import ROW_ALIGNMENT

# There are no more splits than the longest view has runs of so many keys.
_KEYS_FOR_A_SPLIT = 128

unsupported_device = hardware.unsupported_device


def unsupported_shape(shape: AttentionShape, *, interpret: bool) -> str | None:
    """Why the kernel cannot run this shape with the installed jax, or None if it can."""
    if shape.beyond_pallas:
        return shape.beyond_pallas
    if shape.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, but the dtype is {jnp.dtype(shape.dtype).name}"
    if shape.head_dim not in HEAD_SIZES:
        return f"it needs a head size of 64, 128 or 256, but the model's is {shape.head_dim}"
    if shape.page_size % 16:
        return f"it needs a page_size that is a multiple of 16, such as 64, but it is {shape.page_size}"
    return hardware.missing_interpreter() if interpret else None


def candidates(shape: AttentionShape, phase: Phase) -> list[TileSizes]:
    """The tile sizes that are worth timing on the GPU that is being compiled for."""
    return sizes_to_try(hardware.target_gpu(), shape.head_dim, phase)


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
    _, kv_heads, page_size, _ = pages.shape
    group, max_pages = heads // kv_heads, batch.block_tables.shape[1]
    gpu = hardware.INTERPRETED if interpret else hardware.target_gpu()
    shape = AttentionShape(heads, kv_heads, dim, page_size, q.dtype, len(batch.block_tables), max_pages)
    phase: Phase = "decode" if max_query_len * group <= DECODE_ROWS else "prefill"
    sizes = tuned("pallas_gpu", shape, phase, default_sizes(gpu, dim, phase), candidates)

    # Shapes are static, so they allow for the worst batch: every request ends just past an edge.
    requests = min(len(batch.query_lens), tokens)
    num_tiles, num_bands = (
        min((tokens * group + requests * (unit - 1)) // unit, requests * pl.cdiv(max_query_len * group, unit))
        for unit in (sizes.rows, ROW_ALIGNMENT)
    )
    # A tile is loaded whole, so there is room for one past the last request.
    num_rows = num_bands * ROW_ALIGNMENT + sizes.rows
    in_view = max_pages * page_size
    in_view = in_view if sight.window is None else min(in_view, sight.keep_tokens + sight.window)
    splits = max(1, min(sizes.blocks * gpu.cores // (num_tiles * kv_heads), in_view // _KEYS_FOR_A_SPLIT))

    pages = write_pages(k, v, pages, batch, page_offset)
    request, _, live = locate_tokens(batch, tokens)
    # Each token's query heads, counted from its request's first row and from the first of all.
    own_rows = jnp.arange(tokens * group).reshape(tokens, group) - batch.query_starts[request, None] * group
    rows = jnp.where(live[:, None], _first_bands(batch, group)[request, None] * ROW_ALIGNMENT + own_rows, num_rows)

    def pack(queries: Queries) -> Rows:
        by_row = queries.reshape(tokens, kv_heads, group, dim).swapaxes(1, 2).reshape(tokens, group, -1)
        return jnp.zeros((num_rows, kv_heads * dim), q.dtype).at[rows].set(by_row, mode="drop")

    parts = attend_tiles(
        pack(q),
        pages,
        batch.block_tables,
        page_offset,
        _cut_into_tiles(batch, sight, num_tiles, group, sizes.rows),
        sight if sight.kept_q is None else dataclasses.replace(sight, kept_q=pack(sight.kept_q)),
        generation=gpu.generation,
        sizes=sizes,
        splits=splits,
        group=group,
        scale=scale,
        interpret=interpret,
    )
    outputs = parts.outputs.at[:, rows].get(mode="fill", fill_value=0).reshape(splits, tokens, group, kv_heads, dim)
    if parts.masses is None:
        return outputs[0].swapaxes(1, 2).reshape(q.shape), pages
    tile = _tile_ends(batch, group, sizes.rows)[request, None] - 1 - own_rows // sizes.rows
    masses = jnp.where(live[:, None, None, None], parts.masses[tile, :, :, own_rows % sizes.rows], 0)
    return _merge(outputs, jnp.moveaxis(masses, 2, 0)).swapaxes(1, 2).reshape(q.shape), pages


def _merge(
    outputs: Float[Array, "splits *rows dim"], masses: Float[Array, "splits *rows"]
) -> Float[Array, "*rows dim"]:
    """Weighs each split by its share of the softmax. One with no keys may hold NaN, which a weight would not hide."""
    weights = jnp.exp2(masses - masses.max(0))[..., None]
    defined = jnp.where(masses[..., None] == -jnp.inf, 0, outputs)
    return ((defined * weights).sum(0) / weights.sum(0)).astype(outputs.dtype)


def _first_bands(batch: RaggedBatch, group: int) -> Int[Array, " requests"]:
    """Where each request's rows start. No two share a band, so no tile's store touches another's rows."""
    bands = pl.cdiv(batch.query_lens * group, ROW_ALIGNMENT)
    return jnp.cumsum(bands) - bands


def _tile_ends(batch: RaggedBatch, group: int, tile_rows: int) -> Int[Array, " requests"]:
    """Where each request's tiles end in the work list."""
    return jnp.cumsum(pl.cdiv(batch.query_lens * group, tile_rows))


def _cut_into_tiles(batch: RaggedBatch, sight: Sight, num_tiles: int, group: int, tile_rows: int) -> Tiles:
    """Lists each request's tiles, last first: those see the most keys, so they should start the soonest."""
    ends = _tile_ends(batch, group, tile_rows)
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
