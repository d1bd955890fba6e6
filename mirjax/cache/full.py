"""The full cache kind: K and V for every token, reusable up to any token."""

from typing import NamedTuple

from mirjax.cache.index import address_of, key_of, tokens_at
from mirjax.cache.pool import Move, PagePool
from mirjax.cache.table import BlockTable, Match
from mirjax.config import ResolvedConfig
from mirjax.request import Tokens, frozen_ints


class FullCache(NamedTuple):
    """Block tables over one pool. Its methods are the scheduler's whole view of memory, and all are pure.

    A request writes only to pages that it alone holds, and only past what is published of them.
    """

    pool: PagePool
    page_size: int
    fingerprint: bytes
    shared: bool
    max_conversations: int

    @staticmethod
    def empty(config: ResolvedConfig, fingerprint: bytes) -> "FullCache":
        pool = PagePool.empty(config.num_pages, config.host_pages, config.max_cached_pages)
        conversations = config.max_conversations if config.enable_conversations else 0
        return FullCache(pool, config.page_size, fingerprint, config.enable_prefix_caching, conversations)

    @property
    def available(self) -> int:
        """Pages that can be allocated now."""
        return self.pool.available

    @property
    def max_tokens(self) -> int:
        """The most positions that one request can hold, alone."""
        return self.pool.device.stop * self.page_size

    def new_table(self, context_key: str | None) -> BlockTable:
        """With the shared cache off, each conversation has a root of its own, and other requests have none."""
        context_key = context_key if self.max_conversations else None
        if not self.shared and context_key is None:
            return BlockTable()
        salt = "" if self.shared else f"conversation {context_key!a}"
        return BlockTable(keys=(key_of(self.fingerprint + salt.encode()),), context_key=context_key)

    def room(self, table: BlockTable) -> int:
        """The positions that the table has slots for."""
        return len(table.pages) * self.page_size

    def need(self, table: BlockTable, tokens: int, match: Match | None = None) -> int:
        """How many available pages `allocate` would use up."""
        held = self.pool.device.holders
        shared = sum(page in held for page in match.pages) if match else 0
        return max(-(-tokens // self.page_size) - len(table.pages) - shared, 0)

    def allocate(self, table: BlockTable, tokens: int, match: Match | None = None) -> tuple["FullCache", BlockTable]:
        """Extends the table by `match`, then by new pages, until it has slots for `tokens` positions."""
        pool, pages = self._adopt(match) if match else (self.pool, [])
        while (len(table.pages) + len(pages)) * self.page_size < tokens:
            pool, page = pool.take()
            pages.append(page)
        if match:
            table = table._replace(written=match.tokens, keys=table.keys + match.keys)
        return self._replace(pool=pool), table._replace(pages=frozen_ints(table.pages, pages))

    def match(self, table: BlockTable, tokens: Tokens) -> Match:
        """The longest reusable prefix. It never takes in the last token, whose logits are needed."""
        size, start, usable = self.page_size, table.written, len(tokens) - 1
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
        return Match(start + extra, source, tuple(pages), tuple(keys[1:]), partial, address if worth_waiting else None)

    def next_page(self, table: BlockTable, tokens: Tokens) -> bytes | None:
        """The address of the page that the table publishes next, to compare with `Match.next_page`."""
        return self._address(table, tokens, len(table.keys) - 1) if table.keys else None

    def publish(self, table: BlockTable, tokens: Tokens, written: int, tail: bool) -> tuple["FullCache", BlockTable]:
        """Records that `written` positions are committed. Whole pages become reusable, and with `tail` the rest."""
        table, pool = BlockTable(table.pages, written, table.keys, table.context_key), self.pool
        while 0 < len(table.keys) <= written // self.page_size:
            address = self._address(table, tokens, len(table.keys) - 1)
            pool = pool.publish(address, int(table.pages[len(table.keys) - 1]))
            table = table._replace(keys=(*table.keys, key_of(address)))
        if tail and table.keys and written % self.page_size:
            last = written // self.page_size
            pool = pool.publish(self._address(table, tokens[:written], last), int(table.pages[last]))
        return self if pool is self.pool else self._replace(pool=pool), table

    def retract(self, table: BlockTable, trusted: int) -> tuple["FullCache", BlockTable]:
        """Rolls back to the last page boundary within `trusted` positions, and unpublishes all after it."""
        pool, count = self.pool, min(trusted, table.written) // self.page_size
        for page in table.pages[count:].tolist():
            pool = pool.forget(page)
        table = table._replace(written=count * self.page_size, keys=table.keys[: count + 1])
        return self._replace(pool=pool), table

    def shrink(self, table: BlockTable, tokens: Tokens, wanted: int) -> tuple["FullCache", BlockTable]:
        """Gives back pages from the tail until `wanted` are available, or the table is empty."""
        pool, count = self.pool, len(table.pages)
        while count and pool.available < wanted:
            count -= 1
            page = int(table.pages[count])
            if table.keys and count * self.page_size < table.written:
                # Again, since the index may have named a twin that is gone. Tails go first, so they age first.
                pool = pool.publish(self._address(table, tokens[: table.written], count), page)
            pool = pool.release(page)
        written = min(table.written, count * self.page_size)
        table = table._replace(pages=table.pages[:count], written=written, keys=table.keys[: count + 1])
        return self._replace(pool=pool), table

    def release(self, table: BlockTable, tokens: Tokens) -> tuple["FullCache", BlockTable]:
        """Gives back every page. What was written stays cached, and a conversation keeps it."""
        cache = self
        if table.context_key is not None and table.written:
            count = -(-table.written // self.page_size)
            addresses = tuple(self._address(table, tokens[: table.written], index) for index in range(count))
            cache = cache._keep(table.context_key, addresses)
            if len(cache.pool.conversations.order) > self.max_conversations:
                cache = cache.release_conversation(cache.pool.conversations.order.first()[1])
        return cache.shrink(table, tokens, wanted=self.pool.device.stop + 1)

    def release_conversation(self, context_key: str | None = None) -> "FullCache":
        """Ends one conversation, or all. Its pages become ordinary cached ones, or free if nothing is shared."""
        cache = self
        for key in self.pool.conversations.order.values() if context_key is None else [context_key]:
            cache = cache._keep(key, ())
        return cache

    def offload(self) -> "FullCache":
        """Evicts every cached page from the device, to the host as far as it has room."""
        return self._replace(pool=self.pool.evict_down_to(0))

    def clear(self) -> "FullCache":
        """Forgets all that is cached. Requests keep the pages that they hold."""
        return self._replace(pool=self.pool.forget_all())

    def drain_moves(self) -> tuple["FullCache", tuple[Move, ...]]:
        """The copies that must run before the next step."""
        pool, moves = self.pool.drain_moves()
        return self._replace(pool=pool), moves

    def _address(self, table: BlockTable, tokens: Tokens, index: int) -> bytes:
        return address_of(table.keys[index], tokens[index * self.page_size : (index + 1) * self.page_size])

    def _keep(self, context_key: str, addresses: tuple[bytes, ...]) -> "FullCache":
        """Replaces a conversation's pages. If nothing is shared, those that it drops are of no use to anyone."""
        before, pool = self.pool.conversations, self.pool.set_conversation(context_key, addresses)
        for address in () if self.shared else before.addresses(context_key):
            if address not in pool.conversations.keepers and (page := pool.prefixes.pages.get(address)) is not None:
                pool = pool.forget(page)
        return self._replace(pool=pool)

    def _hit_source(self, pages: list[int], context_key: str | None) -> str | None:
        if not pages:
            return None
        if any(map(self.pool.on_host, pages)):
            return "host"
        kept = () if context_key is None else self.pool.conversations.addresses(context_key)
        return "conversation" if self.pool.prefixes.addresses[pages[0]] in kept[:1] else "device"

    def _adopt(self, match: Match) -> tuple[PagePool, list[int]]:
        """Holds the match's device pages, brings back its host pages, and copies its partly shared page."""
        pool, found, copied = self.pool, list(match.pages), match.partial
        if copied is not None and copied not in pool.device.holders:
            if len(tokens_at(pool.prefixes.addresses[copied])) == match.tokens % self.page_size:
                # The request goes on where an idle partial page ends, so it can append in place.
                found, copied = [*found, copied], None
            else:
                pool = pool.touch(copied)
        # Claim all that was found before taking any page, since taking one may evict.
        for page in found:
            pool = pool.forget(page) if pool.on_host(page) else pool.hold(page)
        pages = []
        for page in found:
            if pool.on_host(page):
                address = self.pool.prefixes.addresses[page]
                pool, page = pool.take(self.pool.source_of(page))
                pool = pool.publish(address, page)
            pages.append(page)
        if copied is not None:
            pool, page = pool.take(self.pool.source_of(copied))
            pages.append(page)
        return pool, pages
