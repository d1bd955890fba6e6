"""`gated_delta` for NVIDIA GPUs from Ampere on: what it supports, and the work lists of its two kernels.

One kernel convolves all tokens at once, and the other walks each row through the rule. Their loops take their lengths
from the batch on the device, so the host never waits, and an empty row moves nothing.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels import mosaic_gpu as hardware
from mirjax_kernels.attention.layout import RaggedBatch
from mirjax_kernels.recurrent.layout import DeltaShape, DeltaState, Inputs, Outputs, Spans
from mirjax_kernels.recurrent.pallas_gpu_conv import THREADS, TILE_TOKENS, convolve_tiles
from mirjax_kernels.recurrent.pallas_gpu_rule import STAGE_TOKENS, VALUES, walk_rows
from mirjax_kernels.traffic import Copy

KEY_DIMS = (32, 64, 96, 128)

unsupported_device = hardware.unsupported_device


def unsupported_shape(shape: DeltaShape, *, interpret: bool) -> str | None:
    """Why the kernels cannot run this shape with the installed jax, or None if they can."""
    if shape.key_dim not in KEY_DIMS:
        return f"it needs a key_dim that is one of {KEY_DIMS}, but the model's is {shape.key_dim}"
    if shape.value_dim % VALUES:
        return f"it needs a value_dim that is a multiple of {VALUES}, but the model's is {shape.value_dim}"
    if shape.channels % THREADS:
        return f"it needs a multiple of {THREADS} channels in Q, K and V together, but there are {shape.channels}"
    if shape.taps > TILE_TOKENS:
        return f"it needs a convolution of at most {TILE_TOKENS} taps, but the model's has {shape.taps}"
    if jax.__version_info__ < (0, 11, 2):
        return f"it needs jax 0.11.2, but this is {jax.__version__} (upgrade, on Python 3.12)"
    return hardware.missing_interpreter() if interpret else None


def run(
    inputs: Inputs,
    conv_weight: Float32[Array, "taps channels"],
    state: DeltaState,
    spans: Spans,
    *,
    max_query_len: int,
    write: bool,
    interpret: bool,
) -> tuple[Outputs, DeltaState]:
    """`gated_delta` with its arguments checked."""
    (tokens, channels), decode = inputs.x.shape, max_query_len == 1
    shape, padding = DeltaShape.of(state, channels), 0 if decode else STAGE_TOKENS
    conv, recurrent = map(jax.new_ref, state)
    tile_spans, tile_offsets = _cut_into_tiles(spans, tokens, max_query_len)
    mixed = convolve_tiles(
        inputs.x, conv_weight, tile_spans, tile_offsets, conv, padding=padding, write=write, interpret=interpret
    )
    gates = jnp.stack([jnp.exp(inputs.log_decay.astype(jnp.float32)).T, inputs.beta.astype(jnp.float32).T])
    out = walk_rows(
        mixed,
        jnp.pad(gates, [(0, 0), (0, 0), (0, padding)]),
        _longest_first(spans, tokens, max_query_len),
        recurrent,
        shape=shape,
        tokens=tokens,
        decode=decode,
        write=write,
        interpret=interpret,
    )
    offsets = jnp.arange(tokens)[:, None] - spans.start
    live = ((offsets >= 0) & (offsets < spans.length)).any(1)
    return jnp.where(live[:, None, None], out, 0), DeltaState(jax.freeze(conv), jax.freeze(recurrent))


def copies(
    x: Float[Array, "tokens channels"],
    state: DeltaState,
    batch: RaggedBatch,
    *,
    max_query_len: int | None,
    device: jax.Device,
) -> Iterator[Copy]:
    """What both kernels read and write, but for their work lists; see `traffic.py`.

    Blocks that are neighbours in the grid count as one: all those of a tile, and all those of a row. So the queries
    and keys that several blocks read at the same time count once.
    """
    (tokens, channels), spans = x.shape, Spans.of(batch)
    shape, longest = DeltaShape.of(state, channels), min(max_query_len or tokens, tokens)
    history_bytes, input_bytes = 4 * state.conv.shape[1], x.dtype.itemsize * channels
    for span, offset in _as_rows(_cut_into_tiles(spans, tokens, longest)):
        if offset >= span.length:
            continue
        end = min(offset + TILE_TOKENS, span.length)
        yield Copy("conv_weight", 4 * shape.taps * channels, stored=True)
        if offset == 0 and span.earlier > 0:
            yield Copy(("conv", span.slot), history_bytes, stored=True)
        read = list(range(max(offset - shape.taps + 1, 0), end))
        if offset == 0 and span.length > TILE_TOKENS:
            read += range(span.length - shape.taps + 1, span.length)
        yield from (Copy(("x", span.start + i), input_bytes, stored=False) for i in read)
        yield Copy(None, 4 * (end - offset) * channels, stored=False)
        if offset == 0:
            yield Copy(None, history_bytes, stored=True)

    values = shape.value_heads * shape.value_dim
    slot_bytes, token_bytes = 4 * values * shape.key_dim, 4 * (channels + 2 * shape.value_heads)
    for span in _as_rows(_longest_first(spans, tokens, longest)):
        if span.length == 0:
            continue
        if span.earlier > 0:
            yield Copy(("recurrent", span.slot), slot_bytes, stored=True)
        stages = pl.cdiv(span.length - 1, STAGE_TOKENS)
        read = list(range(1 + stages * STAGE_TOKENS))
        if stages:  # The last stage has none to read ahead, and reads itself again.
            read += read[-STAGE_TOKENS:]
        yield from (Copy(("mixed", span.start + i), token_bytes, stored=False) for i in read)
        yield Copy(None, 4 * span.length * values, stored=False)
        yield Copy(None, slot_bytes, stored=True)


def _as_rows(columns: Any) -> list[Any]:
    """A pytree of arrays as a list of pytrees of Python integers."""
    leaves, structure = jax.tree.flatten(columns)
    return [jax.tree.unflatten(structure, row) for row in np.stack(leaves, axis=1).tolist()]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _cut_into_tiles(spans: Spans, tokens: int, max_query_len: int) -> tuple[Spans, Int[Array, " tiles"]]:
    """The span of each of the convolution's tiles, and the tile's offset in it. A spare tile lies past the end."""
    rows = len(spans.start)
    if max_query_len <= TILE_TOKENS:
        return spans, jnp.zeros(rows, jnp.int32)
    # Shapes are static, so they allow for the worst batch: every row ends just past an edge.
    tile = jnp.arange((tokens + min(rows, tokens) * (TILE_TOKENS - 1)) // TILE_TOKENS, dtype=jnp.int32)
    counts = pl.cdiv(spans.length, TILE_TOKENS)
    ends = jnp.cumsum(counts)
    row = jnp.minimum((tile[:, None] >= ends).sum(1), rows - 1)
    return spans.take(row), (tile - (ends - counts)[row]) * TILE_TOKENS


@functools.partial(jax.jit, static_argnums=(1, 2))
def _longest_first(spans: Spans, tokens: int, max_query_len: int) -> Spans:
    """Sorts the rows by length.

    The first blocks are spread evenly over the cores, and short rows then run beside long.
    """
    if max_query_len == 1:
        return spans
    return spans.take(jnp.argsort(-spans.length)[:tokens])
