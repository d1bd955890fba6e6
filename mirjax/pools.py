"""An engine's pools of pages: which layers share each, what a request holds in it, and how memory is split."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from mirjax.cache_spec import AttentionSpec
from mirjax.errors import InvalidArgumentError

# Positions are 32-bit integers on the device.
MOST_POSITIONS = 2**30
# The default split of memory between pools suits requests of this length.
_TYPICAL_LENGTH = 8192


@dataclasses.dataclass(frozen=True)
class PoolSpec:
    """The layers of `specs` share a pool. With a `window`, a request gives back the pages that leave it."""

    specs: tuple[AttentionSpec, ...]
    page_size: int
    page_bytes: int
    window: int | None = None
    keep_tokens: int = 0
    pages: int = 0
    host_pages: int = 0

    @property
    def layers(self) -> int:
        return sum(spec.layers for spec in self.specs)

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
        return MOST_POSITIONS if self.pages > self.checkpoint_pages else self.pages * self.page_size

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def peak(self, chunk: int) -> int:
        """The most pages that a request needs to run `chunk` tokens."""
        return self.checkpoint_pages + self.pages_for(chunk) + 1

    def dropped(self, written: Any) -> Any:
        """How many pages after the kept ones a request has given back. `written` may be an array."""
        behind = written // self.page_size - self.checkpoint_pages
        return behind * (behind > 0)


def group_layers(
    specs: Sequence[AttentionSpec], page_size: int, token_bytes: int, max_model_len: int, keep_tokens: int | None
) -> list[PoolSpec]:
    """Pools with no size yet, that of the full layers first. `keep_tokens` is None unless the context slides."""

    def pool(own: Sequence[AttentionSpec], window: int | None, keep: int = 0) -> PoolSpec:
        share = sum(spec.values_per_token for spec in own) / sum(spec.values_per_token for spec in specs)
        return PoolSpec(tuple(own), page_size, max(round(page_size * token_bytes * share), 1), window, keep)

    # A window that no request can outgrow is no window.
    reach = max_model_len if keep_tokens is None else MOST_POSITIONS
    full = [spec for spec in specs if spec.window is None or spec.window >= reach]
    first = pool(full, None) if keep_tokens is None else pool(full, max_model_len - keep_tokens, keep_tokens)
    return [first] * bool(full) + [pool([spec], spec.window) for spec in specs if spec not in full]


class Load(NamedTuple):
    """The most requests at once, the most tokens in each, and the most in a step."""

    requests: int
    length: int
    chunk: int


class Sizes(NamedTuple):
    """What the user asked for, and the memory to use if that is nothing."""

    num_pages: int | None
    window_pages: int | None
    host_pages: int
    cache_bytes: int | None
    spare_bytes: int


def size_pools(pools: Sequence[PoolSpec], load: Load, sizes: Sizes) -> tuple[PoolSpec, ...]:
    """The pools after the first take their share of the memory, and the first has the rest."""
    memory, one_each = sizes.cache_bytes or sizes.spare_bytes, sum(pool.page_bytes for pool in pools)
    if sizes.cache_bytes is not None and memory < one_each:
        raise InvalidArgumentError(
            f"cache_bytes is {memory}, but one page takes {one_each}; raise it or lower page_size"
        )
    typical = load._replace(length=min(load.length, _TYPICAL_LENGTH))
    scale = memory / sum(_useful_pages(pool, typical) * pool.page_bytes for pool in pools)

    def share(pool: PoolSpec) -> int:
        """All pools fill at the same number of typical requests, but first one request must be able to run."""
        fair = max(int(scale * _useful_pages(pool, typical)), min(pool.peak(load.chunk), memory // one_each), 1)
        return min(sizes.num_pages or fair, _useful_pages(pool, load))

    first, others = pools[0], [dataclasses.replace(pool, pages=sizes.window_pages or share(pool)) for pool in pools[1:]]
    rest = (memory - sum(pool.pages * pool.page_bytes for pool in others)) // first.page_bytes
    if sizes.cache_bytes is None:
        rest = min(rest, _useful_pages(first, load))
    if sizes.window_pages is None:
        # Where memory is too small even for the window, no request could use more.
        rest = min([rest, *(pool.pages for pool in others if pool.max_tokens < load.length)])
    first = dataclasses.replace(first, pages=sizes.num_pages or max(rest, 1), host_pages=sizes.host_pages)

    def with_host(pool: PoolSpec) -> PoolSpec:
        pages = max(first.host_pages * pool.pages // first.pages, pool.checkpoint_pages)
        return dataclasses.replace(pool, host_pages=pages if first.host_pages else 0)

    _require_room([first, *others], load)
    return first, *map(with_host, others)


def _useful_pages(pool: PoolSpec, load: Load) -> int:
    """In a window, that is room for each request and a checkpoint of it, and for two chunks."""
    whole = pool.pages_for(load.length)
    if pool.window is None:
        return load.requests * whole
    windows = load.requests * (pool.peak(1) + pool.checkpoint_pages) + 2 * pool.pages_for(load.chunk)
    return min(windows, load.requests * whole)


def _require_room(pools: Sequence[PoolSpec], load: Load) -> None:
    """A context that slides must fit every pool. Otherwise only the first may limit a request's length."""
    longest = load.length if load.length == MOST_POSITIONS else min(load.length, pools[0].max_tokens)
    for pool, name in zip(pools, itertools.chain(["num_pages"], itertools.repeat("window_pages")), strict=False):
        if pool.max_tokens < longest:
            raise InvalidArgumentError(
                f"a window of {pool.window} tokens needs {pool.checkpoint_pages + 1} pages to slide, but its pool has "
                f"{pool.pages}; raise {name} or cache_bytes, or lower max_model_len"
            )
