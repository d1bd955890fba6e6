"""Prefix matching for a model with no full-attention layers."""

from collections.abc import Sequence

from mirjax.kv_cache.block_table import BlockTable, Match, Windows
from mirjax.kv_cache.managers.base import CacheConfig, Lookup, Manager
from mirjax.kv_cache.page_pool import PagePool, PoolState
from mirjax.types.request import Tokens

REMEMBERED_PAGES = 16384


class PrefixHashIndex(Manager):
    """Takes the place of `FullAttentionManager`. It remembers which prefixes were computed, and holds no K or V.

    That tells how far a prompt matches, and so where to look for a checkpoint, to replay to, or to leave one. Its
    pages are only numbers, and are never held. A key stands for its whole prefix, so one hit is enough.
    """

    def __init__(self, config: CacheConfig, state: PoolState) -> None:
        self.pool, self.page_size = PagePool(state, config), config.page_size
        self.pools = (self.pool,)

    def match(self, lookup: Lookup, match: Match) -> Match:
        table = lookup.table
        addresses, keys = table.hash_pages(lookup.tokens, lookup.usable, self.page_size)
        for count in range(len(addresses), 0, -1):
            if (page := self.pool.find(addresses[count - 1])) is not None:
                return Match.of(
                    (len(table.keys) - 1 + count) * self.page_size,
                    source="conversation"
                    if self.pool.starts_conversation(table.context_key, addresses[0])
                    else "device",
                    pages=(page,),
                    keys=tuple(keys[:count]),
                    awaits=tuple(addresses[count : count + 1]),
                )
        return Match.of(table.num_computed_tokens, awaits=tuple(addresses[:1]))

    def need(self, tables: Sequence[BlockTable], tokens: Sequence[int], match: Match | None) -> tuple[int, ...]:
        return (0,)

    def fits(self, need: tuple[int, ...], reserve: float) -> bool:
        return True

    def adopt(self, table: BlockTable, match: Match) -> BlockTable:
        if match.pages:
            self.pool.reuse(*match.pages)
        return table

    def cache(self, table: BlockTable, tokens: Tokens, computed: range, tail: bool) -> BlockTable:
        addresses, keys = table.hash_pages(tokens, computed.stop, self.page_size)
        for depth, address in enumerate(addresses, len(table.keys) - 1):
            page = self.pool.take(1)
            self.pool.cache([address], page, depth)
            self.pool.release(page)
        return table._replace(keys=(*table.keys, *keys))

    def retract(self, table: BlockTable, tokens: Tokens, trusted: int) -> BlockTable:
        """A hash holds no values, so there is nothing to take back."""
        return table._replace(num_computed_tokens=max(table.num_computed_tokens, table.read_only), read_only=0)

    def release(self, table: BlockTable, tokens: Tokens, until: int | None) -> BlockTable:
        """A preempted request still knows how far it came, so it can replay to there."""
        if table.context_key is not None and len(table.keys) > 1:
            addresses = tuple(table.address(tokens, index, self.page_size) for index in range(len(table.keys) - 1))
            self.pool.keep_conversation(table.context_key, addresses)
        return table._replace(num_computed_tokens=max(table.num_computed_tokens, table.read_only), read_only=0)

    def coming(self, table: BlockTable, tokens: Tokens) -> tuple[bytes, ...]:
        return (table.address(tokens, len(table.keys) - 1, self.page_size),) if table.keys else ()

    def seen(self, lookup: Lookup) -> int:
        return self.match(lookup, Match.of(0)).tokens

    def receive(self, table: BlockTable, tokens: Tokens, theirs: Windows) -> BlockTable:
        return self.cache(table, tokens, range(len(tokens)), tail=True)
