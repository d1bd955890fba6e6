"""A trainer's `Memory`: differentiable attention and recurrence over whole sequences, with no KV cache."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.kv_cache.specs import RecurrentSpec
from mirjax.models.hooks.sites import Hook, Pattern
from mirjax.models.layers.core import Heads, LayerIndex, soft_cap
from mirjax_kernels.attention.layout import Sight
from mirjax_kernels.attention.pattern import attention_weights, weighted_values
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
        hooks: They run at the model's sites.
        shared: The latest K and V of each window that has layers which share them. Full attention is window 0.
    """

    starts: Int[Array, "batch length"]
    recurrence: RecurrentSpec | None = dataclasses.field(metadata={"static": True})
    lasts: Int[Array, "batch length"] | None = None
    hooks: tuple[Hook, ...] = ()
    shared: Mapping[int, tuple[Heads, Heads]] = dataclasses.field(default_factory=dict)

    def attend(
        self,
        layer: LayerIndex,
        q: Heads,
        k: Heads | None,
        v: Heads | None,
        *,
        scale: float,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: Float[Array, " heads"] | None = None,
        kept_q: Heads | None = None,
    ) -> tuple[Heads, "DenseMemory"]:
        shared = dict(self.shared)
        if k is None or v is None:
            k, v = shared[window or 0]
        elif (window or 0) in shared:
            shared[window or 0] = k, v
        return self._attend(q, k, v, scale, window, soft_cap, sinks), dataclasses.replace(self, shared=shared)

    def attend_latent(
        self, layer: LayerIndex, q: Heads, latents: Float[Array, "tokens dim"], *, rank: int, scale: float
    ) -> tuple[Heads, "DenseMemory"]:
        return self._attend(q, latents[:, None], latents[:, None, :rank], scale, None, None, None), self

    def pattern(
        self,
        layer: LayerIndex,
        q: Heads,
        k: Heads | None,
        v: Heads | None,
        *,
        scale: float,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: Float[Array, " heads"] | None = None,
    ) -> Pattern:
        if k is None or v is None:
            k, v = self.shared[window or 0]
        columns = jnp.arange(self.starts.shape[1])
        before, after = self._reach(window)
        newest = columns[None] if self.lasts is None else jnp.minimum(self.lasts, columns + after)
        visible = (columns >= jnp.maximum(self.starts, columns - before)[..., None]) & (columns <= newest[..., None])
        q, k, v = (array.reshape(*self.starts.shape, *array.shape[1:]) for array in (q, k, v))
        return _DensePattern(q, k, v, visible, Sight(sinks=sinks, soft_cap=soft_cap), scale)

    def latent_pattern(self, layer: LayerIndex, q: Heads, latents: Array, *, rank: int, scale: float) -> Pattern:
        return self.pattern(layer, q, latents[:, None], latents[:, None, :rank], scale=scale)

    def _reach(self, window: int | None) -> tuple[int, int]:
        """How many keys a query sees before itself and after."""
        length = self.starts.shape[1]
        if self.lasts is None:
            return (window or length) - 1, 0
        return window or length, window or length

    def _attend(
        self, q: Heads, k: Heads, v: Heads, scale: float, window: int | None, cap: float | None, sinks: Array | None
    ) -> Heads:
        (batch, length), kv_heads = self.starts.shape, k.shape[1]
        blocks = -(-length // _QUERIES)
        size = -(-length // blocks)
        before, after = self._reach(window)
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
            scores = jnp.where(visible, soft_cap(dot("bqhgd,bkhd->bhgqk", queries, keys) * scale, cap), -jnp.inf)
            total = jax.nn.logsumexp(scores, -1, keepdims=True)
            total = total if sinks is None else jnp.logaddexp(total, sinks.reshape(kv_heads, -1, 1, 1))
            return dot("bhgqk,bkhd->bqhgd", jnp.exp(scores - total).astype(v.dtype), values).astype(q.dtype)

        columns = jnp.arange(length)[None]
        newest = columns if self.lasts is None else jnp.minimum(self.lasts, columns + after)
        queries = q.reshape(batch, length, kv_heads, -1, q.shape[-1])
        inputs = queries, columns, jnp.maximum(self.starts, columns - before), newest
        out = lax.map(jax.checkpoint(run) if blocks > 1 else run, tuple(map(in_blocks, inputs)))
        return einops.rearrange(out, "block b q ... -> b (block q) ...")[:, :length].reshape(*q.shape[:2], -1)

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


class _DensePattern(NamedTuple):
    """The `Pattern` of whole rows, whose keys are the columns of a token's row."""

    q: Float[Array, "batch length heads dim"]
    k: Float[Array, "batch length kv_heads dim"]
    v: Float[Array, "batch length kv_heads dim"]
    visible: Bool[Array, "batch length length"]
    sight: Sight
    scale: float

    def weights(self) -> Float[Array, "tokens heads length"]:
        of_row = functools.partial(attention_weights, sight=self.sight, scale=self.scale)
        return lax.collapse(jax.vmap(of_row)(self.q, self.k, self.visible), 0, 2)

    def mix(self, weights: Float[Array, "tokens heads length"]) -> Heads:
        by_row = weights.reshape(*self.q.shape[:3], -1)
        return lax.collapse(jax.vmap(weighted_values)(by_row, self.v, self.visible), 0, 2)
