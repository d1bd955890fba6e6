"""Paged and sink attention for Ampere, Ada and Hopper GPUs: what is supported, and the packing around the kernel.

The query heads that share a K/V head are rows of one matrix, a row for each token and head, so a page is read
once for all of them. A request's rows are cut into tiles, and a decode is just a tile with few live rows.
A tile with more than its share of the step's keys has them split over several blocks, and merged afterwards.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax_kernels import mosaic_gpu as hardware
from mirjax_kernels.attention.layout import (
    AttentionShape,
    KeysOrValues,
    Pages,
    Queries,
    RaggedBatch,
    Sight,
    write_pages,
)
from mirjax_kernels.attention.pallas_gpu_kernel import Rows, attend_tiles
from mirjax_kernels.attention.pallas_gpu_keys import Tasks, Tiles, Walk
from mirjax_kernels.attention.pallas_gpu_plan import Layout, Merge, lay_out, plan_tasks
from mirjax_kernels.attention.pallas_gpu_sizes import (
    DECODE_ROWS,
    HEAD_SIZES,
    TileSizes,
    default_sizes,
    sizes_to_try,
    value_slices,
)
from mirjax_kernels.attention.quantized import SCALE_PLANES, kv_cache_dtype_of
from mirjax_kernels.attention.tuning import Phase, tuned
from mirjax_kernels.mosaic_gpu import ROW_ALIGNMENT, Gpu
from mirjax_kernels.traffic import Copy

unsupported_device = hardware.unsupported_device


def unsupported_shape(shape: AttentionShape, *, interpret: bool) -> str | None:
    """Why the kernel cannot run this shape with the installed jax, or None if it can."""
    if shape.beyond_pallas:
        return shape.beyond_pallas
    if shape.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, but the dtype is {jnp.dtype(shape.dtype).name}"
    if shape.head_dim not in HEAD_SIZES:
        return f"it needs a head size of 64, 128, 256 or 512, but the model's is {shape.head_dim}"
    if shape.page_size % 16:
        return f"it needs a page_size that is a multiple of 16, such as 64, but it is {shape.page_size}"
    if shape.kv_cache_dtype is not None:
        if jax.__version_info__ < (0, 12, 1):
            return f"for an 8-bit KV cache it needs jax 0.12.1, but this is {jax.__version__} (upgrade, on Python 3.12)"
        if not candidates(shape, "decode"):
            return f"this GPU has too little shared memory to widen an 8-bit KV cache of head size {shape.head_dim}"
    return hardware.missing_interpreter() if interpret else None


def candidates(shape: AttentionShape, phase: Phase) -> list[TileSizes]:
    """The tile sizes that are worth timing on the GPU that is being compiled for."""
    return sizes_to_try(hardware.target_gpu(), shape.head_dim, phase, shape.kv_cache_dtype is not None)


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
    gpu = hardware.INTERPRETED if interpret else hardware.target_gpu()
    layout = layout_for(gpu, q, pages, batch, sight, max_query_len)
    plan = plan_tasks(batch, sight, layout)
    (tokens, _, dim), kv_heads, group = q.shape, pages.shape[1], layout.group
    if k is not None and v is not None:
        pages = write_pages(k, v, pages, batch, page_offset)

    def pack(queries: Queries) -> Rows:
        by_head = queries.reshape(tokens, kv_heads, group, dim)
        rows = by_head.at[plan.sources // group, :, plan.sources % group].get(mode="fill", fill_value=0)
        return rows.reshape(-1, kv_heads * dim)

    outputs, masses = attend_tiles(
        pack(q),
        pages,
        batch.block_tables,
        page_offset,
        plan.tasks,
        sight if sight.kept_q is None else dataclasses.replace(sight, kept_q=pack(sight.kept_q)),
        generation=gpu.generation,
        layout=layout,
        scale=scale,
        interpret=interpret,
    )
    outputs = outputs.reshape(-1, kv_heads, dim)
    out = outputs.at[plan.places].get(mode="fill", fill_value=0)
    if plan.merge is not None and masses is not None:
        merged = merge_splits(outputs, masses, plan.merge, layout).at[plan.merge.places].get(mode="clip")
        out = jnp.where(plan.merge.places[..., None, None] >= 0, merged, out)
    return out.swapaxes(1, 2).reshape(q.shape), pages


def layout_for(
    gpu: Gpu,
    q: Queries,
    pages: Pages,
    batch: RaggedBatch,
    sight: Sight,
    max_query_len: int,
    device: jax.Device | None = None,
) -> Layout:
    """The static sizes of a call, with the tuned tile sizes for `device`."""
    shape = AttentionShape.of(q, pages, batch)

    def sizes(phase: Phase) -> TileSizes:
        wanted = gpu, shape.head_dim, phase, shape.kv_cache_dtype is not None
        return tuned("pallas_gpu", shape, phase, default_sizes(*wanted), lambda *_: sizes_to_try(*wanted), device)

    phase: Phase = "decode" if max_query_len * (shape.heads // shape.kv_heads) <= DECODE_ROWS else "prefill"
    return lay_out(shape, sight, q.shape[0], max_query_len, sizes(phase), sizes("decode").blocks * gpu.cores)


def merge_splits(
    outputs: Float[Array, "rows kv_heads dim"],
    masses: Float[Array, "parts kv_heads tile_rows"],
    merge: Merge,
    layout: Layout,
) -> Float[Array, "merged_rows kv_heads dim"]:
    """Merges the splits, each weighted by its share of the softmax. An online softmax makes that one reduction."""
    split = jnp.arange(layout.most_splits)
    exists = split < merge.splits[:, None]
    # A split that does not exist reads the first again, with no weight. So no other request's NaN can get in.
    part, row = merge.first_part[:, None] + jnp.where(exists, split, 0), merge.tile_row[:, None]
    output = outputs.at[(layout.bands + part * layout.bands_per_part) * ROW_ALIGNMENT + row].get(mode="clip")
    # A column of ones sums to the denominator. As a third operand of the reduction, XLA would not fuse its inputs.
    output = jnp.pad(output.astype(jnp.float32), [(0, 0), (0, 0), (0, 0), (0, 1)], constant_values=1)
    # Gathered for every column: XLA would give a launch to a smaller gather that is then broadcast.
    _, kv_heads, tile_rows = masses.shape
    index = (part[..., None] * kv_heads + jnp.arange(kv_heads)) * tile_rows + row[..., None]
    index = jnp.broadcast_to(index[..., None], output.shape)
    mass = masses.ravel().at[index].get(mode="clip", wrap_negative_indices=False)
    lowest = jnp.finfo(jnp.float32).min

    def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        """Combines two pairs of a maximum and a sum that is relative to it."""
        decay = jnp.exp2(-jnp.abs(left[0] - right[0]))
        total = jnp.where(left[0] > right[0], left[1] + decay * right[1], right[1] + decay * left[1])
        return jnp.maximum(left[0], right[0]), total

    terms = jnp.where(exists[..., None, None], mass, lowest), output
    _, sums = lax.reduce(terms, (lowest, np.float32(0)), add, [1])
    return (sums[..., :-1] / sums[..., -1:]).astype(outputs.dtype)


def copies(
    q: Queries, pages: Pages, batch: RaggedBatch, sight: Sight, *, max_query_len: int, device: jax.Device
) -> Iterator[Copy]:
    """The kernel's memory traffic on `device`, block by block. It excludes the new K and V, which XLA writes."""
    (tokens, _, dim), kv_heads, itemsize = q.shape, pages.shape[1], jnp.dtype(q.dtype).itemsize
    layout = layout_for(hardware.gpu_of(device), q, pages, batch, sight, min(max_query_len, tokens), device)
    view = Sight(window=sight.window, keep_tokens=sight.keep_tokens)
    tasks = jax.device_get(planned_tasks(batch, view, layout))
    first_steps = np.zeros_like(tasks.stop_step) if tasks.first_step is None else tasks.first_step
    counts = tasks.stop_step - first_steps
    starts = np.cumsum(counts) - counts

    # All the tasks' steps in one list, and the pieces of each.
    owner = np.repeat(np.arange(len(counts)), counts)
    tiles = jax.tree.map(lambda field: field[owner], tasks.tile)
    steps = first_steps[owner] + np.arange(len(owner)) - starts[owner]
    entries, parts, kept_left = jax.device_get(step_pieces(tiles, steps, view, layout))
    pieces = np.stack([np.asarray(batch.block_tables)[tiles.request[:, None], entries], parts], axis=-1)
    piece = layout.sizes.keys // pieces.shape[1]
    band_bytes, key_bytes = ROW_ALIGNMENT * dim * itemsize, piece * dim * jnp.dtype(pages.dtype).itemsize
    slices = value_slices(dim)

    for task in np.flatnonzero(counts):
        fetched = pieces[starts[task] : starts[task] + counts[task]].reshape(-1, 2).tolist()
        queries = ["q"]
        if sight.kept_q is not None and kept_left[starts[task]] > 0:
            # `q` follows the tile's last step over kept keys, even if the task ends there.
            queries = ["kept_q", "q"] if kept_left[starts[task]] <= counts[task] else ["kept_q"]
        bands = (tasks.tile.first_band[task] + np.arange(layout.sizes.rows // ROW_ALIGNMENT)).tolist()
        for head, value_slice in itertools.product(range(kv_heads), range(slices)):
            yield Copy(("task", task), 4 * (len(jax.tree.leaves(tasks)) + len(fetched)), stored=False)
            # Band by band, since a tile is loaded whole and so overlaps the next ones.
            for name, band in itertools.product(queries, bands):
                yield Copy((name, band, head), band_bytes, stored=False)
            for page, part in fetched:
                if slices == 1:
                    yield Copy(("pages", page, part, head), 2 * key_bytes, stored=True)
                else:
                    yield Copy(("keys", page, part, head), key_bytes, stored=True)
                    yield Copy(("values", page, part, head, value_slice), key_bytes // slices, stored=True)
                if kv_cache_dtype_of(pages) is not None:
                    yield Copy(("scales", page, part, head), SCALE_PLANES * piece, stored=True)
            if tasks.part is not None and tasks.part[task] >= 0 and value_slice == 0:
                yield Copy(None, 4 * layout.sizes.rows, stored=False)
            yield Copy(None, int(tasks.tile.bands[task]) * band_bytes // slices, stored=False)


@functools.partial(jax.jit, static_argnames="layout")
def planned_tasks(batch: RaggedBatch, sight: Sight, layout: Layout) -> Tasks:
    return plan_tasks(batch, sight, layout).tasks


@functools.partial(jax.jit, static_argnames="layout")
def step_pieces(tiles: Tiles, steps: Int[Array, " steps"], sight: Sight, layout: Layout) -> tuple[Array, Array, Array]:
    """For a step of each tile: its pieces' table entries, their indices in those pages, and the kept steps left."""
    walk = Walk(tiles, sight, layout.sizes.keys, layout.page_size)
    entries, parts = zip(*walk.pieces(steps), strict=True)
    return jnp.stack(entries, axis=1), jnp.stack(parts, axis=1), walk.kept_steps - steps
