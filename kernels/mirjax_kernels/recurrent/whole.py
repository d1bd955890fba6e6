"""Gated DeltaNet over whole sequences, with no pool and with a gradient."""

import functools

import einops
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax_kernels.recurrent.layout import DeltaState
from mirjax_kernels.recurrent.rule import advance

_CHUNK = 64
# In float32, this log decay erases the state.
_FORGET = -200.0


def whole_sequences(
    inputs: tuple[Array, ...],
    conv_weight: Float[Array, "taps channels"],
    earlier: Int[Array, "batch length"],
    *,
    key_dim: int,
    value_dim: int,
) -> Float[Array, "batch length value_heads value_dim"]:
    """What `gated_delta` gives from a state of zeros. The backward pass keeps one state for each chunk.

    Args:
        inputs: `x`, `log_decay` and `beta`, each by row, token and then channel or head.
        earlier: How many tokens of its own sequence come before each. A row may hold several sequences.
    """
    (x, log_decay, beta), (batch, length), taps = inputs, earlier.shape, len(conv_weight)
    padded = jnp.pad(x, [(0, 0), (taps - 1, 0), (0, 0)])
    mixed = sum(
        jnp.where(earlier[..., None] >= taps - 1 - tap, padded[:, tap : tap + length], 0) * conv_weight[tap]
        for tap in range(taps)
    )
    chunk = min(_CHUNK, 2 ** (length - 1).bit_length())
    chunks = tuple(
        einops.rearrange(jnp.pad(array, [(0, 0), (0, -length % chunk), (0, 0)]), "b (n c) x -> n b c x", c=chunk)
        for array in (mixed, jnp.where(earlier[..., None] > 0, log_decay, _FORGET), beta)
    )
    # The convolution is done, since it must stop at each sequence's start. One tap of 1 leaves it so.
    rule = functools.partial(advance, jnp.ones((1, x.shape[-1])), counts=jnp.full(batch, chunk), all_matmuls=False)

    @jax.checkpoint
    def run(state: DeltaState, chunk_inputs: tuple[Array, ...]) -> tuple[DeltaState, Array]:
        out, state = rule(state, *chunk_inputs)
        return state, out

    first = DeltaState(jnp.zeros((batch, 0)), jnp.zeros((batch, beta.shape[-1], value_dim, key_dim)))
    return einops.rearrange(lax.scan(run, first, chunks)[1], "n b c h d -> b (n c) h d")[:, :length]
