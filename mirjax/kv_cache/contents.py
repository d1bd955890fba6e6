"""Which pages hold what a request has computed, for those who read or fill them."""

from collections.abc import Sequence
from typing import Any

from mirjax.kv_cache.pools import Kind, PoolSpec
from mirjax.kv_cache.table import BlockTable


def pages_by_pool(kinds: Sequence[Kind], table: BlockTable) -> list[Any]:
    """A running request's pages in each pool. Features have no table, since tokens name their rows."""
    pages: list[Any] = [table.pages, *table.windows.pages] if kinds[0] is Kind.FULL else [*table.windows.pages]
    if Kind.RECURRENT in kinds:
        pages.append([table.recurrence.slot])
    if kinds[-1] in (Kind.FEATURES, Kind.CROSS):
        pages.append(table.encoded[0].pages if kinds[-1] is Kind.CROSS else [])
    return pages


def lacking(pools: Sequence[PoolSpec], table: BlockTable, length: int) -> tuple[range, ...]:
    """The places in `pages_by_pool` that must be filled before a table that `Cache.expect` matched has `length`."""

    def places(pool: PoolSpec) -> range:
        if pool.kind is Kind.FULL:
            return range(max(table.written, table.read_only) // pool.page_size, pool.pages_for(length))
        if pool.kind is Kind.WINDOW:
            return range(pool.pages_for(length) - pool.dropped(length))
        if pool.kind is Kind.CROSS:
            return range(0 if table.encoded[0].ready else len(table.encoded[0].pages))
        return range(pool.kind is Kind.RECURRENT)

    return tuple(map(places, pools))
