"""Paged attention on a CPU, by the C++ in `native/attention.h`. XLA would copy each page before it multiplied it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mirjax_kernels.attention.layout import (
    AttentionShape,
    KeysOrValues,
    Pages,
    Queries,
    RaggedBatch,
    Sight,
    without_writes,
)
from mirjax_kernels.attention.quantized import kv_cache_dtype_of, page_size_of
from mirjax_kernels.native.library import library

_DTYPES = "float32", "bfloat16", "float16"
_FAR = 2**31 - 1


def unsupported_shape(shape: AttentionShape, *, interpret: bool) -> str | None:
    if jnp.dtype(shape.dtype).name not in _DTYPES:
        return f"it takes {', '.join(_DTYPES)}, not {jnp.dtype(shape.dtype)}"
    return shape.beyond_pallas or library("attention").problem


def unsupported_device(device: jax.Device) -> str | None:
    return None if device.platform == "cpu" else f"it needs a CPU, not a {device.platform} device"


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
    """Writes K and V, then attends. As in `xla`, all K and V are written before any is read."""
    if k is None or v is None:
        k, v, batch = without_writes(q, pages, batch)
    if kv_cache_dtype_of(pages) is not None:
        k, v = k.astype(jnp.float32), v.astype(jnp.float32)
    sinks = jnp.full(q.shape[1], -jnp.inf) if sight.sinks is None else sight.sinks
    floats = [array.astype(jnp.float32) for array in (q, q if sight.kept_q is None else sight.kept_q, sinks)]
    firsts = (
        jnp.zeros_like(batch.query_lens) if field is None else field for field in (batch.first_keys, batch.first_writes)
    )
    numbers = jnp.stack(
        [page_offset, min(sight.window or _FAR, _FAR), min(sight.keep_tokens, _FAR), page_size_of(pages)]
    )
    ints = batch.query_starts, batch.query_lens, batch.context_lens, batch.block_tables, *firsts, numbers
    results = jax.ShapeDtypeStruct(q.shape, jnp.float32), jax.ShapeDtypeStruct(pages.shape, pages.dtype)
    call = jax.ffi.ffi_call(library("attention").target, results, vmap_method="sequential", input_output_aliases={5: 1})
    scalars = [scale] if sight.soft_cap is None else [scale, sight.soft_cap]
    out, pages = call(*floats, k, v, pages, *(array.astype(jnp.int32) for array in ints), *map(jnp.float32, scalars))
    return out.astype(q.dtype), pages
