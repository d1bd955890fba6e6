"""The page pool: reference counts, what each cached page holds, eviction and the host tier.

Device pages are numbered from 0 and host pages follow them. Contents live in one place at a time. Moving them
is only recorded here; the next plan carries the moves to the runtime, which reads every source before it writes
any target. So a page may be evicted, reused and copied from within one plan, and none needs pinning.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from rpds import HashTrieMap

from mirjax.config import EngineConfig
from mirjax.kv_cache.conversations import Conversations
from mirjax.kv_cache.eviction import Ranking
from mirjax.kv_cache.index import PrefixIndex
from mirjax.kv_cache.tier import Age, Tier
from mirjax.persistent import record

_LONG_AGO = 2**60


class Move(NamedTuple):
    """Copy a page's contents, within one of the config's `pools`."""

    source: int
    target: int
    pool: int = 0


@record
class PagePool(NamedTuple):
    """Every idle page is in the index. A held page is in it once it is published, unless it has a twin there."""

    device: Tier
    host: Tier
    max_cached: int
    shared: bool
    max_conversations: int
    prefixes: PrefixIndex = PrefixIndex()
    conversations: Conversations = Conversations()
    sources: HashTrieMap[int, int] = HashTrieMap()
    clock: int = 0
    ranking: Ranking | None = None

    @staticmethod
    def empty(config: EngineConfig, pages: int, host_pages: int = 0, max_cached: int | None = None) -> PagePool:
        tiers, limit = (
            (Tier.empty(0, pages), Tier.empty(pages, host_pages)),
            pages if max_cached is None else max_cached,
        )
        conversations = config.max_conversations if config.enable_conversations else 0
        return PagePool(*tiers, limit, config.enable_prefix_caching, conversations, ranking=Ranking.of(config))

    @property
    def available(self) -> int:
        """Device pages that no request holds."""
        return self.device.stop - len(self.device.holders)

    def on_host(self, page: int) -> bool:
        return page >= self.host.start

    def source_of(self, page: int) -> int:
        """Where the page's contents are until the recorded moves have run."""
        return self.sources.get(page, page)

    def take(self, source: int | None = None) -> tuple[PagePool, int]:
        """A device page of the caller's own, filled from `source`, which `source_of` gave, if there is one."""
        pool = self if self.device.free else self._evict()
        device, page = pool.device.take()
        return pool._replace(device=device, sources=pool._recorded(source, page)), page

    def adopt(self, found: list[int]) -> tuple[PagePool, list[int]]:
        """Holds these cached pages, and brings back those that are on the host."""
        pool, pages = self, []
        # Claim all before taking any page, since taking one may evict.
        for page in found:
            pool = pool.forget(page) if self.on_host(page) else pool._replace(device=pool.device.hold(page))
        for page in found:
            if self.on_host(page):
                pool, target = pool.take(self.source_of(page))
                pool, page = pool._relisted(self, page, target), target
            pages.append(page)
        return pool._reused(pages), pages

    def release(self, page: int) -> PagePool:
        """After its last holder, a published page becomes the most recently used, and any other is free."""
        pool = self._replace(device=self.device.release(page, self._age(page, self.clock)), clock=self.clock + 1)
        return pool.evict_down_to(self.max_cached)

    def reuse(self, page: int) -> PagePool:
        """A request starts from a published page without holding it."""
        return self._reused([page]).touch(page)

    def touch(self, page: int) -> PagePool:
        """Makes a published page the most recently used."""
        return self._set_age(page, self._age(page, self.clock))._replace(clock=self.clock + 1)

    def demote(self, page: int) -> PagePool:
        """Puts a published page in line before all that were not demoted. It is not worth a move to the host."""
        return self._set_age(page, self._age(page, self.clock - _LONG_AGO))._replace(clock=self.clock + 1)

    def publish(self, address: bytes, page: int, depth: int) -> PagePool:
        """Lists a held page. Of two with equal contents, the index names one that is held: it cannot be evicted."""
        twin = self.prefixes.pages.get(address)
        if twin is not None and twin in self.device.holders:
            return self
        pool = self if twin is None else self.forget(twin)
        if (ranking := self.ranking) is not None:
            ranking = ranking.listed(page, depth, page if twin is None and page in self.prefixes.addresses else twin)
        return pool._replace(prefixes=pool.prefixes.add(address, page), ranking=ranking)

    def forget(self, page: int) -> PagePool:
        """Takes a page that is held or idle out of the index, which frees it if it is idle."""
        return self._set_age(page, None)._replace(prefixes=self.prefixes.discard(page))

    def forget_addresses(self, addresses: Iterable[bytes]) -> PagePool:
        pool = self
        for address in addresses:
            if (page := pool.prefixes.pages.get(address)) is not None:
                pool = pool.forget(page)
        return pool

    def forget_all(self) -> PagePool:
        pool = self._replace(conversations=Conversations())
        for page in self.prefixes.pages.values():
            pool = pool.forget(page)
        return pool

    def evict_down_to(self, cached: int) -> PagePool:
        pool = self
        while len(pool.device.idle) > cached:
            pool = pool._evict()
        return pool

    def keeps(self, context_key: str | None, address: bytes) -> bool:
        """Whether the conversation's pages start with this one."""
        return context_key is not None and address in self.conversations.addresses(context_key)[:1]

    def keep_conversation(self, context_key: str, addresses: tuple[bytes, ...]) -> PagePool:
        """Makes these the conversation's pages. If nothing is shared, those that it drops are of no use to anyone."""
        before = self.conversations
        after = before.keep(context_key, addresses) if addresses else before.release(context_key)
        pool = self._replace(conversations=after)
        for address in (*before.addresses(context_key), *addresses):
            page = pool.prefixes.pages.get(address)
            if page is not None and page not in pool.device.holders:
                age = (pool.host if pool.on_host(page) else pool.device).ages[page]
                pool = pool._set_age(page, (address in after.keepers, *age[1:]))
        if not self.shared:
            pool = pool.forget_addresses(each for each in before.addresses(context_key) if each not in after.keepers)
        return pool.release_conversation(after.order.first()[1]) if len(after.order) > self.max_conversations else pool

    def release_conversation(self, context_key: str | None) -> PagePool:
        pool = self
        for key in self.conversations.order.values() if context_key is None else [context_key]:
            pool = pool.keep_conversation(key, ())
        return pool

    def moves(self, number: int) -> tuple[Move, ...]:
        """The recorded moves, for the pool of that number."""
        return tuple(sorted(Move(source, target, number) for target, source in self.sources.items()))

    def moved(self) -> PagePool:
        return self._replace(sources=HashTrieMap())

    def _evict(self) -> PagePool:
        """Frees the device page that is first in line. Its contents go to the host unless all there are dearer."""
        age, page = self.device.idle.first()
        pool = self.forget(page)
        if not age[0] and age[-1] < 0:  # It was demoted.
            return pool
        if not pool.host.free and pool.host.idle and pool.host.idle.first()[0] < age:
            pool = pool.forget(pool.host.idle.first()[1])
        if not pool.host.free:
            return pool
        host, target = pool.host.take()
        pool = pool._replace(host=host.release(target, age), sources=pool._recorded(self.source_of(page), target))
        return pool._relisted(self, page, target)

    def _relisted(self, before: PagePool, page: int, target: int) -> PagePool:
        """Lists `target` as `page` was listed `before` its contents left for the other tier."""
        ranking = self.ranking and before.ranking and self.ranking.put(target, before.ranking.facts[page])
        return self._replace(prefixes=self.prefixes.add(before.prefixes.addresses[page], target), ranking=ranking)

    def _reused(self, pages: list[int]) -> PagePool:
        if self.ranking is None:
            return self
        return self._replace(ranking=functools.reduce(Ranking.reused, pages, self.ranking))

    def _recorded(self, source: int | None, target: int) -> HashTrieMap[int, int]:
        if source is not None and source != target:
            return self.sources.insert(target, source)
        return self.sources.remove(target) if target in self.sources else self.sources

    def _age(self, page: int, last_used: int) -> Age | None:
        address = self.prefixes.addresses.get(page)
        if address is None:
            return None
        kept = address in self.conversations.keepers
        if self.ranking is None:
            return kept, last_used
        return kept, -math.inf if last_used < 0 else self.ranking.rank(page, last_used), last_used

    def _set_age(self, page: int, age: Age | None) -> PagePool:
        if self.on_host(page):
            return self._replace(host=self.host.set_age(page, age))
        return self._replace(device=self.device.set_age(page, age))
