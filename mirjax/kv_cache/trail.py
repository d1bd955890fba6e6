"""Stands in for the full layers of a model that has none: it remembers which prefixes were computed, and no K or V.

That tells how far a prompt matches, and so where to look for a checkpoint, to replay to, or to leave one.
"""

from typing import NamedTuple

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.interface import Need
from mirjax.kv_cache.pool import Move, PagePool
from mirjax.kv_cache.pools import MOST_POSITIONS
from mirjax.kv_cache.table import BlockTable, Match, Windows
from mirjax.persistent import record
from mirjax.types.encoding import Encoding
from mirjax.types.request import Tokens

_REMEMBERED_PAGES = 16384


@record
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

    @property
    def rewinds(self) -> bool:
        return True

    def new_table(self, context_key: str | None, encodings: tuple[Encoding, ...] = ()) -> BlockTable:
        return BlockTable.new(self.names, self.fingerprint, context_key, encodings)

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
        """A match's one page is the name that it ends at."""
        if match is None or not match.keys:
            return self, table
        table = table._replace(written=match.tokens, keys=table.keys + match.keys)
        return self._replace(names=self.names.reuse(*match.pages)), table

    def match(self, table: BlockTable, tokens: Tokens, usable: int | None = None) -> Match:
        whole, addresses = table.extended(tokens, len(tokens) - 1 if usable is None else usable, self.page_size)
        for count in range(len(addresses), 0, -1):
            if (name := self.names.prefixes.pages.get(addresses[count - 1])) is not None:
                source = "conversation" if self.names.keeps(table.context_key, addresses[0]) else "device"
                keys = whole.keys[len(table.keys) : len(table.keys) + count]
                end = (len(table.keys) - 1 + count) * self.page_size
                return Match(end, source, (name,), keys, awaits=tuple(addresses[count : count + 1]))
        return Match(table.written, awaits=tuple(addresses[:1]))

    def seen(self, table: BlockTable, tokens: Tokens, usable: int) -> int:
        return self.match(table, tokens, usable).tokens

    def expect(self, table: BlockTable, tokens: Tokens, usable: int | None = None) -> Match:
        return self.match(table, tokens, usable)

    def receive(self, table: BlockTable, tokens: Tokens, theirs: Windows) -> tuple["Trail", BlockTable]:
        return self.publish(table, tokens, len(tokens), tail=True)

    def coming(self, table: BlockTable, tokens: Tokens) -> tuple[bytes, ...]:
        return table.next_page(tokens, self.page_size)

    def publish(self, table: BlockTable, tokens: Tokens, written: int, tail: bool) -> tuple["Trail", BlockTable]:
        names, (table, addresses) = self.names, table.extended(tokens, written, self.page_size)
        for depth, address in enumerate(addresses, len(table.keys) - 1 - len(addresses)):
            names, name = names.take()
            names = names.publish(address, name, depth).release(name)
        return self._replace(names=names), table

    def retract(self, table: BlockTable, tokens: Tokens, trusted: int) -> tuple["Trail", BlockTable]:
        """A name holds no values, and each was committed as finite."""
        return self, table

    def shrink(self, table: BlockTable, tokens: Tokens, wanted: Need) -> tuple["Trail", BlockTable]:
        if table.context_key is None or len(table.keys) < 2:
            return self, table
        addresses = tuple(table.address(tokens, index, self.page_size) for index in range(len(table.keys) - 1))
        return self._replace(names=self.names.keep_conversation(table.context_key, addresses)), table

    def release(self, table: BlockTable, tokens: Tokens) -> tuple["Trail", BlockTable]:
        """A preempted request still knows how far it came, so it can replay to there."""
        return self.shrink(table, tokens, ())

    def keeps(self, context_key: str) -> bool:
        return context_key in self.names.conversations.latest

    def release_conversation(self, context_key: str | None = None) -> "Trail":
        return self._replace(names=self.names.release_conversation(context_key))

    def offload(self) -> "Trail":
        return self

    def clear(self) -> "Trail":
        return self._replace(names=self.names.forget_all())

    def drain_moves(self) -> tuple["Trail", tuple[Move, ...]]:
        return self, ()
