"""An engine's pools of pages: which layers share each, what a request holds in it, and how memory is split."""

import dataclasses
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
    """`num_pages` is the first pool's, and `window_pages` is each other's."""
    memory = sizes.cache_bytes or sizes.spare_bytes
    if sizes.cache_bytes is not None and memory < (one_each := _bytes(pools, [1] * len(pools))):
        raise InvalidArgumentError(
            f"cache_bytes is {memory}, but one page takes {one_each}; raise it or lower page_size"
        )
    if sizes.window_pages is not None:
        others = [sizes.window_pages] * (len(pools) - 1)
    elif sizes.num_pages is not None:
        others = _beside(sizes.num_pages, pools, load)
    else:
        others = _split(memory, pools, load)

    first = sizes.num_pages or (memory - _bytes(pools[1:], others)) // pools[0].page_bytes
    if first < 1 and others and sizes.window_pages is not None:
        raise InvalidArgumentError(
            f"window_pages={sizes.window_pages} takes {_bytes(pools[1:], others)} bytes, which leaves none of {memory} "
            "for the full layers; lower it, raise cache_bytes, or give num_pages"
        )
    if sizes.num_pages is None and sizes.cache_bytes is None:
        first = max(min(first, _useful_pages(pools[0], load)), 1)
    sized = [dataclasses.replace(pools[0], pages=first, host_pages=sizes.host_pages)]
    for pool, pages in zip(pools[1:], others, strict=True):
        host = max(sizes.host_pages * pages // first, pool.checkpoint_pages) if sizes.host_pages else 0
        sized.append(dataclasses.replace(pool, pages=pages, host_pages=host))
    _require_room(sized, load, sizes)
    return tuple(sized)


def _split(memory: int, pools: Sequence[PoolSpec], load: Load) -> list[int]:
    """The pages of the pools after the first, so that all fill at the same number of typical requests.

    But if the longest request can fit, it does, and in any case a window gets its share of one request.
    """
    if len(pools) == 1:
        return []
    least = [min(pool.peak(load.chunk), pool.pages_for(load.length)) for pool in pools]
    typical = [_useful_pages(pool, load._replace(length=min(load.length, _TYPICAL_LENGTH))) for pool in pools]
    spare, even = memory - _bytes(pools, least), memory // sum(pool.page_bytes for pool in pools)
    room = spare // sum(pool.page_bytes for pool in pools[1:]) if spare >= 0 else MOST_POSITIONS
    shares = []
    for pool, floor, weight in zip(pools[1:], least[1:], typical[1:], strict=True):
        fair = min(weight * memory // _bytes(pools, typical), _useful_pages(pool, load), floor + room)
        shares.append(max(fair, min(floor, even), 1))
    return shares


def _beside(num_pages: int, pools: Sequence[PoolSpec], load: Load) -> list[int]:
    """The same beside a first pool of `num_pages`: at least a prefill, a decode and a checkpoint, at most as many."""
    typical = load._replace(length=min(load.length, _TYPICAL_LENGTH, num_pages * pools[0].page_size))
    shares = []
    for pool in pools[1:]:
        fair = num_pages * _useful_pages(pool, typical) // _useful_pages(pools[0], typical)
        floor = pool.peak(load.chunk) + pool.peak(1) + pool.checkpoint_pages
        most = num_pages if pools[0].window is None else MOST_POSITIONS
        shares.append(min(max(fair, floor), _useful_pages(pool, load), most))
    return shares


def _bytes(pools: Sequence[PoolSpec], pages: Sequence[int]) -> int:
    return sum(count * pool.page_bytes for pool, count in zip(pools, pages, strict=True))


def _useful_pages(pool: PoolSpec, load: Load) -> int:
    """In a window, that is room for each request and a checkpoint of it, and for two chunks."""
    whole = pool.pages_for(load.length)
    if pool.window is None:
        return load.requests * whole
    windows = load.requests * (pool.peak(1) + pool.checkpoint_pages) + 2 * pool.pages_for(load.chunk)
    return min(windows, load.requests * whole)


def _require_room(pools: Sequence[PoolSpec], load: Load, sizes: Sizes) -> None:
    """A context that slides must fit every pool. Otherwise a window pool may be too small only if memory is."""
    longest = load.length if load.length == MOST_POSITIONS else min(load.length, pools[0].max_tokens)
    for pool in pools if load.length == MOST_POSITIONS or sizes.window_pages else ():
        if pool.max_tokens < longest:
            field, given = ("num_pages", sizes.num_pages) if pool is pools[0] else ("window_pages", sizes.window_pages)
            shorter = ", or lower max_model_len" if pool.specs[0].window is None else ""
            raise InvalidArgumentError(
                f"a window of {pool.window} tokens needs {pool.checkpoint_pages + 1} pages to slide, but its pool has "
                f"{pool.pages}; raise {field if given else 'cache_bytes'}{shorter}"
            )
