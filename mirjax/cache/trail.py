"""Stands in for the full layers of a model that has none: it remembers which prefixes were computed, and no K or V.

That tells how far a prompt matches, and so where to look for a checkpoint, to replay to, or to leave one.
"""

from typing import NamedTuple

from mirjax.cache.index import address_of, key_of
from mirjax.cache.interface import Need
from mirjax.cache.pool import Move, PagePool
from mirjax.cache.table import BlockTable, Match
from mirjax.config import ResolvedConfig
from mirjax.pools import MOST_POSITIONS
from mirjax.request import Tokens

_REMEMBERED_PAGES = 16384


class Trail(NamedTuple):
    """A `Cache` whose pages are only names, always idle. A key stands for its whole prefix, so one hit is enough."""

    names: PagePool
    page_size: int
    fingerprint: bytes

    @staticmethod
    def empty(config: ResolvedConfig, fingerprint: bytes) -> "Trail":
        return Trail(PagePool.empty(config, _REMEMBERED_PAGES), config.page_size, fingerprint)

    @property
    def pools(self) -> tuple[PagePool, ...]:
        return ()

    @property
    def max_tokens(self) -> int:
        return MOST_POSITIONS

    def new_table(self, context_key: str | None) -> BlockTable:
        return BlockTable.new(self.names, self.fingerprint, context_key)

    def room(self, table: BlockTable) -> int:
        return MOST_POSITIONS

    def horizon(self, table: BlockTable) -> int:
        return MOST_POSITIONS

    def need(self, table: BlockTable, tokens: int, match: Match | None = None) -> Need:
        return (0,)

    def fits(self, need: Need, reserve: float = 0) -> bool:
        return True

    def waiters_help(self, need: Need) -> bool:
        return False

    def allocate(self, table: BlockTable, tokens: int, match: Match | None = None) -> tuple["Trail", BlockTable]:
        if match is None or not match.keys:
            return self, table
        table = table._replace(written=match.tokens, keys=table.keys + match.keys)
        return self._replace(names=self.names.touch(match.pages[0])), table

    def match(self, table: BlockTable, tokens: Tokens) -> Match:
        if not table.keys:
            return Match(table.written)
        size, first, found = self.page_size, len(table.keys) - 1, 0
        addresses, keys = list[bytes](), [table.keys[-1]]
        for start in range(first * size, len(tokens) - size, size):
            addresses.append(address_of(keys[-1], tokens[start : start + size]))
            keys.append(key_of(addresses[-1]))
            found = len(addresses) if self.names.prefixes.pages.get(addresses[-1]) is not None else found
        awaits = tuple(addresses[found : found + 1])
        if not found:
            return Match(table.written, awaits=awaits)
        source = "conversation" if self.names.keeps(table.context_key, addresses[0]) else "device"
        name = self.names.prefixes.pages.get(addresses[found - 1]) or 0
        return Match((first + found) * size, source, (name,), tuple(keys[1 : found + 1]), awaits=awaits)

    def coming(self, table: BlockTable, tokens: Tokens) -> tuple[bytes, ...]:
        return table.next_page(tokens, self.page_size)

    def publish(self, table: BlockTable, tokens: Tokens, written: int, tail: bool) -> tuple["Trail", BlockTable]:
        names = self.names
        while 0 < len(table.keys) <= written // self.page_size:
            (address,) = table.next_page(tokens, self.page_size)
            names, name = names.take()
            names = names.publish(address, name).release(name)
            table = table._replace(keys=(*table.keys, key_of(address)))
        return self._replace(names=names), table._replace(written=written)

    def retract(self, table: BlockTable, tokens: Tokens, trusted: int) -> tuple["Trail", BlockTable]:
        """A name holds no values, and each was committed as finite."""
        return self, table

    def shrink(self, table: BlockTable, tokens: Tokens, wanted: Need) -> tuple["Trail", BlockTable]:
        if table.context_key is None or len(table.keys) < 2:
            return self, table
        addresses = tuple(table.address(tokens, index, self.page_size) for index in range(len(table.keys) - 1))
        return self._replace(names=self.names.keep_conversation(table.context_key, addresses)), table

    def release(self, table: BlockTable, tokens: Tokens) -> tuple["Trail", BlockTable]:
        return self.shrink(table, tokens, ())[0], table._replace(written=0, keys=table.keys[:1])

    def release_conversation(self, context_key: str | None = None) -> "Trail":
        return self._replace(names=self.names.release_conversation(context_key))

    def offload(self) -> "Trail":
        return self

    def clear(self) -> "Trail":
        return self._replace(names=self.names.forget_all())

    def drain_moves(self) -> tuple["Trail", tuple[Move, ...]]:
        return self, ()
