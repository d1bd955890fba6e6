"""The cache of a model with window layers, whose prefixes are reusable at a checkpoint or by replay.

The full layers, or a `Trail`, say how far a prompt matches. The window layers then catch up from the latest start
that they can: a checkpoint, a replay, or the beginning. Until they have, the full layers' pages are read-only.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from mirjax.kv_cache.interface import Cache, Need
from mirjax.kv_cache.pool import Move, PagePool
from mirjax.kv_cache.pools import MOST_POSITIONS
from mirjax.kv_cache.resume import cheapest_start, kept_tokens
from mirjax.kv_cache.table import BlockTable, Match, Resume, Windows
from mirjax.kv_cache.window import Addresses, WindowPool
from mirjax.persistent import record
from mirjax.types.encoding import Encoding
from mirjax.types.request import Tokens


@record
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
    def rewinds(self) -> bool:
        return True

    def new_table(self, context_key: str | None, encodings: tuple[Encoding, ...] = ()) -> BlockTable:
        return self.base.new_table(context_key, encodings)

    def room(self, table: BlockTable) -> int:
        return min(self.base.room(table), table.windows.reach)

    def horizon(self, table: BlockTable) -> int:
        pairs = zip(self.windows, table.windows.pages, strict=True)
        limit = kept_tokens(self.windows) if table.windows.jump else self.base.room(table)
        return min(limit, *(window.horizon(pages, table.written) for window, pages in pairs))

    def need(self, table: BlockTable, tokens: int, match: Match | None = None) -> Need:
        """The base's need comes first, and then each window pool's."""
        written, own = match.resume[:2] if match and match.resume else (table.written, table.windows)
        sizes = (window.size(written, own._replace(reach=tokens)) for window in self.windows)
        more = itertools.zip_longest(sizes, map(len, table.windows.pages), fillvalue=0)
        return *self.base.need(table, tokens, match), *(size - held for size, held in more)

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
        cache, written, own = self, table.written, table.windows
        if match is not None and match.resume is not None:
            written, own, found = match.resume
            windows, pages = zip(*map(WindowPool.restore, self.windows, found), strict=True)
            cache, own = self._replace(windows=windows), own._replace(pages=pages)
            match = match._replace(tokens=own.read_only)
        base, table = self.base.allocate(table, tokens, match)
        own = own._replace(reach=-(-tokens // self.page_size) * self.page_size)
        return cache._replace(base=base)._slide(table._replace(written=written, windows=own), written)

    def match(self, table: BlockTable, tokens: Tokens, usable: int | None = None) -> Match:
        match, size = self.base.match(table, tokens, usable), self.page_size
        keys, end = table.keys + match.keys, match.tokens // size * size
        start = cheapest_start(self.windows, self._addresses(table._replace(keys=keys), tokens) if keys else None, end)
        skipped = start.jump - kept_tokens(self.windows) if start.jump else start.position
        # Where this prompt leaves what was seen, and where its own repeat would start.
        boundaries = {end, (len(tokens) - 1) // size * size} if keys and self.checkpoints else set()
        replays = start.method == "replay"
        own = Windows(
            prefill_end=len(tokens),
            read_only=match.tokens,
            first_key=start.position if replays else 0,
            jump=start.jump,
            exact_from=end if replays else size,
            due=tuple(sorted(each for each in boundaries if each > start.position)),
        )
        on_host = any(any(map(each.pool.on_host, pages)) for each, pages in zip(self.windows, start.pages, strict=True))
        return match._replace(
            tokens=skipped,
            source=None if not skipped else "host" if on_host else match.source,
            awaits=match.awaits + ((keys[end // size],) if end in own.due else ()),
            method=start.method,
            resume=Resume(start.position, own, start.pages),
        )

    def seen(self, table: BlockTable, tokens: Tokens, usable: int) -> int:
        return self.base.seen(table, tokens, usable)

    def expect(self, table: BlockTable, tokens: Tokens, usable: int | None = None) -> Match:
        match = self.base.expect(table, tokens, usable)
        own = Windows(prefill_end=len(tokens), read_only=match.tokens, exact_from=self.page_size)
        return match._replace(tokens=0, source=None, resume=Resume(0, own, ((),) * len(self.windows)))

    def receive(self, table: BlockTable, tokens: Tokens, theirs: Windows) -> tuple["WindowedCache", BlockTable]:
        """A request holds most pages at position 0. The first of them were filled, and it gives back the rest."""
        base, table = self.base.receive(table, tokens, theirs)
        own = table.windows._replace(first_key=theirs.first_key, exact_from=theirs.exact_from)
        sized = [
            (each, pages, each.size(len(tokens), own)) for each, pages in zip(self.windows, own.pages, strict=True)
        ]
        windows = tuple(each.release(pages[size:]) for each, pages, size in sized)
        own = own._replace(pages=tuple(pages[:size] for _, pages, size in sized))
        return self._replace(base=base, windows=windows), table._replace(windows=own)

    def coming(self, table: BlockTable, tokens: Tokens) -> tuple[bytes, ...]:
        """A checkpoint that is due goes by the key of its prefix."""
        due = (each // self.page_size for each in table.windows.due if each > table.written)
        return *self.base.coming(table, tokens), *(table.keys[index] for index in due if index < len(table.keys))

    def publish(
        self, table: BlockTable, tokens: Tokens, written: int, tail: bool
    ) -> tuple["WindowedCache", BlockTable]:
        cache, before, own = self, table.written, table.windows
        if written > own.read_only:
            base, table = self.base.publish(table, tokens, written, tail)
            cache, table = self._replace(base=base), table._replace(written=before)
        for boundary in own.due:
            if before < boundary <= written:
                cache = cache._save(table, tokens, boundary)
        last = written // self.page_size * self.page_size
        if self.checkpoints and table.keys and last > before and last >= own.prefill_end:
            cache = cache._save(table, tokens, last, since=before)
        if own.jump and written == kept_tokens(self.windows):
            table, written = table._replace(windows=own._replace(first_key=own.jump, jump=0)), own.jump
        return cache._slide(table, written)

    def retract(self, table: BlockTable, tokens: Tokens, trusted: int) -> tuple["WindowedCache", BlockTable]:
        own, address = table.windows, self._addresses(table, tokens)
        saved = [each for each in (*own.due, table.written) if table.keys and each <= table.written]
        windows = tuple(window.forget(saved, trusted, address) for window in self.windows)
        base, table = self.base.retract(_of_base(table), tokens, max(trusted, own.read_only))
        own = own._replace(read_only=table.written, exact_from=MOST_POSITIONS)
        return self._replace(base=base, windows=windows), table._replace(windows=own)

    def shrink(self, table: BlockTable, tokens: Tokens, wanted: Need) -> tuple["WindowedCache", BlockTable]:
        base, own = self.base.shrink(_of_base(table), tokens, wanted[:1])
        return self._leave(table, tokens)._replace(base=base), own

    def release(self, table: BlockTable, tokens: Tokens) -> tuple["WindowedCache", BlockTable]:
        base, own = self.base.release(_of_base(table), tokens)
        return self._leave(table, tokens)._replace(base=base), own

    def keeps(self, context_key: str) -> bool:
        return self.base.keeps(context_key) or any(context_key in pool.conversations.latest for pool in self.pools)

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

    def _save(self, table: BlockTable, tokens: Tokens, boundary: int, since: int | None = None) -> "WindowedCache":
        pairs, address = zip(self.windows, table.windows.pages, strict=True), self._addresses(table, tokens)
        windows = tuple(each.save(pages, table.written, boundary, address, since) for each, pages in pairs)
        return self._replace(windows=windows)

    def _slide(self, table: BlockTable, written: int) -> tuple["WindowedCache", BlockTable]:
        own = table.windows
        pairs = zip(self.windows, own.pages, strict=True)
        windows, pages = zip(*(each.slide(held, table.written, written, own) for each, held in pairs), strict=True)
        return self._replace(windows=windows), table._replace(written=written, windows=own._replace(pages=pages))

    def _leave(self, table: BlockTable, tokens: Tokens) -> "WindowedCache":
        """Gives back the window pages, as a checkpoint at the last boundary if they are exact there."""
        cache, own, last = self, table.windows, table.written // self.page_size * self.page_size
        if not own.pages:
            return self
        if self.checkpoints and table.keys and last >= own.exact_from:
            cache, address = self._save(table, tokens, last), self._addresses(table, tokens)
            if (key := table.context_key) is not None:
                saved = [*(each for each in own.due if each < last), last]
                cache = cache._replace(windows=tuple(window.keep(key, saved, address) for window in cache.windows))
        return cache._replace(windows=tuple(map(WindowPool.release, cache.windows, own.pages)))


def _of_base(table: BlockTable) -> BlockTable:
    """The table as the full layers have it, which may be ahead of the window layers."""
    return table._replace(written=max(table.written, table.windows.read_only), windows=Windows())
