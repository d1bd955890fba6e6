"""The cache of a model with window layers, whose prefixes are reusable at a checkpoint or by replay.

The full layers, or a `Trail`, say how far a prompt matches. The window layers then catch up from the latest start
that they can: a checkpoint, a replay, or the beginning. Until they have, the full layers' pages are read-only.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mirjax.cache.interface import Cache, Need
from mirjax.cache.pool import Move, PagePool
from mirjax.cache.table import BlockTable, Match, Resume, Windows
from mirjax.cache.window import Addresses, WindowPool
from mirjax.request import Tokens

_Found = tuple[tuple[int, ...], ...]


class _Start(NamedTuple):
    """Where the window layers can begin, how, and with which cached pages of each pool."""

    position: int
    method: str | None
    pages: _Found


class WindowedCache(NamedTuple):
    """A `Cache`. Only a running request has window pages: a waiter's are a checkpoint, and the pool may evict it."""

    base: Cache
    windows: tuple[WindowPool, ...]
    checkpoints: bool

    @property
    def fingerprint(self) -> bytes:
        return self.base.fingerprint

    @property
    def pools(self) -> tuple[PagePool, ...]:
        return *self.base.pools, *(window.pool for window in self.windows)

    @property
    def max_tokens(self) -> int:
        return min(self.base.max_tokens, *(window.spec.max_tokens for window in self.windows))

    @property
    def page_size(self) -> int:
        return self.windows[0].spec.page_size

    @property
    def replay_tokens(self) -> int:
        """After so many, a whole checkpoint is exact. Each window layer carries an error W - 1 tokens further."""
        reaches = [((window.spec.window or 1) - 1, window.spec) for window in self.windows]
        rounding = max(spec.past_pages * spec.page_size - reach for reach, spec in reaches)
        return max(rounding, 1) + sum(reach * spec.layers for reach, spec in reaches)

    def new_table(self, context_key: str | None) -> BlockTable:
        return self.base.new_table(context_key)

    def room(self, table: BlockTable) -> int:
        return min(self.base.room(table), table.windows.reach)

    def horizon(self, table: BlockTable) -> int:
        pairs = zip(self.windows, table.windows.pages, strict=True)
        return min(self.base.room(table), *(window.horizon(pages, table.written) for window, pages in pairs))

    def need(self, table: BlockTable, tokens: int, match: Match | None = None) -> Need:
        written = match.tokens if match else table.written
        held = [len(pages) for pages in table.windows.pages] or [0] * len(self.windows)
        own = (window.size(written, tokens) - count for window, count in zip(self.windows, held, strict=True))
        return *self.base.need(table, tokens, match), *own

    def fits(self, need: Need, reserve: float = 0) -> bool:
        return self.base.fits(need[:1], reserve) and all(
            window.reserved + pages + int(reserve * window.spec.pages) <= window.spec.pages
            for window, pages in zip(self.windows, need[1:], strict=False)
        )

    def waiters_help(self, need: Need) -> bool:
        return self.base.waiters_help(need[:1])

    def allocate(
        self, table: BlockTable, tokens: int, match: Match | None = None
    ) -> tuple["WindowedCache", BlockTable]:
        reach, written, cache = -(-tokens // self.page_size) * self.page_size, table.written, self
        if match is None or match.resume is None:
            base, table = self.base.allocate(table, tokens)
            own = table.windows._replace(reach=reach)
        else:
            resume, written = match.resume, match.tokens
            base, table = self.base.allocate(table, tokens, match._replace(tokens=resume.matched))
            windows, pages = zip(*map(WindowPool.restore, self.windows, resume.pages), strict=True)
            cache = self._replace(windows=windows)
            own = Windows(pages, reach, resume.matched, written if match.method == "replay" else 0, resume.due)
        return cache._replace(base=base)._slide(table._replace(written=written, windows=own), written)

    def match(self, table: BlockTable, tokens: Tokens) -> Match:
        match, size = self.base.match(table, tokens), self.page_size
        keys, end = table.keys + match.keys, match.tokens // size * size
        address = self._addresses(table._replace(keys=keys), tokens) if keys else None
        start = self._replay(address, end) or _Start(0, None, ((),) * len(self.windows))
        start = self._latest_checkpoint(address, max(start.position, 1), end) or start

        # Where this prompt leaves what was seen, and where its own repeat would start.
        boundaries = {end, (len(tokens) - 1) // size * size} if keys and self.checkpoints else set()
        due = tuple(sorted(each for each in boundaries if each > start.position))
        on_host = any(any(map(each.pool.on_host, own)) for each, own in zip(self.windows, start.pages, strict=True))
        return match._replace(
            tokens=start.position,
            source=None if not start.position else "host" if on_host else match.source,
            awaits=match.awaits + ((keys[end // size],) if end in due else ()),
            method=start.method,
            resume=Resume(match.tokens, start.pages, due),
        )

    def coming(self, table: BlockTable, tokens: Tokens) -> tuple[bytes, ...]:
        """A checkpoint that is due goes by the key of its prefix."""
        due = (each // self.page_size for each in table.windows.due if each > table.written)
        return *self.base.coming(table, tokens), *(table.keys[index] for index in due if index < len(table.keys))

    def publish(
        self, table: BlockTable, tokens: Tokens, written: int, tail: bool
    ) -> tuple["WindowedCache", BlockTable]:
        cache, before = self, table.written
        if written > table.windows.read_only:
            base, table = self.base.publish(table, tokens, written, tail)
            cache, table = self._replace(base=base), table._replace(written=before)
        for boundary in table.windows.due:
            if before < boundary <= written:
                cache = cache._save(table, tokens, boundary)
        return cache._slide(table, written)

    def retract(self, table: BlockTable, tokens: Tokens, trusted: int) -> tuple["WindowedCache", BlockTable]:
        own, address = table.windows, self._addresses(table, tokens)
        saved = [each for each in own.due if each <= table.written]
        windows = tuple(window.forget(saved, trusted, address) for window in self.windows)
        base, table = self.base.retract(_of_base(table), tokens, max(trusted, own.read_only))
        own = own._replace(read_only=table.written, due=())
        return self._replace(base=base, windows=windows), table._replace(written=0, windows=own)

    def shrink(self, table: BlockTable, tokens: Tokens, wanted: Need) -> tuple["WindowedCache", BlockTable]:
        base, own = self.base.shrink(_of_base(table), tokens, wanted[:1])
        return self._leave(table, tokens)._replace(base=base), own

    def release(self, table: BlockTable, tokens: Tokens) -> tuple["WindowedCache", BlockTable]:
        base, own = self.base.release(_of_base(table), tokens)
        return self._leave(table, tokens)._replace(base=base), own

    def release_conversation(self, context_key: str | None = None) -> "WindowedCache":
        base = self.base.release_conversation(context_key)
        return self._change(base, lambda pool: pool.release_conversation(context_key))

    def offload(self) -> "WindowedCache":
        return self._change(self.base.offload(), lambda pool: pool.evict_down_to(0))

    def clear(self) -> "WindowedCache":
        return self._change(self.base.clear(), PagePool.forget_all)

    def drain_moves(self) -> tuple["WindowedCache", tuple[Move, ...]]:
        base, moves = self.base.drain_moves()
        for number, window in enumerate(self.windows, len(base.pools)):
            moves += window.pool.moves(number)
        return self._change(base, PagePool.moved) if moves else self, moves

    def _change(self, base: Cache, change: Callable[[PagePool], PagePool]) -> "WindowedCache":
        return self._replace(base=base, windows=tuple(each._replace(pool=change(each.pool)) for each in self.windows))

    def _addresses(self, table: BlockTable, tokens: Tokens) -> Addresses:
        return functools.partial(table.address, tokens, page_size=self.page_size)

    def _replay(self, address: Addresses | None, end: int) -> _Start | None:
        """It needs nothing but the kept pages, which it must not write."""
        start, kept = end - self.replay_tokens, [range(window.spec.kept_pages) for window in self.windows]
        pages, missing = self._find(address, kept)
        usable = missing is None and start > max(map(len, kept)) * self.page_size
        return _Start(start, "replay", pages) if usable else None

    def _latest_checkpoint(self, address: Addresses | None, first: int, last: int) -> _Start | None:
        while last >= first:
            pages, missing = self._find(address, [window.checkpoint(last) for window in self.windows])
            if missing is None:
                return _Start(last, "checkpoint", pages)
            last = missing * self.page_size  # Every boundary between needs that page too.
        return None

    def _find(self, address: Addresses | None, indices: Sequence[Sequence[int]]) -> tuple[_Found, int | None]:
        """Each pool's cached pages for its indices, or else an index whose page is missing."""
        found = []
        for window, own in zip(self.windows, indices, strict=True):
            pages = []
            for index in own:
                if address is None or (page := window.pool.prefixes.pages.get(address(index))) is None:
                    return (), index
                pages.append(page)
            found.append(tuple(pages))
        return tuple(found), None

    def _save(self, table: BlockTable, tokens: Tokens, boundary: int) -> "WindowedCache":
        pairs, address = zip(self.windows, table.windows.pages, strict=True), self._addresses(table, tokens)
        return self._replace(windows=tuple(each.save(own, table.written, boundary, address) for each, own in pairs))

    def _slide(self, table: BlockTable, written: int) -> tuple["WindowedCache", BlockTable]:
        own = table.windows
        pairs = zip(self.windows, own.pages, strict=True)
        windows, pages = zip(
            *(each.slide(held, table.written, written, own.reach) for each, held in pairs), strict=True
        )
        return self._replace(windows=windows), table._replace(written=written, windows=own._replace(pages=pages))

    def _leave(self, table: BlockTable, tokens: Tokens) -> "WindowedCache":
        """Gives back the window pages, as a checkpoint at the last boundary unless a replay is still inexact there."""
        cache, own, last = self, table.windows, table.written // self.page_size * self.page_size
        if not own.pages:
            return self
        exact_from = own.first_key + self.replay_tokens if own.first_key else 1
        if self.checkpoints and table.keys and last >= exact_from:
            cache, address = self._save(table, tokens, last), self._addresses(table, tokens)
            if (key := table.context_key) is not None:
                saved = [*(each for each in own.due if each < last), last]
                windows = tuple(window.keep(key, saved, address) for window in cache.windows)
                cache = cache._replace(windows=windows)
        return cache._replace(windows=tuple(map(WindowPool.release, cache.windows, own.pages)))


def _of_base(table: BlockTable) -> BlockTable:
    """The table as the full layers have it, which may be ahead of the window layers."""
    return table._replace(written=max(table.written, table.windows.read_only), windows=Windows())
