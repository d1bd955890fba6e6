"""Takes a chunk of each request's tokens through the convolution and the gated delta rule.

A token decays the memory `S`, then corrects what it recalls for its key: `S += u k'` with `u = beta (v - S k)`.
Within a chunk each `u` depends on the earlier ones, which is a unit triangular system, and the rest is matmuls
(Yang et al., arXiv 2412.06464). Values run along the rows of those, since a CPU shares out only tall matmuls.
"""

import functools

import einops
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax_kernels.recurrent.layout import DeltaState

Keys = Float[Array, "key_heads queries_then_keys key_dim"]
Values = Float[Array, "value_heads value_dim chunk"]
Gates = Float[Array, "value_heads chunk"]
Written = Float[Array, "key_heads values_of_a_key_head key_dim"]

NORM_EPSILON = 1e-6
# Its exponential is already zero in float32, and unlike -inf it can be multiplied by zero.
_FULL_DECAY = -200.0
_dot = functools.partial(jnp.einsum, precision="highest")


def advance(
    conv_weight: Float[Array, "taps channels"],
    state: DeltaState,
    x: Float[Array, "requests chunk channels"],
    log_decay: Float[Array, "requests chunk value_heads"],
    beta: Float[Array, "requests chunk value_heads"],
    counts: Int[Array, " requests"],
    *,
    all_matmuls: bool,
) -> tuple[Float[Array, "requests chunk value_heads value_dim"], DeltaState]:
    """The outputs and the state after each request's first `counts` tokens. The inputs of the others must be zero.

    With `all_matmuls`, transposes and one token's products are matmuls too, which a CPU runs several times faster.
    An accelerator would pad each to a whole tile, and take seconds to compile it.
    """
    (requests, chunk, channels), (_, heads, value_dim, key_dim) = x.shape, state.recurrent.shape
    mixed, history = convolve(conv_weight, state.conv, x, counts)
    qk, v = jnp.split(mixed, [channels - heads * value_dim], axis=-1)

    # From here on, the heads of all requests lie on one axis.
    qk = unit_length(einops.rearrange(qk, "r c (two h d) -> (r h) (two c) d", two=2, d=key_dim))
    log_decay, beta = (einops.rearrange(gate, "r c h -> (r h) c") for gate in (log_decay, beta))
    identity = jnp.broadcast_to(jnp.eye(chunk, dtype=x.dtype), (requests, chunk, chunk))
    v = (_dot("rjv,rji->rvi", v, identity) if all_matmuls else v.mT).reshape(-1, value_dim, chunk)
    # The value heads of a key head share one matmul.
    memory = state.recurrent.reshape(len(qk), -1, key_dim)
    if all_matmuls or chunk > 1:
        read, recalled = jnp.split(_dot("hvk,hck->hvc", memory, qk).reshape(len(v), value_dim, -1), 2, axis=-1)
    else:
        read, recalled = ((memory * vector).sum(-1).reshape(v.shape) for vector in jnp.split(qk, 2, axis=1))
    rule = functools.partial(_one_token, all_matmuls=all_matmuls) if chunk == 1 else _chunk
    out, written = rule(read, recalled, qk, v, log_decay, beta)
    out, scale = out.reshape(requests, -1, chunk), key_dim**-0.5
    out = _dot("rij,rvj->riv", identity * scale, out) if all_matmuls else out.mT * scale
    kept = jnp.exp(log_decay.sum(-1)).reshape(requests, heads, 1, 1) * state.recurrent
    after = DeltaState(history, kept + written.reshape(kept.shape))
    return out.reshape(requests, chunk, heads, value_dim), after


def convolve(
    conv_weight: Float[Array, "taps channels"],
    history: Float[Array, "requests history"],
    x: Float[Array, "requests chunk channels"],
    counts: Int[Array, " requests"] | None,
) -> tuple[Float[Array, "requests chunk channels"], Float[Array, "requests history"]]:
    """The causal convolution with SiLU, and the history after each request's first `counts` tokens, or after all."""
    requests, chunk, channels = x.shape
    window = jnp.concatenate([history.reshape(requests, -1, channels), x], axis=1)
    mixed = functools.reduce(jnp.add, (window[:, i : i + chunk] * tap for i, tap in enumerate(conv_weight)))
    if counts is None:
        last = window[:, chunk:]
    else:
        last = jax.vmap(lambda row, count: lax.dynamic_slice_in_dim(row, count, len(conv_weight) - 1))(window, counts)
    return jax.nn.silu(mixed), last.reshape(history.shape)


def unit_length(x: Float[Array, "... key_dim"]) -> Float[Array, "... key_dim"]:
    """Normalises queries and keys to an L2 norm of 1."""
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + NORM_EPSILON)


def _one_token(
    read: Values, recalled: Values, qk: Keys, v: Values, log_decay: Gates, beta: Gates, *, all_matmuls: bool
) -> tuple[Values, Written]:
    """One recurrent update, with the arguments and results of `_chunk`."""
    decay = jnp.exp(log_decay)[:, None]
    update = (beta[:, None] * (v - decay * recalled)).reshape(len(qk), -1, 1)
    score = (qk[:, :1] * qk[:, 1:]).sum(-1, keepdims=True)
    # A CPU does not vectorise a plain outer product. The query, weighted by zero, makes it a matmul.
    written = _dot("hvc,hck->hvk", update * jnp.array([0, 1], v.dtype), qk) if all_matmuls else update * qk[:, 1:]
    return decay * read + (score * update).reshape(v.shape), written


def _chunk(
    read: Values, recalled: Values, qk: Keys, v: Values, log_decay: Gates, beta: Gates
) -> tuple[Values, Written]:
    """The outputs and what the chunk adds to the memory, given what the old memory holds for its queries and keys."""
    heads, _, chunk = v.shape
    k, causal = qk[:, chunk:], jnp.tri(chunk, dtype=bool)
    # Each span's decay is summed on its own. A difference of running sums would lose it behind one strong decay.
    so_far = jnp.where(causal, jnp.maximum(log_decay, _FULL_DECAY)[:, None], 0)
    between = jnp.where(causal, jnp.exp(_dot("him,mj->hij", so_far, (~causal.T).astype(v.dtype))), 0)
    from_start = jnp.exp(so_far.sum(-1))[:, None]

    scores, overlaps = jnp.split(jnp.repeat(_dot("hik,hjk->hij", qk, k), heads // len(k), axis=0), 2, axis=1)
    inverse = _invert_unit_lower(beta[..., None] * overlaps * between)
    update = _dot("hvj,hij->hvi", beta[:, None] * (v - from_start * recalled), inverse)
    out = from_start * read + _dot("hvj,hij->hvi", update, scores * between)
    return out, _dot("hvc,hck->hvk", (update * between[:, -1:]).reshape(len(k), -1, chunk), k)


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
