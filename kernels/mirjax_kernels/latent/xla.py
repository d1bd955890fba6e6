"""Latent attention in plain XLA, for every device.

It is paged attention with one K/V head, and runs in that op's loops: `attention.xla` on a CPU or a TPU, and
`attention.xla_gpu` on a GPU. Only the tile sizes and the work on one block of keys are its own.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax_kernels.attention import tuning, xla_gpu
from mirjax_kernels.attention.layout import RaggedBatch, Sight
from mirjax_kernels.attention.quantized import kv_cache_dtype_of, page_size_of, widen_pages
from mirjax_kernels.attention.xla import attend_tiles
from mirjax_kernels.attention.xla_blocks import MASKED, Call, Keys, Softmax, TileRows, Tiles, Tiling, View
from mirjax_kernels.latent.layout import Latents, LatentShape, Outputs, Pages, Queries, write_latents

# The tilings of a decode and of a prefill, for one head. A query has a row for each head, so more heads get fewer
# queries. All heads share a block, so on a CPU one decode is work enough for a loop iteration.
_CPU = Tiling(1, 1, 128), Tiling(1, 256, 128)
_ACCELERATOR = Tiling(16, 1, 512), Tiling(4, 4096, 512)
_MOST_QUERIES = 128


def unsupported_shape(shape: LatentShape, *, interpret: bool) -> str | None:
    """Every shape runs."""
    return None


def unsupported_device(device: jax.Device) -> str | None:
    """Every device runs it."""
    return None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _LatentCall(Call):
    """A call whose pages have one K/V head of latents.

    The loops shape their output like `q`, so that has only the first `rank` channels, and `rotated_q` has the rest.
    """

    rotated_q: Float[Array, "tokens heads rotated"]

    def queries(self, tokens: Int[Array, "tiles queries"], *, kept: bool = False) -> TileRows:
        """The whole queries of these tokens."""
        found = jnp.concatenate([part.at[tokens].get(mode="clip") for part in (self.q, self.rotated_q)], axis=-1)
        return found.reshape(len(tokens), 1, -1, found.shape[-1])

    def visit(
        self, tiles: Tiles, q: TileRows, view: View, keys: int, block: Int[Array, "..."], softmax: Softmax | None
    ) -> Softmax:
        """Adds a block of `keys` latents, which is whole pages, to each row's softmax. None is an empty softmax.

        A block with no key in view leaves every bit as it was. Both matmuls take whole latents, and the second drops
        the rotated channels from its result, which is cheaper than a second copy of the block.
        """
        page_size, width, rank = self.page_size, self.pages.shape[-1], self.q.shape[2]
        block_pages, end = keys // page_size, view.ends[:, -1:]
        dot = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)

        columns = jnp.minimum(block * block_pages + jnp.arange(block_pages), jnp.maximum(end - 1, 0) // page_size)
        ids = self.keys.batch.block_tables.at[tiles.row[:, None], columns].get(mode="clip") + self.page_offset
        found = self.pages.squeeze(1).at[ids].get(mode="clip")
        found = widen_pages(found, split=rank).astype(q.dtype) if kv_cache_dtype_of(found) else found.view(q.dtype)
        positions = jnp.broadcast_to(block * keys + jnp.arange(keys), (len(q), keys))
        # Slots past the end may hold NaN, which a weight of zero would not hide.
        in_view = (positions < end).reshape(-1, block_pages, page_size, 1)
        latents = jnp.where(in_view, found, 0).reshape(-1, 1, keys, width)

        visible = positions[:, None] < view.ends[..., None]
        scores = jnp.where(visible[:, None], dot("thqd,thkd->thqk", q, latents) * self.scale, MASKED)
        peak = scores.max(-1, keepdims=True)
        if softmax is not None:
            peak = jnp.maximum(softmax.peak, peak)
        weights = jnp.exp(scores - peak)
        total = weights.sum(-1, keepdims=True)
        weighted = dot("thqk,thkd->thqd", weights.astype(q.dtype), latents)[..., :rank]
        if softmax is None:
            return Softmax(peak, total, weighted)
        decay = jnp.exp(softmax.peak - peak)
        return Softmax(peak, softmax.total * decay + total, softmax.weighted * decay + weighted)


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
    """Writes the latents, then attends causally. With `interpret`, any device runs the GPU's form."""
    pages = write_latents(latents, pages, batch, page_offset, rank)

    def read(defaults: tuple[Tiling, Tiling], *, as_on_a_gpu: bool) -> Outputs:
        decode, prefill = _tilings(defaults, q.shape[1], max_query_len)
        keys, padded = _keys(batch, decode), _pad(q, decode)
        call = _LatentCall(padded[..., :rank], pages[:, None], keys, page_offset, scale, rotated_q=padded[..., rank:])
        if as_on_a_gpu:
            return xla_gpu.attend(call, decode, prefill)[: len(q)]
        out = attend_tiles(call, jnp.zeros_like(call.q), keys.batch.query_lens == 1, decode)
        if prefill is not None:
            out = attend_tiles(call, out, keys.batch.query_lens > 1, prefill)
        return out[: len(q)]

    if interpret:
        return read(_ACCELERATOR, as_on_a_gpu=True), pages
    on_a_cpu = functools.partial(read, _CPU, as_on_a_gpu=False)
    # The target decides, and not the platform of the lowering, so that no other device has the GPU's form traced.
    on_an_accelerator = functools.partial(read, _ACCELERATOR, as_on_a_gpu=tuning.target().platform == "gpu")
    return lax.platform_dependent(cpu=on_a_cpu, default=on_an_accelerator), pages


def branches(q: Queries, pages: Pages, batch: RaggedBatch, *, max_query_len: int) -> dict[str, int]:
    """The branch that each switch takes on a GPU, by the name of the scope around it.

    Only the shapes of `q` and `pages` are read. Branch 0 does nothing, and each other is one loop of fixed length.
    """
    tokens, heads, _ = q.shape
    decode, prefill = _tilings(_ACCELERATOR, heads, min(max_query_len, tokens))

    @jax.jit
    def taken(batch: RaggedBatch) -> dict[str, Array]:
        rows = max(tokens, _fewest_rows(decode))
        passes = xla_gpu.plan(_keys(batch, decode), rows, page_size_of(pages), decode, prefill)
        return {scope: work.branch for scope, work in passes.items()}

    return jax.tree.map(int, taken(batch))


def _tilings(defaults: tuple[Tiling, Tiling], heads: int, max_query_len: int) -> tuple[Tiling, Tiling | None]:
    """The tile sizes for decodes, and for prefill chunks if there can be any."""
    decode, prefill = defaults
    if max_query_len == 1:
        return decode, None
    return decode, prefill._replace(queries=min(max(prefill.queries // heads, 1), _MOST_QUERIES, max_query_len))


def _fewest_rows(decode: Tiling) -> int:
    """The requests and tokens that a batch is padded to.

    The loops shrink their groups to fit a batch of fewer than two groups. That would reorder a decode's sums, and so
    its bits would depend on the size of its batch.
    """
    return 2 * decode.tiles


def _pad(rows: Array, decode: Tiling) -> Array:
    missing = max(_fewest_rows(decode) - len(rows), 0)
    return jnp.pad(rows, [(0, missing)] + [(0, 0)] * (rows.ndim - 1))


def _keys(batch: RaggedBatch, decode: Tiling) -> Keys:
    """The keys of plain causal attention, for the batch padded with empty rows."""
    return Keys(jax.tree.map(lambda field: _pad(field, decode), batch), Sight(), None)
