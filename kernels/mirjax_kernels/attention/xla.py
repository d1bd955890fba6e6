"""Paged attention in plain XLA, for CPUs and every GPU.

Queries are cut into tiles, and a group of tiles walks its keys a block at a time with an online softmax
(Milakov and Gimelshein, arXiv 1805.02867). Both loops take their length from the batch, so time follows the
tokens in view, and only one block of keys for each tile of a group is ever gathered. On a GPU such loops
would make the host wait, so `xla_gpu` walks the same blocks there.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from mirjax_kernels.attention import tuning, xla_gpu
from mirjax_kernels.attention.layout import (
    AttentionShape,
    KeysOrValues,
    Pages,
    Queries,
    RaggedBatch,
    Sight,
    write_pages,
)
from mirjax_kernels.attention.xla_blocks import Call, Keys, Softmax, TileRows, Tiling, View, cut_tiles, whole_pages

# The default tile sizes. A CPU wants a block to stay in its cache. An accelerator wants few loop iterations, since each
# costs a dozen launches.
_CPU = {"decode": Tiling(8, 1, 64), "prefill": Tiling(1, 64, 128)}
_ACCELERATOR = {"decode": Tiling(32, 1, 512), "prefill": Tiling(4, 128, 512)}


def unsupported_shape(shape: AttentionShape, *, interpret: bool) -> str | None:
    """Every shape runs."""
    return None


def unsupported_device(device: jax.Device) -> str | None:
    """Every device runs it."""
    return None


def candidates(shape: AttentionShape, phase: tuning.Phase) -> list[Tiling]:
    """The default for this kind of device, with its sizes scaled one or two at a time."""
    return _neighbours((_CPU if tuning.target().platform == "cpu" else _ACCELERATOR)[phase], shape, phase)


def _neighbours(default: Tiling, shape: AttentionShape, phase: tuning.Phase) -> list[Tiling]:
    factors: list[tuple[float, float, float]] = [(1, 1, 2), (1, 1, 0.5), (2, 1, 1), (0.5, 1, 1), (1, 1, 4)]
    if phase == "decode":
        factors += [(0.5, 1, 2), (0.25, 1, 4), (0.125, 1, 4), (0.125, 1, 8), (2, 1, 0.5)]
    else:
        factors += [(1, 2, 1), (1, 0.5, 1), (1, 2, 2), (0.5, 4, 2), (1, 0.5, 2)]
    scaled = (Tiling(*(max(int(size * by), 1) for size, by in zip(default, factor, strict=True))) for factor in factors)
    return [tiling for tiling in dict.fromkeys(scaled) if tiling != default and tiling.keys >= shape.page_size]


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
    """Writes K and V, then attends causally. So here, unlike in Pallas, a row may read what another row writes.

    With `interpret`, any device runs the GPU's form.
    """
    if k is not None and v is not None:
        pages = write_pages(k, v, pages, batch, page_offset)
    return _read(Call(q, pages, Keys(batch, sight, None), page_offset, scale), max_query_len, interpret), pages


def attend_across(
    q: Queries,
    pages: Pages,
    batch: RaggedBatch,
    *,
    page_offset: Int[Array, ""],
    scale: float,
    max_query_len: int,
    interpret: bool,
) -> Queries:
    """Cross-attention.

    The queries are placed after their context, so that tiles are cut and ordered as causal ones are.
    """
    lens = jnp.where(batch.context_lens > 0, batch.query_lens, 0)
    placed = dataclasses.replace(batch, query_lens=lens, context_lens=batch.context_lens + lens)
    return _read(
        Call(q, pages, Keys(placed, Sight(), batch.context_lens), page_offset, scale), max_query_len, interpret
    )


def branches(
    q: Queries, pages: Pages, batch: RaggedBatch, sight: Sight, *, max_query_len: int, device: jax.Device
) -> dict[str, int]:
    """The branch that each switch takes on a GPU, by the name of the scope around it.

    Only the shapes of `q` and `pages` are read. Branch 0 does nothing, and each other is one loop of fixed length.
    """
    shape, tokens = AttentionShape.of(q, pages, batch), q.shape[0]
    tilings = _tilings(shape, sight, min(max_query_len, tokens), _ACCELERATOR, device)
    keys = Keys(batch, Sight(window=sight.window, keep_tokens=sight.keep_tokens), None)
    return jax.tree.map(int, _branches(keys, tokens, shape.page_size, *tilings))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _branches(keys: Keys, tokens: int, page_size: int, decode: Tiling, prefill: Tiling | None) -> dict[str, Array]:
    return {scope: work.branch for scope, work in xla_gpu.plan(keys, tokens, page_size, decode, prefill).items()}


def _tilings(
    shape: AttentionShape, sight: Sight, max_query_len: int, defaults: dict[str, Tiling], device: jax.Device | None
) -> tuple[Tiling, Tiling | None]:
    """The tile sizes for decodes, and for prefill chunks if there can be any. With a `device`, tuned sizes apply."""

    def tiling(phase: tuning.Phase) -> Tiling:
        sizes = default = defaults[phase]
        if device is not None:
            sizes = tuning.tuned("xla", shape, phase, default, functools.partial(_neighbours, default), device)
        # Tiles are tuned on long contexts, and a block costs the same however little of it is in view.
        keys = min(sizes.keys, max(default.keys, sight.window or sizes.keys))
        return Tiling(sizes.tiles, min(sizes.queries, max_query_len), keys)

    return tiling("decode"), tiling("prefill") if max_query_len > 1 else None


def _read(call: Call, max_query_len: int, as_on_a_gpu: bool) -> Queries:
    """Attends for the decodes and then for the prefill chunks, each with its own tiling."""
    batch, target = call.keys.batch, tuning.target()
    tilings = functools.partial(_tilings, AttentionShape.of(call.q, call.pages, batch), call.keys.sight, max_query_len)

    def in_loops(decode: Tiling, prefill: Tiling | None) -> Queries:
        out = attend_tiles(call, jnp.zeros_like(call.q), batch.query_lens == 1, decode)
        return out if prefill is None else attend_tiles(call, out, batch.query_lens > 1, prefill)

    def on_a_cpu() -> Queries:
        return in_loops(*tilings(_CPU, target if target.platform == "cpu" else None))

    def on_an_accelerator() -> Queries:
        sizes = tilings(_ACCELERATOR, None if target.platform == "cpu" else target)
        # The target decides, and not the platform of the lowering, so that no other device has this form traced.
        return xla_gpu.attend(call, *sizes) if as_on_a_gpu or target.platform == "gpu" else in_loops(*sizes)

    return on_an_accelerator() if as_on_a_gpu else lax.platform_dependent(cpu=on_a_cpu, default=on_an_accelerator)


def attend_tiles(call: Call, out: Queries, served: Bool[Array, " requests"], tiling: Tiling) -> Queries:
    """Fills `out` for the `served` requests.

    A tile's blocks start at its own first page, and a block with no visible key changes no bit. So the result for a
    tile of one query does not depend on the others in its group, which batch invariance relies on.
    """
    most = len(served) + (len(out) // tiling.queries if tiling.queries > 1 else 0)
    size, page_size = min(tiling.tiles, most), call.page_size
    tiles, count = cut_tiles(call.keys.batch, served, tiling.queries, -(-most // size) * size)

    def attend_group(index: Int[Array, ""], out: Queries) -> Queries:
        group = jax.tree.map(lambda field: lax.dynamic_slice_in_dim(field, index * size, size), tiles)
        tokens = group.tokens(tiling.queries, len(out))
        kept_view, view = call.keys.views(group, tiling.queries, call.group)

        def walk(softmax: Softmax, q: TileRows, view: View, keys: int) -> Softmax:
            keys = whole_pages(keys, page_size)
            visit = functools.partial(call.visit, group, q, view, keys)
            return lax.fori_loop(0, -(-view.span(page_size).max() // keys), visit, softmax)

        softmax = call.start(size, tiling.queries)
        if keep := call.keys.sight.keep_tokens:
            softmax = walk(softmax, call.queries(tokens, kept=True), kept_view, min(tiling.keys, keep))
        return call.finish(out, tokens, walk(softmax, call.queries(tokens), view, tiling.keys))

    return lax.fori_loop(0, -(-count // size), attend_group, out)
