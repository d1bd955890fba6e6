"""How an engine's memory is split among its pools."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from mirjax.kv_cache.pool_spec import MOST_POSITIONS, PoolSpec
from mirjax.kv_cache.specs import Kind
from mirjax.types.errors import InvalidArgumentError

# The default split of memory between pools suits requests of this length.
_TYPICAL_LENGTH = 8192
_TYPICAL_SOURCE = 512
_MOST_FEATURES = 32768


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
    state_slots: int | None = None
    encoder_pages: int | None = None
    max_checkpoints: int | None = None


def size_pools(pools: Sequence[PoolSpec], load: Load, sizes: Sizes) -> tuple[PoolSpec, ...]:
    """The pools that requests take from only at admission are sized first, and attention gets the rest."""
    memory = sizes.cache_bytes or sizes.spare_bytes
    attention = [pool for pool in pools if pool.kind in (Kind.FULL, Kind.WINDOW)]
    if not attention:
        return _size_own(pools, memory, load, sizes)
    others = [_size_other(pool, attention, memory, load, sizes) for pool in pools[len(attention) :]]
    taken = sum(pool.pages * pool.page_bytes for pool in others)
    if sizes.cache_bytes is not None and memory < (least := taken + _bytes(attention, [1] * len(attention))):
        fields = " and ".join("state_slots" if pool.kind is Kind.RECURRENT else "encoder_pages" for pool in others)
        fix = f", beside {taken} for {fields}; raise it or lower those" if others else "; raise it or lower page_size"
        raise InvalidArgumentError(f"cache_bytes is {memory}, but one page takes {least - taken}{fix}")
    sized = _size_attention(attention, max(memory - taken, 0), load, sizes)
    for pool in others:
        tiered = sizes.host_pages and pool.kind is Kind.RECURRENT
        host = max(sizes.host_pages * pool.pages // sized[0].pages, 2) if tiered else 0
        sized.append(dataclasses.replace(pool, host_pages=host))
    return tuple(sized)


def _size_own(pools: Sequence[PoolSpec], memory: int, load: Load, sizes: Sizes) -> tuple[PoolSpec, ...]:
    """The first has the states of a user's attention. It keeps no checkpoints, so it needs a page for each request."""
    own, others = pools[0], [_size_other(pool, (), memory, load, sizes) for pool in pools[1:]]
    room = (memory - sum(pool.pages * pool.page_bytes for pool in others)) // own.page_bytes
    pages = min(sizes.state_slots or sizes.num_pages or max(room, 1), load.requests)
    if sizes.cache_bytes is not None and room < pages:
        raise InvalidArgumentError(
            f"cache_bytes is {memory}, but the attention's states take {own.page_bytes} for each of {pages} requests; "
            "raise it, or lower state_slots or max_model_len"
        )
    return dataclasses.replace(own, pages=pages), *others


def _size_other(pool: PoolSpec, attention: Sequence[PoolSpec], memory: int, load: Load, sizes: Sizes) -> PoolSpec:
    if pool.kind is Kind.RECURRENT:
        # Each request has its state, and would leave one checkpoint at its prompt's end and one at its output's.
        given, least = sizes.state_slots, 2
        useful = load.requests + (2 * load.requests if sizes.max_checkpoints is None else sizes.max_checkpoints)
        typical = _bytes(attention, [each.pages_for(min(load.length, _TYPICAL_LENGTH)) for each in attention])
        share = memory * 2 * pool.page_bytes // (2 * pool.page_bytes + typical)
    elif pool.kind is Kind.FEATURES:
        given, least, share = sizes.encoder_pages, 1, memory // 4
        useful = pool.pages_for(min(2 * load.length, _MOST_FEATURES))
    else:
        given, least, share = sizes.encoder_pages, 1, memory // 2
        useful = max(load.requests * pool.pages_for(min(load.length, _TYPICAL_SOURCE)), pool.pages_for(load.length))
    return dataclasses.replace(pool, pages=given or min(useful, max(share // pool.page_bytes, least)))


def _size_attention(pools: Sequence[PoolSpec], memory: int, load: Load, sizes: Sizes) -> list[PoolSpec]:
    """`num_pages` is the first pool's, and `window_pages` is each other's."""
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
    return sized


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
