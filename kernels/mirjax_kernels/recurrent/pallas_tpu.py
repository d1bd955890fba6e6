"""`gated_delta` on a TPU. A Pallas kernel updates the slots of the rows of one token in place.

Its grid has a step for each such row and block of heads, and Pallas's pipeline reads and writes each block once. XLA
runs the convolution before it, and the longer rows after it: its loops cost a TPU no wait for the host.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32

from mirjax_kernels.attention.layout import RaggedBatch
from mirjax_kernels.recurrent import xla
from mirjax_kernels.recurrent.layout import DeltaShape, DeltaState, Inputs, Outputs, Spans, load_slots, store_slots
from mirjax_kernels.recurrent.rule import convolve, unit_length
from mirjax_kernels.traffic import Copy

Ref = Any
Pool = Float32[Array, "slots value_heads value_dim key_dim"]

LANES, SUBLANES = 128, 8
# The state in one step of the grid. The pipeline holds four of these, a quarter of the least VMEM that a kernel gets.
BLOCK_BYTES = 1 << 20


class _Vectors(NamedTuple):
    """What the rule needs of each row and value head, all along the lanes, as `[rows, blocks, heads, key_dim]`.

    So the kernel transposes nothing: `v` is padded to that width, and `decay` and `beta` are repeated across it.
    """

    q: Any
    k: Any
    v: Any
    decay: Any
    beta: Any


def unsupported_device(device: jax.Device) -> str | None:
    """Why the kernel cannot run on this device, or None if it can."""
    return None if device.platform == "tpu" else f"it needs a TPU, but the device is {device.device_kind}"


def unsupported_shape(shape: DeltaShape, *, interpret: bool) -> str | None:
    """Why the kernel cannot run this shape, or None if it can. The interpreter needs no whole tiles."""
    dims = f"the model's are {shape.key_dim} and {shape.value_dim}"
    if shape.value_dim > shape.key_dim:
        return f"it needs a key_dim that is no smaller than the value_dim, but {dims}"
    if _head_bytes(shape) > BLOCK_BYTES:
        return f"it needs a key_dim and a value_dim that make a state of at most {BLOCK_BYTES} bytes, but {dims}"
    # Otherwise XLA may store the pool with its axes in another order, and would copy it for the kernel.
    if not interpret and (shape.key_dim % LANES or shape.value_dim % SUBLANES):
        return f"it needs a key_dim and a value_dim that are multiples of {LANES} and {SUBLANES}, but {dims}"
    return None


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
    if not write:
        return xla.run(inputs, conv_weight, state, spans, max_query_len=max_query_len, write=False, interpret=False)
    tokens, channels = inputs.x.shape
    shape, decodes = DeltaShape.of(state, channels), _decodes_first(spans, tokens)
    positions = jnp.where(decodes.length > 0, decodes.start, tokens)
    x, log_decay, beta = (array.at[positions].get(mode="clip").astype(jnp.float32) for array in inputs)
    mixed, history = convolve(conv_weight, load_slots(state.conv, decodes), x[:, None], counts=None)
    conv = store_slots(state.conv, decodes, history)
    vectors = _lay_out(shape, mixed[:, 0], log_decay, beta)
    result, recurrent = _update_slots(vectors, decodes, state.recurrent, interpret=interpret)
    result = result.reshape(len(x), shape.value_heads, shape.key_dim)[..., : shape.value_dim]
    out = jnp.zeros((tokens, *result.shape[1:]), jnp.float32).at[positions].set(result, mode="drop")
    progress = out, DeltaState(conv, recurrent)
    if max_query_len == 1:
        return progress
    return xla.walk_longer_rows(
        xla.ACCELERATOR, inputs, conv_weight, progress, spans, max_query_len=max_query_len, write=True
    )


def copies(
    x: Float[Array, "tokens channels"],
    state: DeltaState,
    batch: RaggedBatch,
    *,
    max_query_len: int | None,
    device: jax.Device,
) -> Iterator[Copy]:
    """What the kernel reads and writes; see `traffic.py`."""
    shape = DeltaShape.of(state, x.shape[1])
    decodes, heads = jax.device_get(_decodes_first(Spans.of(batch), x.shape[0])), _heads_in_block(shape)
    state_bytes, vector_bytes = heads * _head_bytes(shape), 4 * heads * shape.key_dim
    for row in range(max(int(decodes.length.sum()), 1)):
        for block in range(shape.value_heads // heads):
            yield Copy(("vectors", row, block), len(_Vectors._fields) * vector_bytes, stored=False)
            yield Copy(("recurrent", row, block), state_bytes, stored=True)
            yield Copy(None, vector_bytes, stored=False)
            yield Copy(None, state_bytes, stored=True)


@functools.partial(jax.jit, static_argnums=1)
def _decodes_first(spans: Spans, tokens: int) -> Spans:
    """The rows of one token, and after them empty rows that name slot 0."""
    decodes = spans.only(spans.length == 1)
    decodes = decodes.take(jnp.argsort(-decodes.length)[:tokens])
    return decodes._replace(slot=jnp.where(decodes.length > 0, decodes.slot, 0))


def _lay_out(shape: DeltaShape, mixed: Float32[Array, "rows channels"], log_decay: Array, beta: Array) -> _Vectors:
    rows, heads = len(mixed), _heads_in_block(shape)
    qk, v = jnp.split(mixed, [2 * shape.key_heads * shape.key_dim], axis=1)
    q, k = jnp.split(unit_length(qk.reshape(rows, -1, shape.key_dim)).repeat(shape.group, axis=1), 2, axis=1)
    v = jnp.pad(v.reshape(rows, -1, shape.value_dim), [(0, 0), (0, 0), (0, shape.key_dim - shape.value_dim)])
    vectors = q * shape.key_dim**-0.5, k, v, jnp.exp(log_decay)[..., None], beta[..., None]
    return _Vectors._make(jnp.broadcast_to(array, k.shape).reshape(rows, -1, heads, shape.key_dim) for array in vectors)


def _update_slots(vectors: _Vectors, decodes: Spans, pool: Pool, *, interpret: bool) -> tuple[Array, Pool]:
    """The outputs, laid out as `vectors.v` is and undefined for empty rows, and the pool."""
    _, blocks, heads, key_dim = vectors.q.shape
    by_row = pl.BlockSpec((None, None, heads, key_dim), lambda row, block, _: (row, block, 0, 0))
    # No two steps have the same block of the pool, so the pipeline's reads ahead never meet its writes.
    by_slot = pl.BlockSpec((None, heads, *pool.shape[2:]), lambda row, block, spans: (spans.slot[row], block, 0, 0))
    return pl.pallas_call(
        _kernel,
        out_shape=tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (vectors.v, pool)),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(jnp.maximum(decodes.length.sum(), 1), blocks),
            in_specs=(_Vectors._make(by_row for _ in vectors), by_slot),
            out_specs=(by_row, by_slot),
        ),
        input_output_aliases={len(decodes) + len(vectors): 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary", "arbitrary")),
        interpret=pltpu.InterpretParams() if interpret else False,
        name="gated_delta_decode",
    )(decodes, vectors, pool)


def _kernel(decodes: Spans, vectors: _Vectors, before: Ref, out: Ref, after: Ref) -> None:
    row, (heads, *matrix) = pl.program_id(0), before.shape

    # The grid is never empty, and the pipeline writes each step's block, so that of no row must go back as it is.
    @pl.when(decodes.length[row] == 0)
    def keep() -> None:
        after[...] = before[...]

    @pl.when(decodes.length[row] > 0)
    def update() -> None:
        resumed = decodes.earlier[row] > 0
        # A sum over this diagonal turns a row of values into a column, or a column into a row.
        diagonal = lax.broadcasted_iota(jnp.int32, matrix, 0) == lax.broadcasted_iota(jnp.int32, matrix, 1)
        for head in range(heads):
            q, k, v, decay, beta = (vector[head : head + 1, :] for vector in vectors)
            memory = jnp.where(resumed, before[head], 0) * decay
            error = (jnp.where(diagonal, v, 0) - memory * k).sum(1, keepdims=True)
            memory += error * (beta * k)
            after[head] = memory
            read = (memory * q).sum(1, keepdims=True)
            out[head : head + 1, :] = jnp.where(diagonal, read, 0).sum(0, keepdims=True)


def _heads_in_block(shape: DeltaShape) -> int:
    most = BLOCK_BYTES // _head_bytes(shape)
    return max(heads for heads in range(1, shape.value_heads + 1) if heads <= most and shape.value_heads % heads == 0)


def _head_bytes(shape: DeltaShape) -> int:
    return 4 * shape.value_dim * shape.key_dim
