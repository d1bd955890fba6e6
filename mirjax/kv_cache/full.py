"""The full cache kind: K and V for every token, reusable up to any token."""

from typing import NamedTuple

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.index import address_of, key_of, tokens_at
from mirjax.kv_cache.interface import Need
from mirjax.kv_cache.pool import Move, PagePool
from mirjax.kv_cache.table import BlockTable, Match, Windows
from mirjax.persistent import record
from mirjax.types.encoding import Encoding
from mirjax.types.request import Tokens, frozen_ints


@record
class FullCache(NamedTuple):
    """A `Cache` of block tables over one pool."""

    pool: PagePool
    page_size: int
    fingerprint: bytes

    @staticmethod
    def empty(config: ResolvedConfig, fingerprint: bytes) -> "FullCache":
        pool = PagePool.empty(config, config.num_pages, config.host_pages, config.max_cached_pages)
        return FullCache(pool, config.page_size, fingerprint)

    @property
    def pools(self) -> tuple[PagePool, ...]:
        return (self.pool,)

    @property
    def max_tokens(self) -> int:
        return self.pool.device.stop * self.page_size

    @property
    def rewinds(self) -> bool:
        return True

    def new_table(self, context_key: str | None, encodings: tuple[Encoding, ...] = ()) -> BlockTable:
        return BlockTable.new(self.pool, self.fingerprint, context_key, encodings)

    def room(self, table: BlockTable) -> int:
        return len(table.pages) * self.page_size

    def horizon(self, table: BlockTable) -> int:
        return len(table.pages) * self.page_size

    def need(self, table: BlockTable, tokens: int, match: Match | None = None) -> Need:
        shared = sum(map(self.pool.device.holders.__contains__, match.pages)) if match else 0
        return (max(-(-tokens // self.page_size) - len(table.pages) - shared, 0),)

    def fits(self, need: Need, reserve: float = 0) -> bool:
        return sum(need) + int(reserve * self.pool.device.stop) <= self.pool.available

    def waiters_help(self, need: Need) -> bool:
        return not self.fits(need)

    def allocate(self, table: BlockTable, tokens: int, match: Match | None = None) -> tuple["FullCache", BlockTable]:
        pool, pages = self._adopt(match) if match else (self.pool, [])
        while (len(table.pages) + len(pages)) * self.page_size < tokens:
            pool, page = pool.take()
            pages.append(page)
        if match:
            table = table._replace(written=match.tokens, keys=table.keys + match.keys)
        return self._replace(pool=pool), table._replace(pages=frozen_ints(table.pages, pages))

    def match(self, table: BlockTable, tokens: Tokens, usable: int | None = None) -> Match:
        size, start, usable = self.page_size, table.written, len(tokens) - 1 if usable is None else usable
        if not table.keys or start != self.room(table):
            return Match(start)
        prefixes, pages, keys = self.pool.prefixes, [], [table.keys[-1]]
        while True:
            address = address_of(keys[-1], tokens[start : start + size])
            if start + size > usable or (page := prefixes.pages.get(address)) is None:
                break
            pages.append(page)
            keys.append(key_of(address))
            start += size
        partial, extra = prefixes.closest_child(keys[-1], tokens[start : min(start + size, usable)])
        worth_waiting = start + size <= len(tokens) and start + extra < usable
        source = self._hit_source(pages if partial is None else [*pages, partial], table.context_key)
        return Match(start + extra, source, tuple(pages), tuple(keys[1:]), partial, (address,) * worth_waiting)

    def seen(self, table: BlockTable, tokens: Tokens, usable: int) -> int:
        return self.match(table, tokens, usable).tokens

    def expect(self, table: BlockTable, tokens: Tokens, usable: int | None = None) -> Match:
        """Pages arrive whole, so one that matches in part would be overwritten, and spoilt if the link then broke."""
        match = self.match(table, tokens, usable)
        source = self._hit_source(list(match.pages), table.context_key)
        return match._replace(tokens=match.tokens // self.page_size * self.page_size, source=source, partial=None)

    def receive(self, table: BlockTable, tokens: Tokens, theirs: Windows) -> tuple["FullCache", BlockTable]:
        return self.publish(table, tokens, len(tokens), tail=True)

    def coming(self, table: BlockTable, tokens: Tokens) -> tuple[bytes, ...]:
        return table.next_page(tokens, self.page_size)

    def publish(self, table: BlockTable, tokens: Tokens, written: int, tail: bool) -> tuple["FullCache", BlockTable]:
        pool, index = self.pool, len(table.keys) - 1
        table, addresses = table.extended(tokens, written, self.page_size)
        for address in addresses:
            pool, index = pool.publish(address, table.pages.item(index), index), index + 1
        if tail and table.keys and written % self.page_size:
            last = written // self.page_size
            pool = pool.publish(table.address(tokens[:written], last, self.page_size), int(table.pages[last]), last)
        return self if pool is self.pool else self._replace(pool=pool), table

    def retract(self, table: BlockTable, tokens: Tokens, trusted: int) -> tuple["FullCache", BlockTable]:
        pool, count = self.pool, min(trusted, table.written) // self.page_size
        for page in table.pages[count:].tolist():
            pool = pool.forget(page)
        table = table._replace(written=count * self.page_size, keys=table.keys[: count + 1])
        return self._replace(pool=pool), table

    def shrink(self, table: BlockTable, tokens: Tokens, wanted: Need) -> tuple["FullCache", BlockTable]:
        pool, count = self.pool, len(table.pages)
        while count and pool.available < sum(wanted):
            count -= 1
            page = table.pages.item(count)
            if table.keys and count * self.page_size < table.written:
                # Again, since the index may have named a twin that is gone. Tails go first, so they age first.
                pool = pool.publish(table.address(tokens[: table.written], count, self.page_size), page, count)
            pool = pool.release(page)
        written = min(table.written, count * self.page_size)
        table = table._replace(pages=table.pages[:count], written=written, keys=table.keys[: count + 1])
        return self._replace(pool=pool), table

    def release(self, table: BlockTable, tokens: Tokens) -> tuple["FullCache", BlockTable]:
        cache, size = self, self.page_size
        if table.context_key is not None and table.written:
            indices = range(-(-table.written // size))
            addresses = tuple(table.address(tokens[: table.written], index, size) for index in indices)
            cache = self._replace(pool=self.pool.keep_conversation(table.context_key, addresses))
        return cache.shrink(table, tokens, wanted=(self.pool.device.stop + 1,))

    def keeps(self, context_key: str) -> bool:
        return context_key in self.pool.conversations.latest

    def release_conversation(self, context_key: str | None = None) -> "FullCache":
        return self._replace(pool=self.pool.release_conversation(context_key))

    def offload(self) -> "FullCache":
        return self._replace(pool=self.pool.evict_down_to(0))

    def clear(self) -> "FullCache":
        return self._replace(pool=self.pool.forget_all())

    def drain_moves(self) -> tuple["FullCache", tuple[Move, ...]]:
        return (self._replace(pool=self.pool.moved()), self.pool.moves(0)) if self.pool.sources else (self, ())

    def _hit_source(self, pages: list[int], context_key: str | None) -> str | None:
        if not pages:
            return None
        if any(map(self.pool.on_host, pages)):
            return "host"
        return "conversation" if self.pool.keeps(context_key, self.pool.prefixes.addresses[pages[0]]) else "device"

    def _adopt(self, match: Match) -> tuple[PagePool, list[int]]:
        """Holds the match's device pages, brings back its host pages, and copies its partly shared page."""
        pool, found, copied = self.pool, list(match.pages), match.partial
        if copied is not None and copied not in pool.device.holders:
            if len(tokens_at(pool.prefixes.addresses[copied])) == match.tokens % self.page_size:
                # The request goes on where an idle partial page ends, so it can append in place.
                found, copied = [*found, copied], None
            else:
                pool = pool.reuse(copied)
        pool, pages = pool.adopt(found)
        if copied is not None:
            pool, page = pool.take(self.pool.source_of(copied))
            pages.append(page)
        return pool, pages
