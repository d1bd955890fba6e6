"""A trainer's `Memory`: differentiable attention and recurrence over whole sequences, with no KV cache."""

import dataclasses
import functools

import einops
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax.kv_cache.specs import RecurrentSpec
from mirjax.models.layers.core import Heads, LayerIndex
from mirjax.models.layers.sites import Routing
from mirjax_kernels.recurrent.whole import whole_sequences

# Attention takes this many queries at a time, and the backward pass recomputes their scores.
_QUERIES = 512


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseMemory:
    """A `Memory` that caches nothing. Its tokens are the rows of a `[batch, length]` array, flattened.

    Attributes:
        starts: For every token, the column of its segment's first token.
        recurrence: The sizes of the recurrent layers, if there are any.
        lasts: In a bidirectional model, the column of its segment's last token.
        routing: Collects or replays the tokens' experts.
    """

    starts: Int[Array, "batch length"]
    recurrence: RecurrentSpec | None = dataclasses.field(metadata={"static": True})
    lasts: Int[Array, "batch length"] | None = None
    routing: Routing | None = None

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
        k, v = (array.reshape(batch, length, kv_heads, -1) for array in (k, v))
        precision = lax.Precision.HIGHEST if q.dtype == jnp.float32 else None
        dot = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)

        def in_blocks(array: Array) -> Array:
            """Pads the last block with copies of the last token, so that every query has a key to attend to."""
            padded = jnp.pad(array, [(0, 0), (0, blocks * size - length), *[(0, 0)] * (array.ndim - 2)], mode="edge")
            return einops.rearrange(padded, "b (block q) ... -> block b q ...", q=size)

        def run(block: tuple[Array, ...]) -> Array:
            queries, columns, oldest, newest = block
            first = jnp.clip(columns[0, -1] + after + 1 - seen, 0, length - seen)
            keys, values = (lax.dynamic_slice_in_dim(array, first, seen, 1) for array in (k, v))
            key_columns = first + jnp.arange(seen)
            visible = ((key_columns >= oldest[..., None]) & (key_columns <= newest[..., None]))[:, None, None]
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
        spec, inputs = self.recurrence, (array.reshape(*self.starts.shape, -1) for array in (x, log_decay, beta))
        assert spec is not None
        earlier = jnp.arange(self.starts.shape[1]) - self.starts
        out = whole_sequences(tuple(inputs), conv_weight, earlier, key_dim=spec.key_dim, value_dim=spec.value_dim)
        return out.reshape(len(x), *out.shape[2:]), self
