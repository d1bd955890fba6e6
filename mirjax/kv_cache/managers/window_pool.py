"""One pool of sliding-window layers: K and V for a request's kept first tokens and its latest ones.

Whole pages never change, so a checkpoint is no copy. It is the pages that the query at a page boundary can see,
cached under their addresses. Eviction, CPU offload and conversations then treat them as any others.
"""

from collections.abc import Callable, Iterable

from mirjax.kv_cache.block_table import Pages, Windows
from mirjax.kv_cache.managers.base import CacheConfig
from mirjax.kv_cache.page_pool import PagePool, PoolState
from mirjax.kv_cache.pool_spec import PoolSpec
from mirjax.types.request import frozen_ints

# Gives the address of a request's page, from its index among all that the request has had.
Addresses = Callable[[int], bytes]


class WindowPool:
    """A request holds its kept pages, and a run that slides on: at most `peak` pages in all, or `steady` to decode."""

    def __init__(self, config: CacheConfig, spec: PoolSpec, state: PoolState) -> None:
        max_cached = spec.pages if config.max_checkpoints is None else config.max_checkpoints * spec.checkpoint_pages
        if spec is config.pools[0] and config.max_cached_pages is not None:
            max_cached = min(max_cached, config.max_cached_pages)
        self.pool, self.spec = PagePool(state, config, max_cached), spec
        self.peak, self.steady = config.width(spec), spec.peak(config.lookahead)

    def fits(self, pages: int, reserve: float) -> bool:
        """A shared page counts once for each holder. So when a request gives one back, there is another to take."""
        return self.pool.num_references + pages + int(reserve * self.spec.pages) <= self.spec.pages

    def size(self, computed: int, windows: Windows) -> int:
        """The pages that a request holds once it has `computed` positions. Only a further reach makes it more."""
        spec, dropped = self.spec, self.spec.dropped(computed)
        wanted = max(spec.pages_for(windows.prefill_end) - dropped, self.steady)
        return min(wanted, spec.pages_for(windows.reach) - dropped, self.peak)

    def horizon(self, pages: Pages, computed: int) -> int:
        return (self.spec.dropped(computed) + len(pages)) * self.spec.page_size

    def checkpoint(self, boundary: int) -> list[int]:
        """The indices of the pages in the checkpoint at a position."""
        end = boundary // self.spec.page_size
        kept = min(self.spec.kept_pages, end)
        return [*range(kept), *range(max(end - self.spec.past_pages, kept), end)]

    def save(self, pages: Pages, computed: int, boundary: int, address: Addresses, since: int | None) -> None:
        """Caches the checkpoint at `boundary`, from the pages that a request had at `computed` positions.

        With `since`, a decode moves its checkpoint on from there. That never displaces an equal page, which may
        outlast it.
        """
        kept, dropped = self.spec.kept_pages, self.spec.dropped(computed)
        for index in self.checkpoint(boundary):
            if since is None or (index >= since // self.spec.page_size and self.pool.find(address(index)) is None):
                self.pool.cache([address(index)], [pages.item(index if index < kept else index - dropped)], index)

    def slide(self, pages: Pages, before: int, computed: int, windows: Windows) -> Pages:
        """Gives back what left the window since position `before`, and takes new pages ahead."""
        pool, kept, dropped = self.pool, self.spec.kept_pages, self.spec.dropped(before)
        gone, size = pages[kept : kept + self.spec.dropped(computed) - dropped], self.size(computed, windows)
        if not len(gone) and size == len(pages):
            return pages
        first_decoded = (windows.prefill_end - 1) // self.spec.page_size
        for page in gone[max(first_decoded - kept - dropped, 0) :].tolist():
            # Only the moving checkpoint listed it, unless another request has restored that.
            if pool.ref_counts[page] == 1 and pool.prefixes.addresses.get(page) not in pool.conversations.keepers:
                pool.forget([page])
        self.release(gone)
        new = pool.take(max(size - len(pages) + len(gone), 0))
        return frozen_ints(pages[:kept], pages[kept + len(gone) :], new)

    def release(self, pages: Pages) -> None:
        """The tail is evicted first: without it, a checkpoint may still hold an earlier one."""
        self.pool.release(pages[::-1].tolist())

    def keep(self, context_key: str, boundaries: Iterable[int], address: Addresses) -> None:
        """Makes these checkpoints the conversation's."""
        indices = sorted({index for boundary in boundaries for index in self.checkpoint(boundary)})
        self.pool.keep_conversation(context_key, tuple(map(address, indices)))

    def forget(self, boundaries: Iterable[int], trusted: int, address: Addresses) -> None:
        """Takes out of the cache the pages of these checkpoints that end past `trusted` positions."""
        first = trusted // self.spec.page_size
        indices = (index for boundary in boundaries for index in self.checkpoint(boundary) if index >= first)
        self.pool.forget_addresses(map(address, indices))
