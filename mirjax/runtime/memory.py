"""The engine's `Memory`: every layer's K and V, in the pools of pages."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mirjax.models.layers import Heads, LayerIndex
from mirjax.pools import PoolSpec
from mirjax.runtime.batch import Rows
from mirjax_kernels import RaggedBatch, sink_attention
from mirjax_kernels.attention.layout import Pages


class Kernel(NamedTuple):
    """The static arguments of every attention call in a step."""

    max_query_len: int
    implementation: str
    interpret: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedMemory:
    """In each pool, layer `l` keeps page `p` at `pages[l * pool.pages + p]`."""

    pages: tuple[Pages, ...]
    batches: tuple[RaggedBatch, ...]
    pools: tuple[PoolSpec, ...] = dataclasses.field(metadata={"static": True})
    kernel: Kernel = dataclasses.field(metadata={"static": True})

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
    ) -> tuple[Heads, "PagedMemory"]:
        number, first = self._place(window)
        pool = self.pools[number]
        out, pages = sink_attention(
            q,
            k,
            v,
            self.pages[number],
            self.batches[number],
            sinks=sinks,
            window=pool.window,
            keep_tokens=pool.keep_tokens,
            kept_q=kept_q,
            scale=scale,
            page_offset=(first + layer) * pool.pages,
            **self.kernel._asdict(),
        )
        return out, dataclasses.replace(self, pages=(*self.pages[:number], pages, *self.pages[number + 1 :]))

    def _place(self, window: int | None) -> tuple[int, int]:
        """The pool of the model's layers with this window, and how many other layers come before them there."""
        return next(
            (number, sum(earlier.layers for earlier in pool.specs[:index]))
            for number, pool in enumerate(self.pools)
            for index, spec in enumerate(pool.specs)
            if spec.window == window
        )


def batches_of(
    pools: tuple[PoolSpec, ...], spans: RaggedBatch, rows: Rows, tables: tuple[Int[Array, "rows pages"], ...]
) -> tuple[RaggedBatch, ...]:
    """The spans as each pool's kernel takes them.

    A window's table leaves out the pages that were given back, and its positions close the gap. Attention cannot
    tell, since keys were rotated before they were stored.
    """
    batches = []
    for pool, table in zip(pools, tables, strict=True):
        batch = dataclasses.replace(spans, block_tables=table)
        if pool.window is not None:
            gap = pool.dropped(rows.written) * pool.page_size
            first_keys = jnp.maximum(rows.first_key - gap, 0)
            batch = dataclasses.replace(batch, context_lens=spans.context_lens - gap, first_keys=first_keys)
        elif len(pools) > 1:
            batch = dataclasses.replace(batch, first_writes=rows.read_only)
        batches.append(batch)
    return tuple(batches)
