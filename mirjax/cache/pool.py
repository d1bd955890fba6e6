"""The page pool: reference counts, what each cached page holds, eviction and the host tier.

Device pages are numbered from 0 and host pages follow them. Contents live in one place at a time. Moving them
is only recorded here; the next plan carries the moves to the runtime, which reads every source before it writes
any target. So a page may be evicted, reused and copied from within one plan, and none needs pinning.
"""

from __future__ import annotations

from typing import NamedTuple

from rpds import HashTrieMap

from mirjax.cache.conversations import Conversations
from mirjax.cache.index import PrefixIndex
from mirjax.cache.tier import Age, Tier


class Move(NamedTuple):
    """Copy a page's contents."""

    source: int
    target: int


class PagePool(NamedTuple):
    """Every idle page is in the index. A held page is in it once it is published, unless it has a twin there."""

    device: Tier
    host: Tier
    max_cached: int
    prefixes: PrefixIndex = PrefixIndex()
    conversations: Conversations = Conversations()
    sources: HashTrieMap[int, int] = HashTrieMap()
    clock: int = 0

    @staticmethod
    def empty(device_pages: int, host_pages: int = 0, max_cached: int | None = None) -> PagePool:
        limit = device_pages if max_cached is None else max_cached
        return PagePool(Tier.empty(0, device_pages), Tier.empty(device_pages, host_pages), limit)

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

    def hold(self, page: int) -> PagePool:
        return self._replace(device=self.device.hold(page))

    def release(self, page: int) -> PagePool:
        """After its last holder, a published page becomes the most recently used, and any other is free."""
        pool = self._replace(device=self.device.release(page, self._age(page, self.clock)), clock=self.clock + 1)
        return pool.evict_down_to(self.max_cached)

    def touch(self, page: int) -> PagePool:
        """Counts as a use of a published page."""
        return self._set_age(page, self._age(page, self.clock))._replace(clock=self.clock + 1)

    def publish(self, address: bytes, page: int) -> PagePool:
        """Lists a held page. Of two with equal contents, the index names one that is held: it cannot be evicted."""
        twin = self.prefixes.pages.get(address)
        if twin is not None and twin in self.device.holders:
            return self
        pool = self if twin is None else self.forget(twin)
        return pool._replace(prefixes=pool.prefixes.add(address, page))

    def forget(self, page: int) -> PagePool:
        """Takes a page that is held or idle out of the index, which frees it if it is idle."""
        return self._set_age(page, None)._replace(prefixes=self.prefixes.discard(page))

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

    def set_conversation(self, context_key: str, addresses: tuple[bytes, ...]) -> PagePool:
        """Makes these held pages the ones that a conversation keeps. With none, it is released."""
        before = self.conversations
        after = before.keep(context_key, addresses) if addresses else before.release(context_key)
        pool = self._replace(conversations=after)
        for address in before.addresses(context_key):
            page = pool.prefixes.pages.get(address)
            if page is not None and page not in pool.device.holders:
                _, last_used = (pool.host if pool.on_host(page) else pool.device).ages[page]
                pool = pool._set_age(page, pool._age(page, last_used))
        return pool

    def drain_moves(self) -> tuple[PagePool, tuple[Move, ...]]:
        if not self.sources:
            return self, ()
        moves = sorted(Move(source, target) for target, source in self.sources.items())
        return self._replace(sources=HashTrieMap()), tuple(moves)

    def _evict(self) -> PagePool:
        """Frees the device page that is first in line. Its contents go to the host unless all there are dearer."""
        age, page = self.device.idle.first()
        pool = self.forget(page)
        if not pool.host.free and pool.host.idle and pool.host.idle.first()[0] < age:
            pool = pool.forget(pool.host.idle.first()[1])
        if not pool.host.free:
            return pool
        host, target = pool.host.take()
        return pool._replace(
            host=host.release(target, age),
            prefixes=pool.prefixes.add(self.prefixes.addresses[page], target),
            sources=pool._recorded(self.source_of(page), target),
        )

    def _recorded(self, source: int | None, target: int) -> HashTrieMap[int, int]:
        return (
            self.sources.discard(target) if source is None or source == target else self.sources.insert(target, source)
        )

    def _age(self, page: int, last_used: int) -> Age | None:
        address = self.prefixes.addresses.get(page)
        return None if address is None else (address in self.conversations.keepers, last_used)

    def _set_age(self, page: int, age: Age | None) -> PagePool:
        if self.on_host(page):
            return self._replace(host=self.host.set_age(page, age))
        return self._replace(device=self.device.set_age(page, age))
