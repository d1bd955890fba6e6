"""The encoder cache: an image's features, or the cross-attention K and V of a source.

A request holds an encoding's pages from its admission until no position is left that reads them. They go by the
encoding's digest, not by a prefix, so they serve any prompt that has the same image or source.
"""

from collections.abc import Sequence

from mirjax.kv_cache.block_table import BlockTable, Encoded, Match, Windows
from mirjax.kv_cache.managers.base import CacheConfig, Lookup, Manager
from mirjax.kv_cache.page_pool import PagePool, PoolState
from mirjax.types.encoding import Encoding
from mirjax.types.request import Tokens, frozen_ints


class EncoderCacheManager(Manager):
    """The encoder runs with the first span that reads its outputs, whose commit caches them."""

    def __init__(self, config: CacheConfig, state: PoolState) -> None:
        self.pool, self.page_size = PagePool(state, config), config.page_size
        self.pools = (self.pool,)

    def match(self, lookup: Lookup, match: Match) -> Match:
        missing = [encoding for encoding, found in self._wanted(lookup.table, match) if not found]
        awaits = (address for encoding in missing for address in self._addresses(lookup.table, encoding)[:1])
        return match._replace(awaits=(*match.awaits, *awaits), encodes=bool(missing))

    def need(self, tables: Sequence[BlockTable], tokens: Sequence[int], match: Match | None) -> tuple[int, ...]:
        pages = 0
        for encoding, found in self._wanted(tables[0], match):
            pages += self._count(encoding) - sum(page in self.pool.ref_counts for page in found)
        return (pages,)

    def fits(self, need: tuple[int, ...], reserve: float) -> bool:
        return need[0] <= self.pool.available

    def adopt(self, table: BlockTable, match: Match) -> BlockTable:
        if not (wanted := self._wanted(table, match)):
            return table
        # Claim all that is cached before taking any page, since taking one may evict.
        self.pool.hold([page for _, found in wanted for page in found])
        encoded = (
            Encoded(encoding, frozen_ints(found or self.pool.take(self._count(encoding))), ready=bool(found))
            for encoding, found in wanted
        )
        return table._replace(encoded=(*table.encoded, *encoded))

    def cache(self, table: BlockTable, tokens: Tokens, computed: range, tail: bool) -> BlockTable:
        kept = []
        for encoded in table.encoded:
            if not encoded.ready and encoded.encoding.is_read(computed.start, computed.stop):
                encoded = self._list(table, encoded)
            if encoded.encoding.readers.stop > table.num_computed_tokens:
                kept.append(encoded)
            else:
                self.pool.release(encoded.pages.tolist())
        return table._replace(encoded=tuple(kept))

    def retract(self, table: BlockTable, tokens: Tokens, trusted: int) -> BlockTable:
        for encoding in table.encodings:
            if encoding.is_read(trusted, len(tokens)):
                self.pool.forget_addresses(self._addresses(table, encoding))
        return table

    def release(self, table: BlockTable, tokens: Tokens, until: int | None) -> BlockTable:
        self.pool.release([page for encoded in table.encoded for page in encoded.pages.tolist()])
        return table._replace(encoded=())

    def coming(self, table: BlockTable, tokens: Tokens) -> tuple[bytes, ...]:
        unready = (encoded.encoding for encoded in table.encoded if not encoded.ready)
        return tuple(address for encoding in unready for address in self._addresses(table, encoding)[:1])

    def seen(self, lookup: Lookup) -> int:
        wanted = self._wanted(lookup.table, Match.of(0))
        return sum(encoding.length for encoding, found in wanted if found and encoding.start is None)

    def receive(self, table: BlockTable, tokens: Tokens, theirs: Windows) -> BlockTable:
        """Only what later positions read was sent."""
        kept = []
        for encoded in table.encoded:
            if encoded.encoding.readers.stop > len(tokens):
                kept.append(encoded if encoded.ready else self._list(table, encoded))
            else:
                self.pool.release(encoded.pages.tolist())
        return table._replace(encoded=tuple(kept))

    def _list(self, table: BlockTable, encoded: Encoded) -> Encoded:
        """Caches pages that have just been filled."""
        if table.keys:
            self.pool.cache(self._addresses(table, encoded.encoding), encoded.pages.tolist(), 0)
        return encoded._replace(ready=True)

    def _wanted(self, table: BlockTable, match: Match | None) -> list[tuple[Encoding, tuple[int, ...]]]:
        """The encodings that admission with this match would hold, each with its pages if all of them are cached."""
        wanted = []
        for encoding in table.encodings:
            if match is not None and encoding.readers.stop > match.position:
                pages = [page for page in map(self.pool.find, self._addresses(table, encoding)) if page is not None]
                wanted.append((encoding, tuple(pages) if len(pages) == self._count(encoding) else ()))
        return wanted

    def _count(self, encoding: Encoding) -> int:
        return -(-encoding.length // self.page_size)

    def _addresses(self, table: BlockTable, encoding: Encoding) -> list[bytes]:
        """They start with the table's root, so that the rules for sharing prefixes hold here too."""
        if not table.keys:
            return []
        return [table.keys[0] + encoding.digest + index.to_bytes(4) for index in range(self._count(encoding))]
