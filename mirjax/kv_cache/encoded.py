"""The cache kind for what an encoder gives: an image's features, or the cross K and V of a source.

A request holds an encoding's pages from its admission until no position is left that reads them. They go by the
encoding's digest, not by a prefix, so they serve any prompt that has the same image or source.
"""

import dataclasses
from typing import Self

import jax

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.interface import Cache, Need
from mirjax.kv_cache.layered import Layered
from mirjax.kv_cache.pool import PagePool
from mirjax.kv_cache.pools import PoolSpec
from mirjax.kv_cache.table import BlockTable, Encoded, Match, Windows
from mirjax.types.encoding import Encoding
from mirjax.types.request import Tokens, frozen_ints


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EncodedCache(Layered):
    """A `Cache`. The encoder runs with the first span that reads its outputs, whose commit publishes them."""

    @staticmethod
    def empty(config: ResolvedConfig, spec: PoolSpec, base: Cache) -> "EncodedCache":
        return EncodedCache(base, PagePool.empty(config, spec.pages), config.page_size)

    @property
    def rewinds(self) -> bool:
        return self.base.rewinds

    def horizon(self, table: BlockTable) -> int:
        return self.base.horizon(table)

    def need(self, table: BlockTable, tokens: int, match: Match | None = None) -> Need:
        pages, held = 0, self.pool.device.holders
        for encoding, found in self._wanted(table, match):
            pages += self._count(encoding) - sum(page in held for page in found)
        return *self.base.need(table, tokens, match), pages

    def allocate(self, table: BlockTable, tokens: int, match: Match | None = None) -> tuple[Self, BlockTable]:
        wanted, encoded = self._wanted(table, match), []
        # Claim all that is cached before taking any page, since taking one may evict.
        pool, _ = self.pool.adopt([page for _, found in wanted for page in found])
        for encoding, found in wanted:
            pages = list(found)
            while len(pages) < self._count(encoding):
                pool, page = pool.take()
                pages.append(page)
            encoded.append(Encoded(encoding, frozen_ints(pages), ready=bool(found)))
        base, table = self.base.allocate(table, tokens, match)
        return self._with(base, pool), table._replace(encoded=(*table.encoded, *encoded))

    def match(self, table: BlockTable, tokens: Tokens, usable: int | None = None) -> Match:
        return self._with_missing(table, self.base.match(table, tokens, usable))

    def seen(self, table: BlockTable, tokens: Tokens, usable: int) -> int:
        sources = (each.length for each, found in self._wanted(table, Match(0)) if found and each.start is None)
        return self.base.seen(table, tokens, usable) + sum(sources)

    def expect(self, table: BlockTable, tokens: Tokens, usable: int | None = None) -> Match:
        return self._with_missing(table, self.base.expect(table, tokens, usable))

    def receive(self, table: BlockTable, tokens: Tokens, theirs: Windows) -> tuple[Self, BlockTable]:
        """Only what later positions read was sent."""
        pool, kept = self.pool, []
        for each in table.encoded:
            if each.encoding.readers.stop > len(tokens):
                pool = pool if each.ready else self._list(pool, table, each)
                kept.append(each._replace(ready=True))
            else:
                pool = _release(pool, each)
        base, table = self.base.receive(table, tokens, theirs)
        return self._with(base, pool), table._replace(encoded=tuple(kept))

    def coming(self, table: BlockTable, tokens: Tokens) -> tuple[bytes, ...]:
        own = (a for each in table.encoded if not each.ready for a in self._addresses(table, each.encoding)[:1])
        return *self.base.coming(table, tokens), *own

    def publish(self, table: BlockTable, tokens: Tokens, written: int, tail: bool) -> tuple[Self, BlockTable]:
        pool, before, kept = self.pool, table.written, []
        base, table = self.base.publish(table, tokens, written, tail)
        for each in table.encoded:
            if not each.ready and each.encoding.is_read(before, written):
                pool, each = self._list(pool, table, each), each._replace(ready=True)
            if each.encoding.readers.stop > table.written:
                kept.append(each)
            else:
                pool = _release(pool, each)
        return self._with(base, pool), table._replace(encoded=tuple(kept)) if table.encoded else table

    def retract(self, table: BlockTable, tokens: Tokens, trusted: int) -> tuple[Self, BlockTable]:
        suspects = (each for each in table.encodings if each.is_read(trusted, len(tokens)))
        pool = self.pool.forget_addresses(address for each in suspects for address in self._addresses(table, each))
        base, table = self.base.retract(table, tokens, trusted)
        return self._with(base, pool), table

    def _leave(self, table: BlockTable) -> tuple[PagePool, BlockTable]:
        pool = self.pool
        for each in table.encoded:
            pool = _release(pool, each)
        return pool, table._replace(encoded=())

    def _list(self, pool: PagePool, table: BlockTable, encoded: Encoded) -> PagePool:
        for index, address in enumerate(self._addresses(table, encoded.encoding)):
            pool = pool.publish(address, int(encoded.pages[index]), index)
        return pool

    def _with_missing(self, table: BlockTable, match: Match) -> Match:
        missing = [encoding for encoding, found in self._wanted(table, match) if not found]
        awaits = (address for each in missing for address in self._addresses(table, each)[:1])
        return match._replace(awaits=(*match.awaits, *awaits), encodes=bool(missing))

    def _wanted(self, table: BlockTable, match: Match | None) -> list[tuple[Encoding, tuple[int, ...]]]:
        """The encodings that admission with this match would hold, each with its pages if all of them are cached."""
        wanted, listed = [], self.pool.prefixes.pages
        for each in table.encodings:
            if match is not None and each.readers.stop > match.position:
                pages = [page for address in self._addresses(table, each) if (page := listed.get(address)) is not None]
                wanted.append((each, tuple(pages) if len(pages) == self._count(each) else ()))
        return wanted

    def _count(self, encoding: Encoding) -> int:
        return -(-encoding.length // self.page_size)

    def _addresses(self, table: BlockTable, encoding: Encoding) -> list[bytes]:
        """Under the table's root, so that the rules for sharing prefixes hold here too."""
        indices = range(self._count(encoding)) if table.keys else ()
        return [table.keys[0] + encoding.digest + index.to_bytes(4) for index in indices]


def _release(pool: PagePool, encoded: Encoded) -> PagePool:
    for page in encoded.pages.tolist():
        pool = pool.release(page)
    return pool
