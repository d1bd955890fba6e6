"""The Mosaic GPU kernel of the gated delta rule: a block keeps a piece of one slot in registers, and walks the row.

The rule treats each value of a head apart from the others, so blocks share nothing that they write. A slot is read
once and written once, whatever the row's length. There is no matmul and no asynchronous copy, so one kernel serves
every generation of GPU.

Pallas joins a block's four warps before and after every store, and the comments on synchronisation rely on that:
never set `unsafe_no_auto_barriers`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32, Int

from mirjax_kernels import mosaic_gpu as hardware
from mirjax_kernels.mosaic_gpu import Ref
from mirjax_kernels.recurrent.layout import DeltaShape, Outputs, Spans
from mirjax_kernels.recurrent.rule import NORM_EPSILON

# A block has this many of a head's values. At Qwen3.5-9B's shape, one row then has a block for each core of an H100.
VALUES = 32
# A row's later tokens come through shared memory, this many at a time.
STAGE_TOKENS = 16

# Eight lanes share a row, each with four neighbours. So they read whole cache lines, and a row's sum takes three
# shuffles and no shared memory.
_TILE = plgpu.Layout.TILED(plgpu.Tiling(((16, 32), (4, 32), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
_BY_ROW, _BY_COLUMN = _TILE.reduce(1), _TILE.reduce(0)

Piece = Float32[Array, "values key_dim"]


class _Tokens(NamedTuple):
    """What the rule needs of one token, or of a stage of them along a first axis. `score` is `q . k`."""

    q: Any
    k: Any
    v: Any
    decay: Any
    beta: Any
    score: Any


def walk_rows(
    mixed: Float32[Array, "padded_tokens channels"],
    gates: Float32[Array, "2 value_heads padded_tokens"],
    spans: Spans,
    pool: Ref,
    *,
    shape: DeltaShape,
    tokens: int,
    decode: bool,
    write: bool,
    interpret: bool,
) -> Outputs:
    """Advances each span's slot of `pool` in place. Outputs of no span are undefined.

    Args:
        mixed: Q, K and V after the convolution and SiLU.
        gates: The decays, then the betas. Unless in a `decode`, both arrays go on for `STAGE_TOKENS` past `tokens`.
    """
    widths = (shape.key_dim,), (shape.key_dim,), (VALUES,), (), (), ()
    stage = [] if decode else [plgpu.SMEM((STAGE_TOKENS, *width), jnp.float32) for width in widths]
    kernel = plgpu.kernel(
        functools.partial(_block, shape=shape, write=write),
        out_type=jax.ShapeDtypeStruct((tokens, shape.value_heads, shape.value_dim), jnp.float32),
        scratch_types=stage,
        grid=(len(spans.start) * shape.value_heads * (shape.value_dim // VALUES),),
        grid_names=("block",),
        kernel_name="gated_delta_rule",
        compiler_params=plgpu.CompilerParams(
            reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
        ),
        interpret=hardware.interpreter() if interpret else None,
    )
    return kernel(mixed, gates, spans, pool)


def _block(
    mixed: Ref, gates: Ref, spans: Spans, pool: Ref, out: Ref, *buffers: Ref, shape: DeltaShape, write: bool
) -> None:
    block, pieces = lax.axis_index("block"), shape.value_dim // VALUES
    task, part = lax.div(block, pieces), lax.rem(block, pieces)
    row, head = lax.div(task, shape.value_heads), lax.rem(task, shape.value_heads)
    span = jax.tree.map(lambda field: field[row], spans)
    values = pl.ds(part * VALUES, VALUES)
    q_channel = lax.div(head, shape.group) * shape.key_dim
    all_keys = shape.key_heads * shape.key_dim
    q_channels, k_channels = pl.ds(q_channel, shape.key_dim), pl.ds(all_keys + q_channel, shape.key_dim)
    v_channels = pl.ds(2 * all_keys + head * shape.value_dim + part * VALUES, VALUES)

    def read_token(token: Int[Array, ""]) -> _Tokens:
        q, k, score = _normalise(*(_load_for_all_values(mixed.at[token, part]) for part in (q_channels, k_channels)))
        v = _load(mixed.at[token, v_channels], _BY_ROW)
        return _Tokens(q, k, v, gates[0, head, token], gates[1, head, token], score)

    def read_stage(index: Int[Array, ""] | int) -> tuple[Array, ...]:
        # The last stage runs past the row's end. What lies there is never walked, and meets no other token before.
        tokens = pl.ds(span.start + 1 + index * STAGE_TOKENS, STAGE_TOKENS)
        q, k, v = (_load(mixed.at[tokens, channels], _TILE) for channels in (q_channels, k_channels, v_channels))
        return q, k, v, _load(gates.at[0, head, tokens], _BY_ROW), _load(gates.at[1, head, tokens], _BY_ROW)

    def walk_token(token: Int[Array, ""], inputs: _Tokens, piece: Piece) -> Piece:
        result, piece = _advance(piece, inputs)
        _store(out.at[token, head, values], result)
        return piece

    def walk_later_tokens(piece: Piece) -> Piece:
        staged, stages = _Tokens(*buffers), lax.div(span.length + STAGE_TOKENS - 2, STAGE_TOKENS)

        def walk_stage(index: Int[Array, ""], carry: tuple[Piece, tuple[Array, ...]]) -> tuple[Piece, Any]:
            piece, (q, k, v, decay, beta) = carry
            q, k, score = _normalise(q, k)
            # The warps join before a store, so none still reads the last stage, and after it, so all see this one.
            for buffer, array in zip(staged, (q, k, v, decay, beta, score), strict=True):
                _store(buffer, array)
            # These loads are not needed until the stage has been walked, which hides their latency.
            following = read_stage(jnp.minimum(index + 1, stages - 1))
            done = 1 + index * STAGE_TOKENS

            def walk(i: Int[Array, ""], piece: Piece) -> Piece:
                q, k = _load_for_all_values(staged.q.at[i]), _load_for_all_values(staged.k.at[i])
                scalars = staged.decay[i], staged.beta[i], staged.score[i]
                return walk_token(span.start + done + i, _Tokens(q, k, _load(staged.v.at[i], _BY_ROW), *scalars), piece)

            return lax.fori_loop(0, jnp.minimum(span.length - done, STAGE_TOKENS), walk, piece), following

        return lax.fori_loop(0, stages, walk_stage, (piece, read_stage(0)))[0]

    @pl.when(span.length > 0)
    def walk_row() -> None:
        # Indexed axis by axis, so that the offset is computed in 64 bits.
        place = pool.at[span.slot, head, values]
        zeros = plgpu.layout_cast(jnp.zeros(place.shape, jnp.float32), _TILE)
        piece = lax.cond(span.earlier > 0, lambda: _load(place, _TILE), lambda: zeros)
        piece = walk_token(span.start, read_token(span.start), piece)
        if buffers:
            piece = lax.cond(span.length > 1, walk_later_tokens, lambda piece: piece, piece)
        if write:
            _store(place, piece)


def _normalise(q: Array, k: Array) -> tuple[Array, Array, Array]:
    """Unit keys, queries of length `key_dim ** -0.5`, and their products, row by row."""

    def scale_to(length: float, x: Array) -> Array:
        factor = length * lax.rsqrt((x * x).sum(1) + NORM_EPSILON)
        return x * lax.broadcast_in_dim(factor, x.shape, [0])

    q, k = scale_to(q.shape[-1] ** -0.5, q), scale_to(1, k)
    return q, k, (q * k).sum(1)


def _advance(piece: Piece, token: _Tokens) -> tuple[Float32[Array, " values"], Piece]:
    """One token's output and the new piece. Both sums are over the old piece, so neither waits for the other."""
    recalled, read = (piece * token.k).sum(1), (piece * token.q).sum(1)
    update = token.beta * (token.v - token.decay * recalled)
    written = lax.broadcast_in_dim(update, piece.shape, [0]) * token.k
    return token.decay * read + token.score * update, token.decay * piece + written


def _load_for_all_values(source: Ref) -> Piece:
    """A query or a key, repeated in every row."""
    return plgpu.layout_cast(lax.broadcast_in_dim(_load(source, _BY_COLUMN), (VALUES, *source.shape), [1]), _TILE)


def _load(source: Ref, layout: Any) -> Array:
    return plgpu.load(source, layout=layout, optimized=False)  # type: ignore[call-arg]


def _store(place: Ref, x: Array) -> None:
    """Stores to a ref. A warp writes 16 bytes of an output at a time, which jax 0.12.1 allows only if not optimised."""
    if hasattr(plgpu, "store"):
        plgpu.store(place, x, optimized=False)
    else:
        place[...] = x
