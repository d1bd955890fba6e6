"""The work list of the Mosaic GPU kernel: a batch is cut into tiles, and each tile's keys into splits.

A GPU runs a fixed number of tasks at once, and a tile gets its share of those as its number of splits. So no task is
much longer than an even share of the step's work, however unequal the contexts are. The plan is made on the device. It
depends on no layer's values, so unrolled layers share one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from mirjax_kernels.attention.layout import AttentionShape, RaggedBatch, Sight, expand, locate_tokens, starts_of
from mirjax_kernels.attention.pallas_gpu_keys import Tasks, Tiles, Walk
from mirjax_kernels.attention.pallas_gpu_sizes import DECODE_ROWS, TileSizes, value_slices
from mirjax_kernels.mosaic_gpu import ROW_ALIGNMENT

# A tile gets at most one split for this many keys.
_KEYS_FOR_A_SPLIT = 128
# The merge has a static shape, so it costs the same when nothing is split. These bound it to some microseconds:
# the tokens of a mixed step that may be split, and those tokens' elements times the most splits that one may have.
_MERGED_TOKENS = 128
_MERGED_ELEMENTS = 1 << 24
# CUDA's limit for a grid's second axis.
_MOST_TASKS = 65_535


class Layout(NamedTuple):
    """The static sizes of a call. They allow for the worst batch, in which every request ends just past an edge."""

    sizes: TileSizes
    tokens: int
    group: int
    page_size: int
    tiles: int
    # Bands of packed queries. The result has as many, and then `bands_per_part` for each part.
    bands: int
    # A part is the result of one split. There are as many as the GPU runs tasks at once, or none if nothing can split.
    parts: int
    bands_per_part: int
    most_splits: int
    merged_rows: int

    @property
    def result_rows(self) -> int:
        return (self.bands + self.parts * self.bands_per_part) * ROW_ALIGNMENT


class Merge(NamedTuple):
    """The rows of the tiles that are split. Row `i` is row `tile_row[i]` of `splits[i]` parts from `first_part[i]`."""

    first_part: Int[Array, " merged_rows"]
    splits: Int[Array, " merged_rows"]
    tile_row: Int[Array, " merged_rows"]
    # Which of these rows each query is, or -1 if its tile is not split.
    places: Int[Array, "tokens group"]


class Plan(NamedTuple):
    """The kernel's tasks, longest first, and how queries are packed for it. An index past the end stands for none."""

    tasks: Tasks
    # The query in each packed row, as `token * group + head`.
    sources: Int[Array, " rows"]
    # The packed row of each query.
    places: Int[Array, "tokens group"]
    merge: Merge | None


def lay_out(
    shape: AttentionShape, sight: Sight, tokens: int, max_query_len: int, sizes: TileSizes, blocks: int
) -> Layout:
    """The layout for a GPU that should run `blocks` blocks at once. With 0, nothing is split."""
    # The largest tile has no registers for both a split and a change of queries. A window bounds those contexts.
    crowded = sight.kept_q is not None and sizes.rows * shape.head_dim >= 128 * 128 and sizes.rows > DECODE_ROWS
    if crowded and jax.__version_info__ < (0, 12):  # An older compiler spills it even unsplit.
        sizes, crowded = sizes._replace(rows=DECODE_ROWS), False
    group, requests = shape.heads // shape.kv_heads, min(shape.requests, tokens)
    tiles, bands = (
        min((tokens * group + requests * (unit - 1)) // unit, requests * pl.cdiv(max_query_len * group, unit))
        for unit in (sizes.rows, ROW_ALIGNMENT)
    )
    if tiles + blocks > _MOST_TASKS:
        raise ValueError(f"{tokens} tokens are too many for one call of pallas_gpu; lower max_num_batched_tokens")
    in_view = shape.max_pages * shape.page_size
    if sight.window is not None:
        in_view = min(in_view, sight.keep_tokens + sight.window)
    parts = blocks // (shape.kv_heads * value_slices(shape.head_dim))
    tile_rows = min(max_query_len * group, sizes.rows)
    # A tile that is split has two parts at least.
    merged_rows = min(tokens * group, parts // 2 * tile_rows, max(parts // 2, _MERGED_TOKENS) * group)
    affordable = _MERGED_ELEMENTS // max(merged_rows * shape.kv_heads * shape.head_dim, 1)
    most_splits = min(parts, in_view // _KEYS_FOR_A_SPLIT, affordable)
    if most_splits < 2 or crowded:
        parts, most_splits, merged_rows = 0, 1, 0
    bands_per_part = pl.cdiv(tile_rows, ROW_ALIGNMENT)
    return Layout(sizes, tokens, group, shape.page_size, tiles, bands, parts, bands_per_part, most_splits, merged_rows)


def plan_tasks(batch: RaggedBatch, sight: Sight, layout: Layout) -> Plan:
    """Plans a step. Of `sight`, only the window and the number of kept tokens count."""
    group, tile_rows = layout.group, layout.sizes.rows
    rows = batch.query_lens * group
    # No two requests share a band, so no tile's store touches another's rows.
    bands, tile_counts = pl.cdiv(rows, ROW_ALIGNMENT), pl.cdiv(rows, tile_rows)
    first_bands = starts_of(bands)

    # A tile is loaded whole, so there is room for one past the last request.
    owner, row = expand(bands * ROW_ALIGNMENT, layout.bands * ROW_ALIGNMENT + tile_rows)
    sources = jnp.where(row < rows[owner], batch.query_starts[owner] * group + row, layout.tokens * group)
    request, _, live = locate_tokens(batch, layout.tokens)
    request_rows = jnp.arange(layout.tokens * group).reshape(-1, group) - batch.query_starts[request, None] * group
    places = jnp.where(live[:, None], first_bands[request, None] * ROW_ALIGNMENT + request_rows, layout.result_rows)

    tiles, live_rows = _cut_into_tiles(batch, sight, layout, tile_counts, first_bands)
    steps = Walk(tiles, sight, layout.sizes.keys, layout.page_size).steps
    if not layout.parts:
        return Plan(_longest_first(Tasks(tiles, None, steps, None)), sources, places, None)

    splits = _count_splits(steps, live_rows, layout)
    first_parts = starts_of(jnp.where(splits > 1, splits, 0))
    # Each part past a tile's first is one more task.
    tile, split = expand(splits, layout.tiles + layout.parts - 1)
    used = split < splits[tile]
    first_step, stop_step = (jnp.where(used, edge * steps[tile] // splits[tile], 0) for edge in (split, split + 1))
    part = jnp.where(splits[tile] > 1, first_parts[tile] + split, -1)
    tasks = Tasks(jax.tree.map(lambda field: field[tile], tiles), first_step, stop_step, part)

    merged_counts = jnp.where(splits > 1, live_rows, 0)
    tile, tile_row = expand(merged_counts, layout.merged_rows)
    query_tile = starts_of(tile_counts)[request, None] + request_rows // tile_rows
    is_merged = live[:, None] & (splits[query_tile] > 1)
    merge = Merge(
        first_part=first_parts[tile],
        splits=jnp.where(tile_row < merged_counts[tile], splits[tile], 0),
        tile_row=tile_row,
        places=jnp.where(is_merged, starts_of(merged_counts)[query_tile] + request_rows % tile_rows, -1),
    )
    return Plan(_longest_first(tasks), sources, places, merge)


def _cut_into_tiles(
    batch: RaggedBatch,
    sight: Sight,
    layout: Layout,
    counts: Int[Array, " requests"],
    first_bands: Int[Array, " requests"],
) -> tuple[Tiles, Int[Array, " tiles"]]:
    """Each request's tiles in order, and how many of each tile's rows are live."""
    group, tile_rows = layout.group, layout.sizes.rows
    request, nth = expand(counts, layout.tiles)
    rows_before = nth * tile_rows
    live_rows = jnp.clip(batch.query_lens[request] * group - rows_before, 0, tile_rows)
    rank = (batch.context_lens - batch.query_lens)[request] * group + rows_before
    first_keys = None if batch.first_keys is None else batch.first_keys[request]
    from_zero = sight.window is None and first_keys is None and not sight.keep_tokens
    tiles = Tiles(
        request=request,
        first_band=first_bands[request] + rows_before // ROW_ALIGNMENT,
        bands=pl.cdiv(live_rows, ROW_ALIGNMENT),
        rank=rank,
        key_start=None if from_zero else sight.window_start(rank // group, first_keys),
        key_end=jnp.where(live_rows > 0, pl.cdiv(rank + live_rows, group), 0),
    )
    return jax.tree.map(lambda field: field.astype(jnp.int32), tiles), live_rows


def _count_splits(steps: Int[Array, " tiles"], live_rows: Int[Array, " tiles"], layout: Layout) -> Int[Array, " tiles"]:
    """Each tile's share of the parts, rounded down so that all fit. No split is then twice an even share of steps."""
    share = steps * layout.parts // jnp.maximum(steps.sum(), 1)
    splits = jnp.minimum(share, jnp.minimum(steps * layout.sizes.keys // _KEYS_FOR_A_SPLIT, layout.most_splits))
    # Where the merge has too few rows for all, the longest tiles get them.
    index = jnp.arange(len(steps))
    ahead = (steps > steps[:, None]) | ((steps == steps[:, None]) & (index <= index[:, None]))
    fits = jnp.where(ahead & (splits > 1), live_rows, 0).sum(1) <= layout.merged_rows
    return jnp.where(fits, jnp.maximum(splits, 1), 1)


def _longest_first(tasks: Tasks) -> Tasks:
    """Blocks start in the order of the grid, so the short ones fill the gaps at the end."""
    steps = tasks.stop_step if tasks.first_step is None else tasks.stop_step - tasks.first_step
    order = jnp.argsort(-steps)
    return jax.tree.map(lambda field: field[order].astype(jnp.int32), tasks)
