"""The window cache kind: K and V for a request's kept first tokens and its latest ones.

Whole pages never change, so a checkpoint is no copy. It is the pages that the query at a page boundary can see,
published under their addresses. Eviction, the host tier and conversations then treat them as any others.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.pool import PagePool
from mirjax.kv_cache.pools import PoolSpec
from mirjax.kv_cache.table import Windows
from mirjax.persistent import record
from mirjax.types.request import frozen_ints

Pages = Int[np.ndarray, " pages"]
# The address of a request's page, by its index among all that the request has had.
Addresses = Callable[[int], bytes]


@record
class WindowPool(NamedTuple):
    """A request holds its kept pages, and then a run that moves with each commit: `peak` in all, or `steady` to decode.

    `reserved` counts a shared page once for each holder. So when a request gives one back, there is another to take.
    """

    pool: PagePool
    spec: PoolSpec
    peak: int
    steady: int
    reserved: int = 0

    @staticmethod
    def empty(config: ResolvedConfig, spec: PoolSpec) -> "WindowPool":
        limits = [spec.pages if config.max_checkpoints is None else config.max_checkpoints * spec.checkpoint_pages]
        if spec is config.pools[0] and config.max_cached_pages is not None:
            limits.append(config.max_cached_pages)
        pool = PagePool.empty(config, spec.pages, spec.host_pages, min(limits))
        return WindowPool(pool, spec, config.width(spec), spec.peak(config.lookahead))

    def size(self, written: int, own: Windows) -> int:
        """The pages that a request holds once it has `written` positions. Only a further reach makes it more."""
        spec, dropped = self.spec, self.spec.dropped(written)
        wanted = max(spec.pages_for(own.prefill_end) - dropped, self.steady)
        return min(wanted, spec.pages_for(own.reach) - dropped, self.peak)

    def horizon(self, pages: Pages, written: int) -> int:
        return (self.spec.dropped(written) + len(pages)) * self.spec.page_size

    def checkpoint(self, boundary: int) -> list[int]:
        """The indices of the pages in the checkpoint at a position."""
        end = boundary // self.spec.page_size
        kept = min(self.spec.kept_pages, end)
        return [*range(kept), *range(max(end - self.spec.past_pages, kept), end)]

    def restore(self, found: Iterable[int]) -> tuple["WindowPool", Pages]:
        pool, pages = self.pool.adopt(list(found))
        return self._replace(pool=pool, reserved=self.reserved + len(pages)), frozen_ints(pages)

    def save(self, pages: Pages, written: int, boundary: int, address: Addresses, since: int | None) -> "WindowPool":
        """Publishes the checkpoint at `boundary`, from the pages that a request had at `written`.

        With `since`, decoding moves its checkpoint on from there. That never displaces a twin, which may outlast it.
        """
        pool, kept, dropped = self.pool, self.spec.kept_pages, self.spec.dropped(written)
        for index in self.checkpoint(boundary):
            if since is None or (index >= since // self.spec.page_size and not self._has(address(index))):
                pool = pool.publish(address(index), int(pages[index if index < kept else index - dropped]), index)
        return self._replace(pool=pool)

    def slide(self, pages: Pages, before: int, written: int, own: Windows) -> tuple["WindowPool", Pages]:
        """Gives back what left the window since `before`, and takes new pages ahead."""
        kept, dropped, size = self.spec.kept_pages, self.spec.dropped(before), self.size(written, own)
        gone = pages[kept : kept + self.spec.dropped(written) - dropped]
        if not len(gone) and size == len(pages):
            return self, pages
        pool, new, first_decoded = self.pool, [], (own.prefill_end - 1) // self.spec.page_size
        for page in gone[max(first_decoded - kept - dropped, 0) :].tolist():
            # Only the moving checkpoint listed it, unless another request has restored that.
            if pool.device.holders[page] == 1 and pool.prefixes.addresses.get(page) not in pool.conversations.keepers:
                pool = pool.forget(page)
        pool = self._replace(pool=pool).release(gone).pool
        for _ in range(size - len(pages) + len(gone)):
            pool, page = pool.take()
            new.append(page)
        reserved = self.reserved + size - len(pages)
        return self._replace(pool=pool, reserved=reserved), frozen_ints(pages[:kept], pages[kept + len(gone) :], new)

    def release(self, pages: Pages) -> "WindowPool":
        """Tails age first: without its tail, a checkpoint may still hold an earlier one."""
        pool = self.pool
        for page in pages[::-1].tolist():
            pool = pool.release(page)
        return self._replace(pool=pool, reserved=self.reserved - len(pages))

    def keep(self, context_key: str, boundaries: Iterable[int], address: Addresses) -> "WindowPool":
        """Makes these checkpoints the conversation's."""
        indices = sorted({index for boundary in boundaries for index in self.checkpoint(boundary)})
        return self._replace(pool=self.pool.keep_conversation(context_key, tuple(map(address, indices))))

    def forget(self, boundaries: Iterable[int], trusted: int, address: Addresses) -> "WindowPool":
        """Unpublishes the pages of these checkpoints that end past `trusted` positions."""
        first = trusted // self.spec.page_size
        indices = (index for boundary in boundaries for index in self.checkpoint(boundary) if index >= first)
        return self._replace(pool=self.pool.forget_addresses(map(address, indices)))

    def _has(self, address: bytes) -> bool:
        return self.pool.prefixes.pages.get(address) is not None
