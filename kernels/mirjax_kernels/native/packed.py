"""An encoder's attention on a CPU, by the C++ in `packed.h`. XLA runs `packed_attention`'s tiles one at a time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.attention.layout import RelativeBias, check_bias
from mirjax_kernels.native.library import library


@jax.jit
def native_packed_attention(
    qkv: Float[Array, "tokens 3 heads dim"],
    starts: Int[Array, " segments"],
    lens: Int[Array, " segments"],
    *,
    bias: RelativeBias | None = None,
) -> Float32[Array, "tokens heads dim"]:
    """`packed_attention` with its default scale, in float32 and on all of a CPU's cores. It has no gradient.

    It reads Q, K and V in place, as a fused projection gives them.
    """
    if qkv.ndim != 4 or qkv.shape[1] != 3:
        raise ValueError(f"qkv must be [tokens, 3, heads, dim], but is {qkv.shape}")
    if starts.ndim != 1 or starts.shape != lens.shape:
        raise ValueError(f"starts and lens must both be [segments], but they are {starts.shape} and {lens.shape}")
    tokens, _, heads, dim = qkv.shape
    check_bias(bias, heads)
    table = jnp.zeros((heads, 0)) if bias is None else bias
    result = jax.ShapeDtypeStruct((tokens, heads, dim), jnp.float32)
    call = jax.ffi.ffi_call(library("packed").target, result, vmap_method="sequential")
    floats, ints = (x.astype(jnp.float32) for x in (qkv, table)), (x.astype(jnp.int32) for x in (starts, lens))
    return call(*floats, *ints, jnp.float32(dim**-0.5))
