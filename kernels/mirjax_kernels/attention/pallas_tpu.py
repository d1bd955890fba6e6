"""Paged and sink attention on a TPU: what it supports, its tile sizes, and how arrays are laid out in tiles.

Decodes and prefill chunks go through the same kernel, `pallas_tpu_kernel`, once each with their own tiles.
"""

import dataclasses
import functools
import re
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from mirjax_kernels.attention import pallas_tpu_quantized, tuning
from mirjax_kernels.attention.layout import (
    AttentionShape,
    KeysOrValues,
    Pages,
    Queries,
    RaggedBatch,
    Sight,
    locate_tokens,
    without_writes,
)
from mirjax_kernels.attention.pallas_tpu_kernel import CODE_STRIP, STRIP, Tiles, run_tasks
from mirjax_kernels.attention.pallas_tpu_tasks import LANES, SUBLANES, Task, Walk, covering, plan_tasks
from mirjax_kernels.attention.quantized import page_rows, quantize_rows
from mirjax_kernels.traffic import Copy

DTYPES = ("float32", "bfloat16")
HEAD_DIMS = (64, 128, 256, 512)
PAGE_SIZES = (16, 32, 64, 128, 256)

# The largest default tiles. `default_tiles` shrinks them until they fit the four bounds below.
DECODE_TILES = Tiles(tokens=1, keys=1024, kv_heads=8)
PREFILL_TILES = Tiles(tokens=128, keys=512, kv_heads=8)
BLOCK_BYTES = 2 << 20  # K and V in one block: enough to hide the latency of its copies.
ROWS_PER_KV_HEAD = 512  # Queries in one matmul: enough to hide loading the keys into the matrix unit.
UNROLLED_ROWS = 1024  # One head's softmax fills the wait for another's matmul. More rows only add spills.
TILE_ELEMENTS = 1 << 20  # Queries in one tile, times their width.

# Every TPU from v5 on has 1 MiB of scalar and at least 64 MiB of vector memory. The compiler needs the rest.
SMEM_BYTES = 960 << 10
VMEM_BYTES = 44 << 20


def unsupported_device(device: jax.Device) -> str | None:
    """Why the kernel cannot run on this device, or None if it can."""
    if device.platform != "tpu":
        return f"it needs a TPU, but the device is {device.device_kind}"
    if re.match(r"TPU v[2-4]\b", device.device_kind):
        return f"it needs the vector memory of TPU v5 or later, but the device is {device.device_kind}"
    return None


def unsupported_shape(shape: AttentionShape, *, interpret: bool) -> str | None:
    """Why the kernel cannot run this shape, or None if it can. The interpreter keeps to the same limits."""
    if shape.beyond_pallas:
        return shape.beyond_pallas
    dtype = jnp.dtype(shape.dtype).name
    if dtype not in DTYPES:
        return f"a TPU computes in {' or '.join(DTYPES)}, not {dtype}"
    if shape.head_dim not in HEAD_DIMS:
        return f"head size {shape.head_dim} is not one of {HEAD_DIMS}"
    if shape.page_size not in PAGE_SIZES:
        return f"page size {shape.page_size} is not one of {PAGE_SIZES}"
    if shape.kv_cache_dtype is not None and shape.page_size not in pallas_tpu_quantized.PAGE_SIZES:
        return f"an 8-bit KV cache needs a page size of 128 or 256, not {shape.page_size}"
    if not table_fits(shape.requests, shape.max_pages):
        smem = _smem_bytes(shape.requests, shape.max_pages)
        return (
            f"block tables of {shape.requests} requests by {shape.max_pages} pages need {smem >> 10} KiB of "
            f"scalar memory, but there are {SMEM_BYTES >> 10}; raise the page size, or lower the number of "
            "requests or the longest context"
        )
    tiles = _fit(default_tiles(shape, "prefill"), shape, PREFILL_TILES.tokens, window=None)
    if (vmem := _vmem_bytes(shape, tiles)) > VMEM_BYTES:
        return (
            f"{shape.kv_heads} K/V heads of size {shape.head_dim} in pages of {shape.page_size} need "
            f"{vmem >> 20} MiB of vector memory, but there are {VMEM_BYTES >> 20}; lower the page size, or "
            "split the heads over more devices"
        )
    return None


def table_fits(requests: int, max_pages: int) -> bool:
    """Whether block tables of this shape fit in scalar memory, beside a task for each request."""
    return _smem_bytes(requests, max_pages) <= SMEM_BYTES


def default_tiles(shape: AttentionShape, phase: tuning.Phase) -> Tiles:
    """The tile sizes for long requests, where the tuning table has none."""
    largest, group = DECODE_TILES if phase == "decode" else PREFILL_TILES, shape.heads // shape.kv_heads
    tokens = min(ROWS_PER_KV_HEAD // group, TILE_ELEMENTS // (shape.heads * _width(shape)))
    tokens = min(largest.tokens, _power_of_two_up_to(max(tokens, STRIP)))
    keys = _power_of_two_up_to(max(min(largest.keys, BLOCK_BYTES // _bytes_per_key(shape)), _fewest_keys(shape)))
    kv_heads = min(largest.kv_heads, UNROLLED_ROWS // (group * tokens))
    return Tiles(tokens, keys, _divisor_up_to(kv_heads, shape.kv_heads))


def candidates(shape: AttentionShape, phase: tuning.Phase) -> list[Tiles]:
    """The default with its sizes scaled one or two at a time, if they leave room for every option."""
    default = default_tiles(shape, phase)
    factors: list[tuple[float, float, float]] = [(1, 2, 1), (1, 0.5, 1), (1, 1, 2), (1, 1, 0.5)]
    if phase == "decode":
        factors += [(1, 4, 1), (1, 0.25, 1), (1, 2, 0.5)]
    else:
        factors += [(2, 1, 0.5), (0.5, 1, 2), (1, 2, 0.5), (1, 0.5, 2), (2, 0.5, 1), (0.5, 2, 1)]

    def scaled(tokens: float, keys: float, kv_heads: float) -> Tiles:
        return Tiles(
            1 if phase == "decode" else max(int(default.tokens * tokens), STRIP),
            max(int(default.keys * keys), _fewest_keys(shape)),
            _divisor_up_to(int(default.kv_heads * kv_heads), shape.kv_heads),
        )

    with_sinks = dataclasses.replace(shape, sink_attention=True)
    others = dict.fromkeys(tiles for factor in factors if (tiles := scaled(*factor)) != default)
    fitting = [tiles for tiles in others if _vmem_bytes(with_sinks, tiles) <= VMEM_BYTES]
    # A tile's new scales must fit in one run of lanes.
    return [tiles for tiles in fitting if shape.kv_cache_dtype is None or tiles.tokens <= LANES]


def tiles_for(
    shape: AttentionShape, max_query_len: int, window: int | None = None, device: jax.Device | None = None
) -> Tiles:
    """The tiles for requests of at most `max_query_len` queries, on `device` or the one being compiled for."""
    phase: tuning.Phase = "decode" if max_query_len == 1 else "prefill"
    tiles = tuning.tuned("pallas_tpu", shape, phase, default_tiles(shape, phase), candidates, device)
    return _fit(tiles, shape, max_query_len, window)


def _fit(tiles: Tiles, shape: AttentionShape, max_query_len: int, window: int | None) -> Tiles:
    """Shrinks tiles to the longest query, the tables and the window. Fewer tokens leave room for more heads."""
    tokens = min(tiles.tokens, max(pl.next_power_of_2(max_query_len), STRIP))
    keys = min(tiles.keys, max(pl.next_power_of_2(shape.max_pages * shape.page_size), _fewest_keys(shape)))
    if window is not None:
        # A block costs the same however little of it is in view, so the most that a task spans is split evenly.
        span = (shape.page_size - 1) + (window - 1) + tokens
        keys = _round_up(pl.cdiv(span, pl.cdiv(span, keys)), _fewest_keys(shape))
    kv_heads = max(tiles.kv_heads, min(tiles.kv_heads * tiles.tokens // tokens, PREFILL_TILES.kv_heads))
    return Tiles(tokens, keys, _divisor_up_to(kv_heads, shape.kv_heads))


def attend(
    q: Queries,
    k: KeysOrValues | None,
    v: KeysOrValues | None,
    pages: Pages,
    batch: RaggedBatch,
    sight: Sight,
    *,
    page_offset: Int[Array, ""],
    scale: float,
    max_query_len: int,
    interpret: bool,
) -> tuple[Queries, Pages]:
    """Runs paged or sink attention. The caller has checked the arguments and filled in the defaults."""

    def run(
        q: Queries, new: Array, pages: Pages, batch: RaggedBatch, sight: Sight, longest: int
    ) -> tuple[Queries, Pages]:
        tiles = tiles_for(_shape_of(q, pages, batch, sight), longest, sight.window)
        return attend_in_tiles(q, new, pages, batch, sight, page_offset, tiles=tiles, scale=scale, interpret=interpret)

    if k is None or v is None:
        k, v, batch = without_writes(q, pages, batch)
    new = jnp.concatenate([k, v], axis=-1)
    if max_query_len == 1:
        return run(q, new, pages, batch, sight, 1)

    chunks, decodes = _chunks_and_decodes(batch)
    out, pages = run(q, new, pages, chunks, sight, max_query_len)
    tokens = jnp.where(decodes.query_lens > 0, batch.query_starts, len(q))
    q, new, kept_q = jax.tree.map(lambda array: array.at[tokens].get(mode="clip"), (q, new, sight.kept_q))
    decoded, pages = run(q, new, pages, decodes, dataclasses.replace(sight, kept_q=kept_q), 1)
    return out.at[tokens].set(decoded, mode="drop"), pages


def _chunks_and_decodes(batch: RaggedBatch) -> tuple[RaggedBatch, RaggedBatch]:
    """Splits the batch into prefill chunks and decodes.

    The decodes are repacked with one token for each request, since a tile that holds one token is mostly padding.
    """
    decoding = batch.query_lens == 1
    chunks = dataclasses.replace(batch, query_lens=batch.query_lens * ~decoding)
    return chunks, dataclasses.replace(batch, query_starts=jnp.arange(len(decoding)), query_lens=decoding * 1)


def attend_in_tiles(
    q: Queries,
    new: Array,
    pages: Pages,
    batch: RaggedBatch,
    sight: Sight,
    page_offset: Int[Array, ""],
    *,
    tiles: Tiles,
    scale: float,
    interpret: bool,
) -> tuple[Queries, Pages]:
    """One run of the kernel. `new` is each token's K and V side by side."""
    shape = _shape_of(q, pages, batch, sight)
    (tokens, heads, dim), kv_heads = q.shape, shape.kv_heads

    # A K/V head's queries are the rows of one matrix: all the tile's tokens for each head of its group.
    rows = heads // kv_heads * tiles.tokens

    def tile_queries(array: Queries) -> Array:
        array = _cut_into_tiles(array, tiles.tokens).reshape(-1, kv_heads, rows, dim)
        return jnp.pad(array, [(0, 0), (0, 0), (0, -rows % SUBLANES), (0, _width(shape) - dim)])

    def tile_sinks(sinks: Array) -> Array:
        by_row = jnp.pad(sinks.repeat(tiles.tokens).reshape(kv_heads, rows), [(0, 0), (0, -rows % SUBLANES)])
        return jnp.broadcast_to(by_row[..., None], (*by_row.shape, LANES))

    sinks, kept_q = jax.tree.map(tile_sinks, sight.sinks), jax.tree.map(tile_queries, sight.kept_q)
    new, new_scales = _cut_into_tiles(new, tiles.tokens), None
    if shape.kv_cache_dtype is not None:
        codes, planes = quantize_rows(new, shape.kv_cache_dtype)
        new = codes.view(jnp.int8).astype(jnp.bfloat16)
        new_scales = pallas_tpu_quantized.as_scale_rows(planes, shape.page_size, 2 * dim)
    out, pages = run_tasks(
        *plan_tasks(batch, sight, tokens, tiles.tokens),
        batch.block_tables,
        page_offset,
        tile_queries(q),
        new,
        new_scales,
        dataclasses.replace(sight, sinks=sinks, kept_q=kept_q),
        pages,
        tiles=tiles,
        scale=scale,
        buffer_bytes=_vmem_bytes(shape, tiles),
        interpret=interpret,
    )
    out = out[:, :, :rows, -dim:].reshape(-1, heads, tiles.tokens, dim).swapaxes(1, 2)
    *_, live = locate_tokens(batch, tokens)
    return jnp.where(live[:, None, None], out.reshape(-1, heads, dim)[:tokens], 0), pages


def copies(
    q: Queries, pages: Pages, batch: RaggedBatch, sight: Sight, *, max_query_len: int, device: jax.Device
) -> Iterator[Copy]:
    """The kernel's memory traffic on `device`, task by task, in each of its runs."""
    shape, longest = _shape_of(q, pages, batch, sight), min(max_query_len, q.shape[0])
    runs = [(batch, q.shape[0], 1)]
    if longest > 1:
        chunks, decodes = _chunks_and_decodes(batch)
        runs = [(chunks, q.shape[0], longest), (decodes, shape.requests, 1)]
    for requests, tokens, queries in runs:
        yield from _copies_of_run(shape, requests, sight, tokens, tiles_for(shape, queries, sight.window, device))


def _copies_of_run(
    shape: AttentionShape, batch: RaggedBatch, sight: Sight, tokens: int, tiles: Tiles
) -> Iterator[Copy]:
    view = Sight(window=sight.window, keep_tokens=sight.keep_tokens)
    tasks, counts = jax.device_get(_count_blocks(batch, view, tokens, tiles, shape.page_size))
    owner = np.repeat(np.arange(len(counts)), counts)
    blocks = jax.tree.map(lambda field: field[owner], tasks)
    index = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
    strip = STRIP if shape.kv_cache_dtype is None else CODE_STRIP
    moves = jax.device_get(_moves(blocks, index, view, tiles, shape.page_size, strip))
    first_pages, stop_pages, strips, written_pages = moves

    rows = shape.kv_heads * _round_up(shape.heads // shape.kv_heads * tiles.tokens, SUBLANES)
    query_bytes, key_bytes = rows * _width(shape) * jnp.dtype(shape.dtype).itemsize, _bytes_per_key(shape)
    new_bytes, scale_bytes = tiles.tokens * key_bytes, 0
    if shape.kv_cache_dtype is not None:
        key_bytes = shape.kv_heads * 2 * shape.head_dim
        scale_bytes = (
            page_rows(shape.page_size, 2 * shape.head_dim, shape.kv_cache_dtype) - shape.page_size
        ) * key_bytes
        new_bytes = 2 * tiles.tokens * key_bytes + scale_bytes
    yield Copy(("scalars", tiles), sum(4 * array.size for array in jax.tree.leaves((tasks, batch.block_tables))), False)
    if sight.sinks is not None:
        yield Copy(("sinks", tiles), 4 * rows * LANES, stored=False)
    # Pallas moves a tile once for all the consecutive tasks that share it. The grid has one task at least.
    for tile in np.unique(tasks.tile[: max(np.count_nonzero(counts), 1)]):
        names = ("q",) if sight.kept_q is None else ("q", "kept_q")
        for name in names:
            yield Copy((name, tiles, tile), query_bytes, stored=False)
        yield Copy(("new", tiles, tile), new_bytes, stored=False)
        for block in np.flatnonzero(blocks.tile == tile):
            for page in batch.block_tables[blocks.request[block], first_pages[block] : stop_pages[block]].tolist():
                yield Copy(("pages", page), shape.page_size * key_bytes + scale_bytes, stored=True)
            yield from [Copy(None, strip * key_bytes, stored=True)] * strips[block]
            if scale_bytes:
                yield from [Copy(None, scale_bytes, stored=True)] * written_pages[block]
        yield Copy(None, query_bytes, stored=False)


@functools.partial(jax.jit, static_argnames=("tokens", "tiles", "page_size"))
def _count_blocks(batch: RaggedBatch, sight: Sight, tokens: int, tiles: Tiles, page_size: int) -> tuple[Task, Array]:
    tasks, _ = plan_tasks(batch, sight, tokens, tiles.tokens)
    return tasks, Walk(tasks, sight.keep_tokens, tiles.keys, page_size).length()


@functools.partial(jax.jit, static_argnames=("tiles", "page_size", "strip"))
def _moves(
    tasks: Task, index: Array, sight: Sight, tiles: Tiles, page_size: int, strip: int
) -> tuple[Array | int, ...]:
    """For a block of each task: the range of table entries that it fetches, and the strips and pages it writes to."""
    walk = Walk(tasks, sight.keep_tokens, tiles.keys, page_size)
    block = walk.block(index)
    written = walk.written_in(block)
    ranges = (covering(written.start, written.stop, size) for size in (strip, page_size))
    return *covering(block.start, block.stop, page_size), *(stop - first for first, stop in ranges)


def _shape_of(q: Queries, pages: Pages, batch: RaggedBatch, sight: Sight) -> AttentionShape:
    has_arrays = sight.sinks is not None or sight.kept_q is not None
    return dataclasses.replace(AttentionShape.of(q, pages, batch), sink_attention=has_arrays)


def _cut_into_tiles(array: Array, tile_tokens: int) -> Array:
    """From `[tokens, heads, width]` to `[tiles, heads, tile_tokens, width]`."""
    array = jnp.pad(array, [(0, -len(array) % tile_tokens), (0, 0), (0, 0)])
    return array.reshape(-1, tile_tokens, *array.shape[1:]).swapaxes(1, 2)


def _smem_bytes(requests: int, max_pages: int) -> int:
    table_words = _round_up(requests, SUBLANES) * _round_up(max_pages, LANES)
    return 4 * (table_words + len(Task._fields) * requests)


def _vmem_bytes(shape: AttentionShape, tiles: Tiles) -> int:
    """Two buffers each of queries, outputs, K/V blocks and new K/V, and the running softmax in float32.

    An 8-bit cache needs less, and has the tiles of one in floats, since each block is widened.
    """
    rows = shape.kv_heads * _round_up(shape.heads // shape.kv_heads * tiles.tokens, STRIP)
    row_bytes = 4 * _width(shape) * jnp.dtype(shape.dtype).itemsize + 4 * (_width(shape) + 2 * LANES)
    if shape.sink_attention:  # Two buffers of kept queries, and the sinks.
        row_bytes += 2 * _width(shape) * jnp.dtype(shape.dtype).itemsize + 4 * LANES
    return rows * row_bytes + 2 * (tiles.keys + _round_up(tiles.tokens, STRIP)) * _bytes_per_key(shape)


def _width(shape: AttentionShape) -> int:
    return max(shape.head_dim, LANES)


def _fewest_keys(shape: AttentionShape) -> int:
    return max(shape.page_size, LANES)


def _bytes_per_key(shape: AttentionShape) -> int:
    return shape.kv_heads * 2 * shape.head_dim * jnp.dtype(shape.dtype).itemsize


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def _divisor_up_to(limit: int, value: int) -> int:
    return max((divisor for divisor in range(1, limit + 1) if value % divisor == 0), default=1)


def _power_of_two_up_to(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)
