"""One request's next tokens through the convolution and the gated delta rule (Yang et al., arXiv 2412.06464).

A token decays the memory `S`, then corrects what it recalls for its key: `S += k u'` with `u = beta (v - S' k)`.
Within a chunk each `u` depends on the earlier ones, which is a unit triangular system. The rest is matmuls.
"""

import functools

import einops
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

Memory = Float[Array, "value_heads key_dim value_dim"]
Keys = Float[Array, "key_heads chunk key_dim"]
Values = Float[Array, "value_heads chunk value_dim"]
Gates = Float[Array, "value_heads chunk"]

_NORM_EPSILON = 1e-6
# Its exponential is already zero in float32, and unlike -inf it can be multiplied by zero.
_FULL_DECAY = -200.0
_dot = functools.partial(jnp.einsum, precision="highest")


def advance(
    conv_weight: Float[Array, "taps channels"],
    history: Float[Array, " history"],
    memory: Memory,
    x: Float[Array, "chunk channels"],
    log_decay: Float[Array, "chunk value_heads"],
    beta: Float[Array, "chunk value_heads"],
    count: Int[Array, ""],
) -> tuple[Float[Array, "chunk value_heads value_dim"], Array, Memory]:
    """The outputs, history and memory after the first `count` tokens. The inputs of the others must be zero."""
    (taps, channels), (heads, key_dim, value_dim) = conv_weight.shape, memory.shape
    window = jnp.concatenate([history.reshape(taps - 1, channels), x])
    mixed = jax.nn.silu(functools.reduce(jnp.add, (window[i : i + len(x)] * conv_weight[i] for i in range(taps))))
    qk = einops.rearrange(mixed[:, : -heads * value_dim], "c (two h d) -> two h c d", two=2, d=key_dim)
    q, k = qk * lax.rsqrt((qk * qk).sum(-1, keepdims=True) + _NORM_EPSILON)
    v = einops.rearrange(mixed[:, -heads * value_dim :], "c (h d) -> h c d", h=heads)
    out, memory = (_one_token if len(x) == 1 else _chunk)(memory, q, k, v, log_decay.T, beta.T)
    return out.swapaxes(0, 1) * key_dim**-0.5, lax.dynamic_slice_in_dim(window, count, taps - 1).ravel(), memory


def _one_token(memory: Memory, q: Keys, k: Keys, v: Values, log_decay: Gates, beta: Gates) -> tuple[Values, Memory]:
    q, k = (jnp.repeat(each, len(v) // len(k), axis=0) for each in (q, k))
    decay = jnp.exp(log_decay)[..., None]
    recalled, read = jnp.split(decay * _dot("hck,hkv->hcv", jnp.concatenate([k, q], axis=1), memory), 2, axis=1)
    update = beta[..., None] * (v - recalled)
    return read + (q * k).sum(-1, keepdims=True) * update, decay * memory + k.swapaxes(1, 2) * update


def _chunk(memory: Memory, q: Keys, k: Keys, v: Values, log_decay: Gates, beta: Gates) -> tuple[Values, Memory]:
    by_value_head = functools.partial(jnp.repeat, repeats=len(v) // len(k), axis=0)
    causal = jnp.tri(v.shape[1], dtype=bool)
    # Each span's decay is summed on its own. A difference of running sums would lose it behind one strong decay.
    so_far = jnp.where(causal, jnp.maximum(log_decay, _FULL_DECAY)[:, None], 0)
    between = jnp.where(causal, jnp.exp(_dot("him,mj->hij", so_far, (~causal.T).astype(v.dtype))), 0)
    from_start = jnp.exp(so_far.sum(-1, keepdims=True))

    kq = jnp.concatenate([k, q], axis=1)
    kk, qk = jnp.split(by_value_head(_dot("hik,hjk->hij", kq, k)), 2, axis=1)
    recalled, read = jnp.split(_dot("hck,hkv->hcv", by_value_head(kq), memory), 2, axis=1)
    inverse = _invert_unit_lower(beta[..., None] * kk * between)
    update = _dot("hij,hjv->hiv", inverse, beta[..., None] * (v - from_start * recalled))
    out = from_start * read + _dot("hij,hjv->hiv", qk * between, update)
    written = _dot("hkc,hcv->hkv", by_value_head(k).swapaxes(1, 2) * between[:, -1:], update)
    return out, from_start[:, -1:] * memory + written


def _invert_unit_lower(lower: Float[Array, "heads chunk chunk"]) -> Float[Array, "heads chunk chunk"]:
    """The inverse of the identity plus what lies below the diagonal, from diagonal blocks that double in size.

    Every step holds true inverses, which are small. The powers in a Neumann series are huge when keys repeat.
    """
    size = lower.shape[-1]
    row, column = jnp.indices((size, size), sparse=True)

    def corners(level: Int[Array, ""] | int) -> Array:
        return jnp.where((row > column) & ((row ^ column) >> level == 1), lower, 0)

    def double(level: Int[Array, ""], inverse: Array) -> Array:
        return inverse - _dot("hij,hjk->hik", _dot("hij,hjk->hik", inverse, corners(level)), inverse)

    return lax.fori_loop(1, (size - 1).bit_length(), double, jnp.eye(size, dtype=lower.dtype) - corners(0))
