"""A `Memory` that keeps nothing: whole sequences go through at once, and the result has a gradient."""

import dataclasses
import functools

import einops
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax.kv_cache.specs import RecurrentSpec
from mirjax.models.layers import Heads, LayerIndex
from mirjax_kernels.recurrent.whole import whole_sequences

# So many queries meet their keys at a time, and the backward pass computes their scores again.
_QUERIES = 512


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseMemory:
    """The tokens are the rows of a batch, end to end. `starts` has the column at which each one's sequence begins.

    A bidirectional model also has `lasts`, the column of the sequence's last token.
    """

    starts: Int[Array, "batch length"]
    recurrence: RecurrentSpec | None = dataclasses.field(metadata={"static": True})
    lasts: Int[Array, "batch length"] | None = None

    def attend(
        self,
        layer: LayerIndex,
        q: Heads,
        k: Heads,
        v: Heads,
        *,
        scale: float,
        window: int | None = None,
        sinks: Float[Array, " heads"] | None = None,
        kept_q: Heads | None = None,
    ) -> tuple[Heads, "DenseMemory"]:
        (batch, length), kv_heads = self.starts.shape, k.shape[1]
        blocks = -(-length // _QUERIES)
        size = -(-length // blocks)
        # How many keys a query sees before itself and after.
        if self.lasts is None:
            before, after = (window or length) - 1, 0
        else:
            before = after = length if window is None else window
        seen = min(length, before + size + after)
        k, v = (each.reshape(batch, length, kv_heads, -1) for each in (k, v))
        precision = lax.Precision.HIGHEST if q.dtype == jnp.float32 else None
        dot = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)

        def in_blocks(each: Array) -> Array:
            """The last block is filled up with the last token, so that every query sees a key."""
            padded = jnp.pad(each, [(0, 0), (0, blocks * size - length), *[(0, 0)] * (each.ndim - 2)], mode="edge")
            return einops.rearrange(padded, "b (block q) ... -> block b q ...", q=size)

        def run(block: tuple[Array, ...]) -> Array:
            queries, columns, oldest, newest = block
            first = jnp.clip(columns[0, -1] + after + 1 - seen, 0, length - seen)
            keys, values = (lax.dynamic_slice_in_dim(each, first, seen, 1) for each in (k, v))
            places = first + jnp.arange(seen)
            visible = ((places >= oldest[..., None]) & (places <= newest[..., None]))[:, None, None]
            scores = jnp.where(visible, dot("bqhgd,bkhd->bhgqk", queries, keys) * scale, -jnp.inf)
            total = jax.nn.logsumexp(scores, -1, keepdims=True)
            total = total if sinks is None else jnp.logaddexp(total, sinks.reshape(kv_heads, -1, 1, 1))
            return dot("bhgqk,bkhd->bqhgd", jnp.exp(scores - total).astype(v.dtype), values).astype(q.dtype)

        columns = jnp.arange(length)[None]
        newest = columns if self.lasts is None else jnp.minimum(self.lasts, columns + after)
        queries = q.reshape(batch, length, kv_heads, -1, q.shape[-1])
        inputs = queries, columns, jnp.maximum(self.starts, columns - before), newest
        out = lax.map(jax.checkpoint(run) if blocks > 1 else run, tuple(map(in_blocks, inputs)))
        return einops.rearrange(out, "block b q ... -> b (block q) ...")[:, :length].reshape(q.shape), self

    def recur(
        self,
        layer: LayerIndex,
        x: Float[Array, "tokens channels"],
        log_decay: Float[Array, "tokens heads"],
        beta: Float[Array, "tokens heads"],
        conv_weight: Float[Array, "taps channels"],
    ) -> tuple[Heads, "DenseMemory"]:
        spec, inputs = self.recurrence, (each.reshape(*self.starts.shape, -1) for each in (x, log_decay, beta))
        assert spec is not None
        earlier = jnp.arange(self.starts.shape[1]) - self.starts
        out = whole_sequences(tuple(inputs), conv_weight, earlier, key_dim=spec.key_dim, value_dim=spec.value_dim)
        return out.reshape(len(x), *out.shape[2:]), self
