"""Full attention: K and V for every token, reusable up to any token."""

from collections.abc import Sequence

import numpy as np

from mirjax.kv_cache.block_table import BlockTable, Match, Windows
from mirjax.kv_cache.managers.base import CacheConfig, Lookup, Manager
from mirjax.kv_cache.page_pool import PagePool, PoolState
from mirjax.kv_cache.prefix_index import address_of, key_of, tokens_at
from mirjax.types.request import Tokens, frozen_ints


class FullAttentionManager(Manager):
    """It comes first among the managers, and says how far a prompt matches."""

    def __init__(self, config: CacheConfig, state: PoolState) -> None:
        self.pool, self.page_size = PagePool(state, config, config.max_cached_pages), config.page_size
        self.pools = (self.pool,)

    def match(self, lookup: Lookup, match: Match) -> Match:
        (table, tokens, usable, remote), size = lookup, self.page_size
        start = table.num_computed_tokens
        if not table.keys or start != len(table.pages) * size:
            return Match.of(start // size * size if remote else start)
        pages, keys = [], [table.keys[-1]]
        while True:
            address = address_of(keys[-1], tokens[start : start + size])
            if start + size > usable or (page := self.pool.find(address)) is None:
                break
            pages.append(page)
            keys.append(key_of(address))
            start += size
        partial, extra = self.pool.prefixes.closest_child(keys[-1], tokens[start : min(start + size, usable)])
        awaits = (address,) if start + size <= len(tokens) and start + extra < usable else ()
        if remote:
            # Pages arrive whole, so one that matches in part would be overwritten, and spoilt if the link then broke.
            partial, extra = None, 0
        source = self._hit_source(pages if partial is None else [*pages, partial], table.context_key)
        found = {"pages": tuple(pages), "keys": tuple(keys[1:]), "partial": partial}
        return Match.of(start + extra, source=source, awaits=awaits, **found)

    def need(self, tables: Sequence[BlockTable], tokens: Sequence[int], match: Match | None) -> tuple[int, ...]:
        shared = sum(map(self.pool.ref_counts.__contains__, match.pages)) if match else 0
        return (max(sum(self._missing(tables, tokens)) - shared, 0),)

    def fits(self, need: tuple[int, ...], reserve: float) -> bool:
        return need[0] + int(reserve * self.pool.num_pages) <= self.pool.available

    def adopt(self, table: BlockTable, match: Match) -> BlockTable:
        return table._replace(pages=frozen_ints(table.pages, self._hold(match)))

    def grow(self, tables: Sequence[BlockTable], tokens: Sequence[int]) -> Sequence[BlockTable]:
        missing = self._missing(tables, tokens)
        new, start, grown = np.array(self.pool.take(sum(missing)), np.int32), 0, []
        for table, count in zip(tables, missing, strict=True):
            grown.append(table._replace(pages=frozen_ints(table.pages, new[start : start + count])))
            start += count
        return grown

    def cache(self, table: BlockTable, tokens: Tokens, computed: range, tail: bool) -> BlockTable:
        if not table.keys or computed.stop <= table.read_only:
            return table
        first = len(table.keys) - 1
        addresses, keys = table.hash_pages(tokens, computed.stop, self.page_size)
        if keys:
            table = table._replace(keys=(*table.keys, *keys))
        if tail and computed.stop % self.page_size:
            addresses.append(table.address(tokens[: computed.stop], len(table.keys) - 1, self.page_size))
        self.pool.cache(addresses, table.pages[first : first + len(addresses)].tolist(), first)
        return table

    def share(self, table: BlockTable, tokens: Tokens) -> None:
        self.cache(table, tokens, range(table.num_computed_tokens), tail=True)

    def retract(self, table: BlockTable, tokens: Tokens, trusted: int) -> BlockTable:
        count = max(min(trusted, table.num_computed_tokens), table.read_only) // self.page_size
        self.pool.forget(table.pages[count:].tolist())
        return table._replace(num_computed_tokens=count * self.page_size, read_only=0, keys=table.keys[: count + 1])

    def release(self, table: BlockTable, tokens: Tokens, until: int | None) -> BlockTable:
        pool, size, pages = self.pool, self.page_size, table.pages.tolist()
        computed = tokens[: max(table.num_computed_tokens, table.read_only)]
        addresses = self._addresses(table, computed)
        if until is None and table.context_key is not None and addresses:
            pool.keep_conversation(table.context_key, tuple(addresses))
        count = 0 if until is None else self._pages_to_keep(pages, until)
        # They are cached again, since the index may have named an equal page that is gone.
        pool.cache(addresses[count:], pages[count : len(addresses)], count)
        pool.release(pages[count:][::-1])  # The tail goes first, so it is evicted first.
        return table._replace(
            pages=table.pages[:count],
            num_computed_tokens=min(len(computed), count * size),
            read_only=0,
            keys=table.keys[: count + 1],
        )

    def bounds(self, table: BlockTable) -> tuple[int, int]:
        room = len(table.pages) * self.page_size
        return room, room

    def coming(self, table: BlockTable, tokens: Tokens) -> tuple[bytes, ...]:
        return (table.address(tokens, len(table.keys) - 1, self.page_size),) if table.keys else ()

    def seen(self, lookup: Lookup) -> int:
        return self.match(lookup, Match.of(0)).tokens

    def receive(self, table: BlockTable, tokens: Tokens, theirs: Windows) -> BlockTable:
        return self.cache(table, tokens, range(len(tokens)), tail=True)

    def _addresses(self, table: BlockTable, computed: Tokens) -> list[bytes]:
        """Those of the table's pages that hold these tokens. The index has most of them already."""
        if not table.keys:
            return []
        size = self.page_size
        addresses = self.pool.prefixes.addresses.get_all(table.pages[: len(computed) // size].tolist())
        whole = len(table.address(computed, 0, size))
        for index, address in enumerate(addresses):
            if address is None or len(address) != whole:
                addresses[index] = table.address(computed, index, size)
        if len(computed) % size:
            addresses.append(table.address(computed, len(addresses), size))
        return addresses

    def _pages_to_keep(self, pages: list[int], until: int) -> int:
        """How many of a request's first pages it can keep, if `until` pages are to be available."""
        count, available = len(pages), self.pool.available
        while count and available < until:
            count -= 1
            available += self.pool.ref_counts[pages[count]] == 1
        return count

    def _hit_source(self, pages: list[int], context_key: str | None) -> str | None:
        if not pages:
            return None
        if any(map(self.pool.on_host, pages)):
            return "host"
        first = self.pool.prefixes.addresses[pages[0]]
        return "conversation" if self.pool.starts_conversation(context_key, first) else "device"

    def _missing(self, tables: Sequence[BlockTable], tokens: Sequence[int]) -> list[int]:
        size = self.page_size
        return [max(-(-count // size) - len(table.pages), 0) for table, count in zip(tables, tokens, strict=True)]

    def _hold(self, match: Match) -> list[int]:
        """Holds the match's whole pages, and copies the page that it shares in part."""
        pool, partial = self.pool, match.partial
        if partial is None:
            return pool.hold(match.pages)
        if partial not in pool.ref_counts:
            if len(tokens_at(pool.prefixes.addresses[partial])) == match.prefix % self.page_size:
                # The request goes on where an unused partial page ends, so it can append in place.
                return pool.hold((*match.pages, partial))
            pool.reuse(partial)
        source = pool.source_of(partial)  # Holding the others may evict it.
        return [*pool.hold(match.pages), pool.take_copy(source)]
