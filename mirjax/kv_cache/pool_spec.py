"""An engine's pools of pages: which layers share each, and what a request holds in it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import jax.numpy as jnp

from mirjax.kv_cache.specs import CacheSpec, CrossSpec, Kind, LatentSpec, OwnSpec, RecurrentSpec, TokenSpec, same_pages
from mirjax.types.errors import InvalidArgumentError
from mirjax_kernels import RaggedBatch

# Positions are 32-bit integers on the device.
MOST_POSITIONS = 2**30
_CANNOT_SLIDE = RecurrentSpec, CrossSpec, LatentSpec

_SIZE_FIELDS = {
    Kind.FULL: "num_pages",
    Kind.WINDOW: "window_pages",
    Kind.RECURRENT: "state_slots",
    Kind.FEATURES: "encoder_pages",
    Kind.CROSS: "encoder_pages",
}


@dataclasses.dataclass(frozen=True)
class PoolSpec:
    """The layers of `specs` share a pool. With a `window`, a request gives back the pages that leave it."""

    specs: tuple[Any, ...]
    page_size: int
    page_bytes: int
    window: int | None = None
    keep_tokens: int = 0
    pages: int = 0
    host_pages: int = 0

    @property
    def kind(self) -> Kind:
        return self.specs[0].kind if self.window is None else Kind.WINDOW

    @property
    def layers(self) -> int:
        return sum(spec.layers for spec in self.specs)

    @property
    def kv_cache_dtype(self) -> str | None:
        """The name of its pages' format, if that has 8 bits."""
        return getattr(self.specs[0], "kv_cache_dtype", None)

    @property
    def has_table(self) -> bool:
        """Whether a step needs each request's pages here. Image features have no table, as tokens name their rows."""
        return self.kind is not Kind.FEATURES

    @property
    def kept_pages(self) -> int:
        return self.pages_for(self.keep_tokens)

    @property
    def past_pages(self) -> int:
        """The pages before a page boundary that the query there can see."""
        return self.pages_for((self.window or MOST_POSITIONS) - 1)

    @property
    def checkpoint_pages(self) -> int:
        return self.kept_pages + self.past_pages

    @property
    def max_tokens(self) -> int:
        """The longest that one request can grow, alone."""
        grows = self.kind in (Kind.FULL, Kind.WINDOW) and self.pages <= self.checkpoint_pages
        return self.pages * self.page_size if grows else MOST_POSITIONS

    @property
    def can_slide(self) -> bool:
        """Whether its layers allow a context that slides."""
        return not isinstance(self.specs[0], (*_CANNOT_SLIDE, OwnSpec))

    @property
    def name(self) -> str:
        return f"window {self.window}" if self.kind is Kind.WINDOW else self.kind.value

    @property
    def capacity(self) -> str:
        """What it holds, in words."""
        if self.kind is Kind.RECURRENT:
            return f"{self.pages} slots of state"
        pages = f"{self.kv_cache_dtype} pages" if self.kv_cache_dtype else "pages"
        return f"{self.pages} {pages} of {self.page_size} tokens ({self.pages * self.page_size:,} tokens)"

    @property
    def purpose(self) -> str:
        """Whose it is, in words."""
        if isinstance(self.specs[0], OwnSpec):
            return "your attention"
        layers = f"{self.layers} layers with a window of {self.window}" if self.window else f"{self.layers} layers"
        return {Kind.FEATURES: "image features", Kind.CROSS: f"cross-attention in {layers}"}.get(self.kind, layers)

    def shapes(self, dtype: Any) -> Any:
        """One device's block of the pool's array, or of a pytree of them. Layer `l` has page `p` at `l * pages + p`."""
        return self.specs[0].page_shapes(self.layers * self.pages, self.page_size, dtype)

    def held(self, length: int, chunk: int) -> int:
        """The most pages that a request of so many tokens holds, if a step runs up to `chunk` of them."""
        return 1 if self.kind is Kind.RECURRENT else min(self.pages_for(length), self.peak(chunk))

    def for_scheduler(self) -> "PoolSpec":
        """The pool without what its state holds, which may be the business of a user's attention."""
        return dataclasses.replace(self, specs=(RecurrentSpec(*[1] * 6),)) if self.kind is Kind.RECURRENT else self

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def peak(self, chunk: int) -> int:
        """The most pages that a request needs to run `chunk` tokens."""
        return self.checkpoint_pages + self.pages_for(chunk) + 1

    def dropped(self, computed: Any) -> Any:
        """How many pages after the kept ones a request has given back. `computed` may be an array."""
        behind = computed // self.page_size - self.checkpoint_pages
        return behind * (behind > 0)


class TableRows(Protocol):
    """For each span of a step: its block table's computed positions, first key and read-only ones, and its source."""

    @property
    def computed(self) -> Any: ...
    @property
    def first_key(self) -> Any: ...
    @property
    def read_only(self) -> Any: ...
    @property
    def source(self) -> Any: ...


def pool_of(pools: Sequence[PoolSpec], spec_type: type) -> int | None:
    """The number of the first pool for layers with that type of spec, if the model has any."""
    return next((number for number, pool in enumerate(pools) if isinstance(pool.specs[0], spec_type)), None)


def kernel_batches(
    pools: Sequence[PoolSpec], spans: RaggedBatch, rows: TableRows, tables: Sequence[Any]
) -> tuple[RaggedBatch, ...]:
    """A step's `spans` as each pool's kernel takes them.

    A window's table leaves out the pages that were given back, and its positions close the gap. Attention cannot
    tell, since keys were rotated before they were stored.
    """
    batches, lagging = [], any(pool.kind in (Kind.WINDOW, Kind.RECURRENT) for pool in pools)
    for pool, table in zip(pools, tables, strict=False):
        batch = dataclasses.replace(spans, block_tables=table)
        if pool.kind is Kind.WINDOW:
            gap = pool.dropped(rows.computed) * pool.page_size
            first_keys = jnp.maximum(rows.first_key - gap, 0)
            batch = dataclasses.replace(batch, context_lens=spans.context_lens - gap, first_keys=first_keys)
        elif pool.kind is Kind.CROSS:
            batch = dataclasses.replace(batch, context_lens=rows.source)
        elif pool.kind is Kind.FULL and lagging:
            batch = dataclasses.replace(batch, first_writes=rows.read_only)
        batches.append(batch)
    return tuple(batches)


def size_fields(pools: Sequence[PoolSpec]) -> list[str]:
    """The field of `EngineConfig` that sizes each pool. The first pool of attention layers has `num_pages`."""
    fields = [_SIZE_FIELDS[pool.kind] for pool in pools]
    return ["num_pages" if pools[0].kind is Kind.WINDOW else fields[0], *fields[1:]]


def group_layers(
    specs: Sequence[CacheSpec], page_size: int, float_bytes: float, max_model_len: int, keep_tokens: int | None
) -> list[PoolSpec]:
    """Pools with no size yet.

    `float_bytes` is the size of a value in K and V. `keep_tokens` is None unless the context slides.
    """
    attention = [spec for spec in specs if isinstance(spec, TokenSpec)]

    def pool(own: Sequence[Any], window: int | None = None, keep: int = 0) -> PoolSpec:
        page_bytes = sum(spec.page_bytes(page_size, float_bytes) for spec in own)
        return PoolSpec(tuple(own), page_size, max(round(page_bytes), 1), window, keep)

    # A window that no request can outgrow is no window, unless its pages have another shape.
    reach = max_model_len if keep_tokens is None else MOST_POSITIONS
    full = [spec for spec in attention if spec.window is None or spec.window >= reach]
    full = [spec for spec in full if same_pages(spec, full[0])]
    sliding = () if keep_tokens is None else (max_model_len - keep_tokens, keep_tokens)
    pools = [pool(full, *sliding)] if full else []
    pools += [pool([spec], spec.window) for spec in attention if spec not in full]
    for spec in specs:
        if keep_tokens is not None and isinstance(spec, _CANNOT_SLIDE):
            kind = "latent attention" if isinstance(spec, LatentSpec) else f"{spec.kind} layers"
            raise InvalidArgumentError(f"the context of a model with {kind} cannot slide; set context_overflow='error'")
        if isinstance(spec, CrossSpec):
            pools.append(pool([spec]))
        elif not isinstance(spec, TokenSpec):
            pools.append(PoolSpec((spec,), page_size, spec.page_bytes(page_size)))
    return pools
