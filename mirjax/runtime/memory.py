"""The engine's implementation of `Memory`: the paged KV cache and recurrent state that a model's layers use."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from mirjax.config.parallel import REPLICA_AXES, TENSOR_AXIS
from mirjax.fusion_barrier import fusion_barrier
from mirjax.kv_cache.pool_spec import PoolSpec, pool_of
from mirjax.kv_cache.specs import CrossSpec, FeatureSpec, OwnSpec, RecurrentSpec
from mirjax.models.hooks.sites import Hook, Pattern
from mirjax.models.layers.core import Heads, LayerIndex, MoeBackend
from mirjax.runtime.own_attention import own_attention
from mirjax_kernels import (
    RaggedBatch,
    cross_attention,
    gated_delta,
    latent_attention,
    paged_attention,
    sink_attention,
)
from mirjax_kernels.attention.layout import Sight
from mirjax_kernels.attention.pattern import PagedPattern


class Kernels(NamedTuple):
    """The static arguments of every kernel call in a step: its longest span, and each op's back end."""

    max_query_len: int
    attention: str
    moe: str
    recurrent: str
    interpret: bool

    def options(self, implementation: str) -> dict[str, Any]:
        return {"max_query_len": self.max_query_len, "implementation": implementation, "interpret": self.interpret}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PatternRows:
    """The rows that are `wanted` at attention patterns, which have `keys` columns. `context_lens` have no gaps."""

    wanted: Bool[Array, " rows"]
    context_lens: Int[Array, " rows"]
    keys: int = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedMemory:
    """The pools and block tables of one forward pass. Layer `l` keeps page `p` at `pages[l * pool.pages + p]`.

    While `notes` is not empty, recurrent layers do not update their state, and save their inputs there instead. If
    `tiled` is set, several rows of the batches may belong to one request, in token order.
    """

    pages: tuple[Any, ...]
    batches: tuple[RaggedBatch, ...]
    pools: tuple[PoolSpec, ...] = dataclasses.field(metadata={"static": True})
    kernels: Kernels = dataclasses.field(metadata={"static": True})
    notes: tuple[Array, ...] = ()
    hooks: tuple[Hook, ...] = ()
    patterns: PatternRows | None = None
    tiled: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def moe_backend(self) -> MoeBackend:
        return MoeBackend(self.kernels.moe, self.kernels.interpret)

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
        bias: Float[Array, "heads distances"] | None = None,
    ) -> tuple[Heads, "PagedMemory"]:
        if self.tiled:
            # Keep RoPE from fusing with the write to a pool, whose size differs between engines.
            q, k, v, kept_q = fusion_barrier((q, k, v, kept_q))
        if isinstance(spec := self.pools[0].specs[0], OwnSpec):
            decode = self.kernels.max_query_len == 1
            fixed = {"spec": spec, "scale": scale, "window": window, "soft_cap": soft_cap, "decode": decode}
            out, states = own_attention(layer, (q, k, v), sinks, self.pages[0], self.batches[0], **fixed)
            return out, self._with(0, states)
        number, first = self._place(window)
        pool, arguments = self.pools[number], (q, k, v, self.pages[number], self.batches[number])
        options = {
            "scale": scale,
            "soft_cap": soft_cap,
            "page_offset": (first + layer) * pool.pages,
            **self.kernels.options(self.kernels.attention),
        }
        if bias is not None:
            out, pages = paged_attention(*arguments, bias=bias, **options)
        else:
            seen, keep = _window_of(pool, window)
            out, pages = sink_attention(
                *arguments, sinks=sinks, window=seen, keep_tokens=keep, kept_q=kept_q, **options
            )
        return out, self._with(number, pages)

    def attend_latent(
        self, layer: LayerIndex, q: Heads, latents: Float[Array, "tokens dim"], *, rank: int, scale: float
    ) -> tuple[Heads, "PagedMemory"]:
        if self.tiled:
            q, latents = fusion_barrier((q, latents))
        options = {"page_offset": layer * self.pools[0].pages, **self.kernels.options(self.kernels.attention)}
        out, pages = latent_attention(q, latents, self.pages[0], self.batches[0], rank=rank, scale=scale, **options)
        return out, self._with(0, pages)

    def pattern(
        self,
        layer: LayerIndex,
        q: Heads,
        k: Heads | None,
        v: Heads | None,
        *,
        scale: float,
        window: int | None = None,
        **sight: Any,
    ) -> Pattern:
        number, first = self._place(window)
        seen, keep = _window_of(self.pools[number], window)
        return self._pattern(number, first + layer, q, Sight(window=seen, keep_tokens=keep, **sight), scale)

    def latent_pattern(self, layer: LayerIndex, q: Heads, latents: Array, *, rank: int, scale: float) -> Pattern:
        return dataclasses.replace(self._pattern(0, layer, q, Sight(), scale), rank=rank)

    def cross(self, layer: LayerIndex, q: Heads, *, scale: float) -> Heads:
        offset, longest = layer * self.pools[-1].pages, self.kernels.max_query_len
        return cross_attention(
            q, self.pages[-1], self.batches[-1], scale=scale, page_offset=offset, max_query_len=longest
        )

    def recur(
        self,
        layer: LayerIndex,
        x: Float[Array, "tokens channels"],
        log_decay: Float[Array, "tokens heads"],
        beta: Float[Array, "tokens heads"],
        conv_weight: Float[Array, "taps channels"],
    ) -> tuple[Heads, "PagedMemory"]:
        number, arguments = self._recurrent, (x, log_decay, beta, conv_weight)
        out, state = gated_delta(
            *arguments,
            self.pages[number],
            self.batches[number],
            slot_offset=layer * self.pools[number].pages,
            write=not self.notes,
            in_turn=self.tiled,
            **self.kernels.options(self.kernels.recurrent),
        )
        notes = tuple(
            note.at[layer].set(new.astype(note.dtype)) for note, new in zip(self.notes, arguments, strict=False)
        )
        return out, dataclasses.replace(self._with(number, state), notes=notes)

    def tentative(self, tokens: int) -> "PagedMemory":
        """Defers updates of recurrent state until `settle`, for spans that end in draft tokens.

        A rejected token's keys and values are simply overwritten, but a recurrent state cannot be rolled back.
        """
        if pool_of(self.pools, RecurrentSpec) is None:
            return self
        spec = self.pools[self._recurrent].specs[0]
        shapes = (tokens, spec.channels), *[(tokens, spec.value_heads)] * 2, (spec.taps, spec.channels)
        return dataclasses.replace(self, notes=tuple(jnp.zeros((spec.layers, *shape), jnp.float32) for shape in shapes))

    def settle(self, lengths: Int[Array, " rows"]) -> "PagedMemory":
        """Advances each row's recurrent state by its first `lengths` tokens, from the inputs saved in `notes`."""
        if not self.notes:
            return self
        number = self._recurrent
        whole = self.batches[number]
        ends = whole.context_lens - whole.query_lens + lengths
        batch = dataclasses.replace(whole, query_lens=lengths, context_lens=ends)
        batches = (*self.batches[:number], batch, *self.batches[number + 1 :])

        def advance(layer: Array, memory: PagedMemory) -> PagedMemory:
            return memory.recur(layer, *(note[layer] for note in self.notes))[1]

        return lax.fori_loop(0, len(self.notes[0]), advance, dataclasses.replace(self, batches=batches, notes=()))

    def token_by_token(self, tokens: Int[Array, " tile"], live: Bool[Array, " tile"]) -> "PagedMemory":
        """A view in which each of these packed tokens is its own span.

        All their keys are written before any is read.
        """
        starts, lens = self.batches[0].query_starts, self.batches[0].query_lens
        owners = ((tokens[:, None] >= starts) & (tokens[:, None] < starts + lens)).argmax(1)
        later, batches = (starts + lens - 1)[owners] - tokens, []
        for pool, whole in zip(self.pools, self.batches, strict=False):
            per_token = jax.tree.map(lambda field: field[owners], whole)
            ends = per_token.context_lens if isinstance(pool.specs[0], CrossSpec) else per_token.context_lens - later
            spans = {"query_starts": jnp.arange(len(tokens)), "query_lens": live.astype(lens.dtype)}
            batches.append(dataclasses.replace(per_token, context_lens=ends, **spans))
        apart, kernels = lax.optimization_barrier(tuple(batches)), self.kernels._replace(max_query_len=1)
        hooks = jax.tree.map(lambda by_token: by_token[tokens], self.hooks)  # Only `Routing` runs in tiles.
        return dataclasses.replace(self, batches=apart, kernels=kernels, hooks=hooks, tiled=True)

    def features(self, tokens: Int[Array, " tokens"]) -> Float[Array, "tokens width"] | None:
        """Gathers image features: a negative token `~row` selects that row of the feature pool."""
        if pool_of(self.pools, FeatureSpec) is None:
            return None
        return self.pages[-1].reshape(-1, self.pages[-1].shape[-1])[jnp.maximum(~tokens, 0)]

    def _pattern(self, number: int, layer: LayerIndex, q: Heads, sight: Sight, scale: float) -> PagedPattern:
        pool, batch, rows = self.pools[number], self.batches[number], self.patterns
        assert rows is not None
        return PagedPattern(
            *(q, self.pages[number], batch, sight, scale),
            page_offset=layer * pool.pages,
            max_query_len=self.kernels.max_query_len,
            wanted=rows.wanted,
            keys=rows.keys,
            gaps=rows.context_lens - batch.context_lens,
            kept=pool.kept_pages * pool.page_size,
        )

    def _with(self, number: int, pages: Any) -> "PagedMemory":
        return dataclasses.replace(self, pages=(*self.pages[:number], pages, *self.pages[number + 1 :]))

    @property
    def _recurrent(self) -> int:
        """The number of the pool of recurrent state."""
        number = pool_of(self.pools, RecurrentSpec)
        assert number is not None
        return number

    def _place(self, window: int | None) -> tuple[int, int]:
        """The index of the pool for layers with this window, and the number of other layers before them in it."""
        return next(
            (number, sum(earlier.layers for earlier in pool.specs[:index]))
            for number, pool in enumerate(self.pools)
            for index, spec in enumerate(pool.specs)
            if spec.window == window
        )


def _window_of(pool: PoolSpec, window: int | None) -> tuple[int | None, int]:
    """The window of a layer in this pool, and the first tokens that it keeps in view."""
    # A draft model's layers all share one pool, whatever their windows.
    return min(filter(None, (pool.window, window)), default=None), pool.keep_tokens if window is None else 0


def pool_sharding(pool: PoolSpec) -> PartitionSpec:
    """Each replica has a pool of its own, which tensor parallelism splits by head."""
    return PartitionSpec(REPLICA_AXES, TENSOR_AXIS) if pool.specs[0].sharded_by_head else PartitionSpec(REPLICA_AXES)
