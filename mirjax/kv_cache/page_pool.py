"""The page pool: reference counts, the prefix cache's index, eviction and CPU offload.

Device pages are numbered from 0, and host pages follow them. A page is free, held by requests, or evictable: cached,
with no holder. Contents live in one place at a time. The pool only records a copy as a `Move`. The next plan carries
the moves to the runtime, which reads every source before it writes any target. So a page may be evicted, reused and
copied from within one plan, and none needs pinning.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from rpds import HashTrieMap, List

from mirjax.kv_cache import eviction
from mirjax.kv_cache.conversations import Conversations
from mirjax.kv_cache.prefix_index import PrefixIndex
from mirjax.persistent import PageMap, SortedMap

# An evictable page's place in the queue: whether a conversation keeps it, its rank under any eviction order of the
# user's, and when it was last used, which no two pages share. The least is evicted first.
Age = tuple[bool, *tuple[float, ...]]
_LONG_AGO = 2**60


class PoolOptions(Protocol):
    """The fields of `EngineConfig` that every pool follows."""

    @property
    def enable_prefix_caching(self) -> bool: ...
    @property
    def enable_conversations(self) -> bool: ...
    @property
    def max_conversations(self) -> int: ...
    @property
    def eviction(self) -> Any: ...


class Move(NamedTuple):
    """Copy a page's contents, within one of the config's `pools`."""

    source: int
    target: int
    pool: int = 0


class FreeList(NamedTuple):
    """The free pages of one memory: those `returned`, latest first, and then `untouched` to `stop`."""

    untouched: int
    stop: int
    returned: List[int] = List()

    @property
    def size(self) -> int:
        return self.stop - self.untouched + len(self.returned)

    def take(self, count: int) -> tuple[FreeList, list[int]]:
        """Up to `count` pages."""
        pages: list[int] = []
        returned = self.returned
        for _ in range(min(count, len(returned))):
            pages.append(returned.first)  # type: ignore[attr-defined]
            returned = returned.drop_first()
        untouched = min(self.untouched + count - len(pages), self.stop)
        pages += range(self.untouched, untouched)
        return FreeList(untouched, self.stop, returned), pages

    def add(self, pages: Iterable[int]) -> FreeList:
        return FreeList(self.untouched, self.stop, functools.reduce(List.push_front, pages, self.returned))


class PoolState(NamedTuple):
    """A pool as an immutable value. Its size follows the pages in use, so an empty one costs nothing.

    Attributes:
        ref_counts: How many requests hold each held page. `num_references` is their sum.
        evictable, host_evictable: Each memory's evictable pages, in the order of eviction. `ages` is the inverse.
        prefixes: Has every evictable page, and a held page once it is cached, unless an equal one is there already.
        sources: The recorded moves, by target.
        clock: Ticks for each page that is used or given back.
        usage: Each indexed page's reuses and depth. It is kept only for an eviction order that may ask.
    """

    free: FreeList
    host_free: FreeList
    ref_counts: PageMap[int] = PageMap()
    num_references: int = 0
    evictable: SortedMap[Age, int] = SortedMap()
    host_evictable: SortedMap[Age, int] = SortedMap()
    ages: PageMap[Age] = PageMap()
    prefixes: PrefixIndex = PrefixIndex()
    conversations: Conversations = Conversations()
    sources: HashTrieMap[int, int] = HashTrieMap()
    clock: int = 0
    usage: HashTrieMap[int, tuple[int, int]] = HashTrieMap()

    @staticmethod
    def empty(pages: int, host_pages: int = 0) -> PoolState:
        return PoolState(FreeList(0, pages), FreeList(pages, pages + host_pages))

    @property
    def num_pages(self) -> int:
        """On the device."""
        return self.free.stop

    @property
    def available(self) -> int:
        """The device pages that no request holds."""
        return self.free.stop - len(self.ref_counts)

    def on_host(self, page: int) -> bool:
        return page >= self.free.stop

    def source_of(self, page: int) -> int:
        """Where the page's contents are until the recorded moves have run."""
        return self.sources.get(page, page)


class PagePool:
    """Builds the next `PoolState`. It only rebinds its attributes, so the state that it starts from never changes.

    Pages are taken, cached, released and evicted in batches. At most `max_cached` device pages are evictable.
    By default all may be.
    """

    def __init__(self, state: PoolState, options: PoolOptions, max_cached: int | None = None) -> None:
        self._initial, self._options, self._order = state, options, eviction.order_of(options.eviction)
        self.num_pages = state.free.stop
        self.max_cached = self.num_pages if max_cached is None else max_cached
        self.free, self.host_free, self.ref_counts, self.num_references = state[:4]
        self.evictable, self.host_evictable, self.ages, self.prefixes = state[4:8]
        self.conversations, self.sources, self.clock, self.usage = state[8:]

    def state(self) -> PoolState:
        fields = _STATE_FIELDS(self)
        return self._initial if all(map(operator.is_, fields, self._initial)) else PoolState._make(fields)

    @property
    def available(self) -> int:
        """The device pages that no request holds."""
        return self.num_pages - len(self.ref_counts)

    def on_host(self, page: int) -> bool:
        return page >= self.num_pages

    def source_of(self, page: int) -> int:
        """Where the page's contents are until the recorded moves have run."""
        return self.sources.get(page, page)

    def find(self, address: bytes) -> int | None:
        """The cached page with that address, on the device or on the host."""
        return self.prefixes.find(address)

    # Taking and giving back.

    def take(self, count: int) -> list[int]:
        """Device pages for the caller alone. It evicts cached pages if too few are free."""
        self.free, pages = self.free.take(count)
        pages += self._evict(count - len(pages))
        self.ref_counts = self.ref_counts.insert_all(zip(pages, itertools.repeat(1)))
        self.num_references += count
        if self.sources:
            self.sources = functools.reduce(HashTrieMap.discard, pages, self.sources)
        return pages

    def take_copy(self, source: int) -> int:
        """A device page for the caller alone, which a move will fill from a place that `source_of` gave."""
        (page,) = self.take(1)
        self._record_move(source, page)
        return page

    def hold(self, cached: Sequence[int]) -> list[int]:
        """Takes a reference to each cached page. One on the host comes back to the device, under a new number."""
        # Claim all before taking any page, since taking one may evict.
        offloaded = {
            page: (self.source_of(page), self.prefixes.addresses[page], self.usage.get(page))
            for page in cached
            if page >= self.num_pages
        }
        self.forget(list(offloaded))
        on_device = collections.Counter(page for page in cached if page not in offloaded)
        self._dequeue(list(on_device))
        counts = map(operator.add, self.ref_counts.get_all(on_device, 0), on_device.values())
        self.ref_counts = self.ref_counts.insert_all(zip(on_device, counts, strict=True))
        self.num_references += on_device.total()
        pages = list(cached)
        for index, page in enumerate(cached):
            if page in offloaded:
                source, address, usage = offloaded[page]
                pages[index] = self.take_copy(source)
                self._list(address, pages[index], usage)
        self._count_reuses(pages)
        return pages

    def release(self, pages: Sequence[int]) -> None:
        """Drops a reference to each. After its last, a cached page is the most recently used, and any other is free."""
        counts = dict(zip(pages, self.ref_counts.get_all(pages), strict=True))
        freed, idle = [], []
        for tick, (page, address) in enumerate(zip(pages, self.prefixes.addresses.get_all(pages), strict=True)):
            counts[page] -= 1
            if counts[page]:
                continue
            if address is None:
                freed.append(page)
            else:
                idle.append((self._age(page, address, self.clock + tick), page))
        self.ref_counts = self.ref_counts.remove_all(page for page, count in counts.items() if not count)
        self.ref_counts = self.ref_counts.insert_all(item for item in counts.items() if item[1])
        self.num_references -= len(pages)
        self.clock += len(pages)
        self.free = self.free.add(freed)
        self._enqueue(idle)
        self.evict_down_to(self.max_cached)

    # The prefix cache.

    def cache(self, addresses: Sequence[bytes], pages: Sequence[int], depth: int) -> None:
        """Lists held pages under their addresses. The first has `depth` pages before it.

        Of two pages with equal contents, the index names one that is held, since that cannot be evicted.
        """
        new_addresses, new_pages, stale = [], [], []
        listed = self.prefixes.addresses.get_all(pages)
        for page_depth, (address, page, earlier) in enumerate(zip(addresses, pages, listed, strict=True), depth):
            if address == earlier or ((twin := self.prefixes.find(address)) is not None and twin in self.ref_counts):
                continue
            if self._order is not None:
                # It takes over the reuses of the page that had its contents, or their start.
                reused = page if twin is None and earlier is not None else twin
                self.usage = self.usage.insert(page, (0 if reused is None else self.usage[reused][0], page_depth))
            if twin is not None:
                stale.append(twin)
            if earlier is not None:
                stale.append(page)
            new_addresses.append(address)
            new_pages.append(page)
        if stale:
            self.forget(stale)
        if new_pages:
            self.prefixes = self.prefixes.add(new_addresses, new_pages)

    def reuse(self, page: int) -> None:
        """Counts a hit on a cached page that the request does not go on to hold."""
        self._count_reuses([page])
        self.touch(page)

    def touch(self, page: int) -> None:
        """Makes a cached page the most recently used."""
        self._requeue(page, self._age(page, self.prefixes.addresses[page], self.clock))
        self.clock += 1

    def demote(self, page: int) -> None:
        """Puts a cached page ahead of all that were not demoted. It is dropped, not offloaded, when it is evicted."""
        self._requeue(page, self._age(page, self.prefixes.addresses[page], self.clock - _LONG_AGO))
        self.clock += 1

    def forget(self, pages: Sequence[int]) -> None:
        """Takes pages out of the index, which frees those that nobody holds."""
        self.prefixes = self.prefixes.discard(pages)
        if idle := self._dequeue(pages):
            self.free = self.free.add(page for page in idle if page < self.num_pages)
            self.host_free = self.host_free.add(page for page in idle if page >= self.num_pages)

    def forget_addresses(self, addresses: Iterable[bytes]) -> None:
        self.forget([page for page in map(self.find, dict.fromkeys(addresses)) if page is not None])

    def forget_all(self) -> None:
        self.conversations = Conversations()
        self.forget_addresses(sorted(self.prefixes.addresses.values()))

    def evict_down_to(self, count: int) -> None:
        """Evicts device pages until at most `count` are evictable."""
        if pages := self._evict(len(self.evictable) - count):
            self.free = self.free.add(pages)

    def drain_moves(self, number: int) -> list[Move]:
        """Hands over the recorded moves. `number` is this pool's among the config's."""
        moves = sorted(Move(source, target, number) for target, source in self.sources.items())
        self.sources = HashTrieMap()
        return moves

    # Conversations.

    def starts_conversation(self, context_key: str | None, address: bytes) -> bool:
        """Whether the pages that the conversation keeps start with this one."""
        return context_key is not None and address in self.conversations.addresses(context_key)[:1]

    def keep_conversation(self, context_key: str, addresses: tuple[bytes, ...]) -> None:
        """Makes these the conversation's pages, which are evicted after all others."""
        before = self.conversations
        after = self.conversations = before.keep(context_key, addresses) if addresses else before.release(context_key)
        changed = []
        for address in dict.fromkeys((*before.addresses(context_key), *addresses)):
            if (page := self.find(address)) is not None and page in self.ages:
                changed.append(((address in after.keepers, *self.ages[page][1:]), page))
        self._dequeue([page for _, page in changed])
        self._enqueue(changed)
        if not self._options.enable_prefix_caching:
            # Nothing is shared, so the pages that it has dropped are of no use to anyone.
            self.forget_addresses(address for address in before.addresses(context_key) if address not in after.keepers)
        if len(after.order) > self._options.max_conversations:
            self.release_conversation(after.order.first()[1])

    def release_conversation(self, context_key: str | None) -> None:
        """Ends one conversation, or with None all."""
        for key in self.conversations.order.values() if context_key is None else [context_key]:
            self.keep_conversation(key, ())

    def _evict(self, count: int) -> list[int]:
        """Empties so many device pages from the front of the queue. Their contents go to the host if it has room."""
        if count <= 0:
            return []
        ages, pages = zip(*itertools.islice(self.evictable.items(), count), strict=True)
        assert len(pages) == count, "the caller checks that enough pages are available"
        addresses = self.prefixes.addresses.get_all(pages)
        self.evictable, self.ages = self.evictable.remove_all(ages), self.ages.remove_all(pages)
        self.prefixes = self.prefixes.discard(pages)
        if self.host_free.stop > self.num_pages:
            for page, address, age in zip(pages, addresses, ages, strict=True):
                self._offload(page, address, age)
        return list(pages)

    def _offload(self, page: int, address: bytes, age: Age) -> None:
        """Moves an evicted page's contents to a host page that is free, or that was used less recently."""
        demoted = not age[0] and age[-1] < 0
        if demoted:
            return
        if not self.host_free.size and self.host_evictable and self.host_evictable.first()[0] < age:
            self.forget([self.host_evictable.first()[1]])
        if self.host_free.size:
            self.host_free, (target,) = self.host_free.take(1)
            self._enqueue([(age, target)])
            self._record_move(self.source_of(page), target)
            self._list(address, target, self.usage.get(page))

    def _list(self, address: bytes, page: int, usage: tuple[int, int] | None) -> None:
        self.prefixes = self.prefixes.add([address], [page])
        if usage is not None:
            self.usage = self.usage.insert(page, usage)

    def _count_reuses(self, pages: Iterable[int]) -> None:
        if self._order is None:
            return
        for page in pages:
            reuses, depth = self.usage[page]
            self.usage = self.usage.insert(page, (reuses + 1, depth))

    def _record_move(self, source: int, target: int) -> None:
        self.sources = self.sources.discard(target) if source == target else self.sources.insert(target, source)

    def _age(self, page: int, address: bytes, last_used: int) -> Age:
        keepers = self.conversations.keepers
        kept = bool(keepers) and address in keepers  # Hashing an address reads all its tokens.
        if self._order is None:
            return kept, last_used
        if last_used < 0:
            return kept, -math.inf, last_used
        return kept, eviction.rank(self._order, eviction.PageFacts(last_used, *self.usage[page])), last_used

    def _enqueue(self, entries: Sequence[tuple[Age, int]]) -> None:
        """Makes pages evictable, each with its age."""
        if entries:
            self.ages = self.ages.insert_all((page, age) for age, page in entries)
            self.evictable = self.evictable.insert_all(entry for entry in entries if entry[1] < self.num_pages)
            self.host_evictable = self.host_evictable.insert_all(
                entry for entry in entries if entry[1] >= self.num_pages
            )

    def _dequeue(self, pages: Sequence[int]) -> list[int]:
        """Returns those of the pages that were evictable."""
        ages = {page: age for page, age in zip(pages, self.ages.get_all(pages), strict=True) if age is not None}
        if ages:
            self.ages = self.ages.remove_all(ages)
            self.evictable = self.evictable.remove_all(age for page, age in ages.items() if page < self.num_pages)
            self.host_evictable = self.host_evictable.remove_all(
                age for page, age in ages.items() if page >= self.num_pages
            )
        return list(ages)

    def _requeue(self, page: int, age: Age) -> None:
        """A held page is in no queue, and stays so."""
        if self._dequeue([page]):
            self._enqueue([(age, page)])


_STATE_FIELDS = operator.attrgetter(*PoolState._fields)
