"""Latent attention for Hopper GPUs: what is supported, and the packing around the kernel.

The work is planned as for paged attention with one K/V head. A request has a row for each token and head, its rows are
cut into tiles, and a tile with more than its share of the step's keys has them split over several blocks. So a decode
reads each latent once for all its heads. Beyond 64 heads, the blocks of one decode read it side by side, through L2.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mirjax_kernels import mosaic_gpu as hardware
from mirjax_kernels.attention.layout import AttentionShape, RaggedBatch, Sight
from mirjax_kernels.attention.pallas_gpu import merge_splits, planned_tasks, step_pieces
from mirjax_kernels.attention.pallas_gpu_plan import Layout, lay_out, plan_tasks
from mirjax_kernels.attention.pallas_gpu_sizes import TileSizes, value_slices
from mirjax_kernels.latent.layout import Latents, LatentShape, Outputs, Pages, Queries, write_latents
from mirjax_kernels.latent.pallas_gpu_kernel import attend_tiles
from mirjax_kernels.mosaic_gpu import ROW_ALIGNMENT, SWIZZLE_COLUMNS, Gpu
from mirjax_kernels.traffic import Copy

# At the largest width, the queries, two buffers of latents and the weights fill 224 of a core's 227 KiB.
_SIZES = TileSizes(rows=64, keys=64, stages=2, blocks=1)
_MOST_WIDTH = 576
_RANKS = 128, 256, 512


def unsupported_device(device: jax.Device) -> str | None:
    """Why the kernel cannot run on this device, or None if it can."""
    if isinstance(hardware.generation_of(device), hardware.Hopper):
        return None
    return f"it needs an NVIDIA GPU of compute capability 9.x (Hopper), but the device is {device.device_kind}"


def unsupported_shape(shape: LatentShape, *, interpret: bool) -> str | None:
    """Why the kernel cannot run this shape with the installed jax, or None if it can."""
    if shape.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, but the dtype is {jnp.dtype(shape.dtype).name}"
    if shape.kv_cache_dtype is not None:
        return f"it needs a cache of floats, but kv_cache_dtype is {shape.kv_cache_dtype}"
    if shape.rank not in _RANKS:
        return f"it needs a rank of 128, 256 or 512, but the model's is {shape.rank}"
    if shape.width % SWIZZLE_COLUMNS or shape.width > _MOST_WIDTH:
        return f"it needs a width that is a multiple of 64 and at most {_MOST_WIDTH}, but the model's is {shape.width}"
    if shape.page_size % 16:
        return f"it needs a page_size that is a multiple of 16, such as 64, but it is {shape.page_size}"
    if jax.__version_info__ < (0, 11, 2):
        return f"it needs jax 0.11.2, but this is {jax.__version__} (upgrade, on Python 3.12)"
    return hardware.missing_interpreter() if interpret else None


def attend(
    q: Queries,
    latents: Latents,
    pages: Pages,
    batch: RaggedBatch,
    *,
    rank: int,
    scale: float,
    page_offset: Int[Array, ""],
    max_query_len: int,
    interpret: bool,
) -> tuple[Outputs, Pages]:
    """`latent_attention` with its arguments checked and its defaults filled in."""
    gpu = hardware.INTERPRETED if interpret else hardware.target_gpu()
    layout = layout_for(gpu, LatentShape.of(q, pages, batch, rank), len(q), max_query_len)
    plan = plan_tasks(batch, Sight(), layout)
    (tokens, heads, width), group = q.shape, layout.group
    pages = write_latents(latents, pages, batch, page_offset, rank)

    by_group = q.reshape(tokens, -1, group, width)
    rows = by_group.at[plan.sources // group, :, plan.sources % group].get(mode="fill", fill_value=0)
    outputs, masses = attend_tiles(
        rows.reshape(len(rows), -1),
        pages,
        batch.block_tables,
        page_offset,
        plan.tasks,
        generation=gpu.generation,
        layout=layout,
        rank=rank,
        scale=scale,
        interpret=interpret,
    )
    outputs = outputs.reshape(len(outputs), -1, rank)
    out = outputs.at[plan.places].get(mode="fill", fill_value=0)
    if plan.merge is not None and masses is not None:
        merged = merge_splits(outputs, masses, plan.merge, layout).at[plan.merge.places].get(mode="clip")
        out = jnp.where(plan.merge.places[..., None, None] >= 0, merged, out)
    return out.swapaxes(1, 2).reshape(tokens, heads, rank), pages


def layout_for(gpu: Gpu, shape: LatentShape, tokens: int, max_query_len: int) -> Layout:
    """The static sizes of a call.

    Heads that fill whole tiles are planned as groups of one tile each. The groups share a task, and so run together.
    """
    groups = 1 if shape.heads % _SIZES.rows else shape.heads // _SIZES.rows
    paged = AttentionShape(
        shape.heads, groups, shape.rank, shape.page_size, shape.dtype, shape.requests, shape.max_pages
    )
    # The plan counts a block for each slice of V, but here one block takes them all.
    blocks = _SIZES.blocks * gpu.cores * value_slices(shape.rank)
    return lay_out(paged, Sight(), tokens, max_query_len, _SIZES, blocks)


def copies(
    q: Queries, pages: Pages, batch: RaggedBatch, *, rank: int, max_query_len: int, device: jax.Device
) -> Iterator[Copy]:
    """The kernel's memory traffic on `device`, block by block. It excludes the new latents, which XLA writes."""
    (tokens, heads, width), itemsize = q.shape, jnp.dtype(q.dtype).itemsize
    shape = LatentShape.of(q, pages, batch, rank)
    layout = layout_for(hardware.gpu_of(device), shape, tokens, min(max_query_len, tokens))
    tasks = jax.device_get(planned_tasks(batch, Sight(), layout))
    first_steps = np.zeros_like(tasks.stop_step) if tasks.first_step is None else tasks.first_step
    counts = tasks.stop_step - first_steps
    starts = np.cumsum(counts) - counts

    # All the tasks' steps in one list, and the pieces of each.
    owner = np.repeat(np.arange(len(counts)), counts)
    tiles = jax.tree.map(lambda field: field[owner], tasks.tile)
    steps = first_steps[owner] + np.arange(len(owner)) - starts[owner]
    entries, parts, _ = jax.device_get(step_pieces(tiles, steps, Sight(), layout))
    pieces = np.stack([np.asarray(batch.block_tables)[tiles.request[:, None], entries], parts], axis=-1)
    piece_bytes = _SIZES.keys // pieces.shape[1] * width * itemsize

    groups = range(heads // layout.group)
    for task in np.flatnonzero(counts):
        fetched = pieces[starts[task] : starts[task] + counts[task]].reshape(-1, 2).tolist()
        bands = (tasks.tile.first_band[task] + np.arange(_SIZES.rows // ROW_ALIGNMENT)).tolist()
        for group in groups:
            yield Copy(("task", task), 4 * (len(jax.tree.leaves(tasks)) + len(fetched)), stored=False)
            # Band by band, since a tile is loaded whole and so overlaps the next ones.
            for band in bands:
                yield Copy(("q", band, group), ROW_ALIGNMENT * width * itemsize, stored=False)
        # The groups run side by side, so they fetch each piece at about the same time.
        for page, part in fetched:
            for _ in groups:
                yield Copy(("pages", page, part), piece_bytes, stored=True)
        for _ in groups:
            if tasks.part is not None and tasks.part[task] >= 0:
                yield Copy(None, 4 * _SIZES.rows, stored=False)
            yield Copy(None, int(tasks.tile.bands[task]) * ROW_ALIGNMENT * rank * itemsize, stored=False)
