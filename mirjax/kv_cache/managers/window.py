"""Sliding-window attention, whose prefixes are reusable at a checkpoint or by replay.

The full-attention layers say how far a prompt matches. The window layers then catch up from the latest start that they
can: a checkpoint, a replay of the last tokens, or the beginning. Until they have, the matched pages are read-only.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from mirjax.kv_cache.block_table import BlockTable, Match, Windows
from mirjax.kv_cache.managers.base import CacheConfig, Lookup, Manager
from mirjax.kv_cache.managers.window_pool import Addresses, WindowPool
from mirjax.kv_cache.page_pool import PoolState
from mirjax.kv_cache.pool_spec import MOST_POSITIONS, PoolSpec
from mirjax.types.request import Tokens, frozen_ints

PagesByPool = tuple[tuple[int, ...], ...]


class Start(NamedTuple):
    """Where the window layers begin, with each pool's cached `pages` for that.

    A replay needs the kept pages. If they are gone, it computes them from position 0, and then goes on at `jump`.
    """

    position: int
    method: str | None
    pages: PagesByPool
    jump: int = 0


class SlidingWindowManager(Manager):
    """It has a pool for each window size. A preempted request holds no pages here: it leaves a checkpoint."""

    def __init__(self, config: CacheConfig, pools: Sequence[tuple[PoolSpec, PoolState]], *, replays: bool) -> None:
        self.windows = tuple(WindowPool(config, spec, state) for spec, state in pools)
        self.pools = tuple(window.pool for window in self.windows)
        self.page_size, self.checkpoints, self.replays = config.page_size, config.max_checkpoints != 0, replays

    @property
    def replay_tokens(self) -> int:
        """After so many, a whole checkpoint is exact. Each window layer carries an error W - 1 tokens further."""
        reaches = [((window.spec.window or 1) - 1, window.spec) for window in self.windows]
        rounding = max(spec.past_pages * spec.page_size - reach for reach, spec in reaches)
        return max(rounding, 1) + sum(reach * spec.layers for reach, spec in reaches)

    @property
    def kept_tokens(self) -> int:
        """The positions in the kept first pages."""
        return max(window.spec.kept_pages for window in self.windows) * self.page_size

    def match(self, lookup: Lookup, match: Match) -> Match:
        table, tokens, size = lookup.table, lookup.tokens, self.page_size
        if lookup.remote:
            windows = Windows(prefill_end=len(tokens), exact_from=size)
            return match._replace(tokens=0, position=0, source=None, windows=windows, window_pages=self._nothing())
        keys, end = table.keys + match.keys, match.prefix // size * size
        start = self._cheapest_start(self._addresses(table._replace(keys=keys), tokens) if keys else None, end)
        skipped = start.jump - self.kept_tokens if start.jump else start.position
        # Where this prompt leaves what was seen, and where its own repeat would start.
        boundaries = {end, (len(tokens) - 1) // size * size} if keys and self.checkpoints else set()
        replays = start.method == "replay"
        windows = Windows(
            prefill_end=len(tokens),
            first_key=start.position if replays else 0,
            jump=start.jump,
            exact_from=end if replays else size,
            due=tuple(sorted(boundary for boundary in boundaries if boundary > start.position)),
        )
        on_host = any(any(map(pool.on_host, pages)) for pool, pages in zip(self.pools, start.pages, strict=True))
        return match._replace(
            tokens=skipped,
            position=start.position,
            source=None if not skipped else "host" if on_host else match.source,
            awaits=match.awaits + ((keys[end // size],) if end in windows.due else ()),
            method=start.method,
            windows=windows,
            window_pages=start.pages,
        )

    def need(self, tables: Sequence[BlockTable], tokens: Sequence[int], match: Match | None) -> tuple[int, ...]:
        pages = [0] * len(self.windows)
        for table, count in zip(tables, tokens, strict=True):
            computed, windows = table.num_computed_tokens, table.windows
            if match is not None and match.windows is not None:
                computed, windows = match.position, match.windows
            for index, window in enumerate(self.windows):
                held = len(windows.pages[index]) if windows.pages else 0
                pages[index] += window.size(computed, windows._replace(reach=count)) - held
        return tuple(pages)

    def fits(self, need: tuple[int, ...], reserve: float) -> bool:
        return all(window.fits(pages, reserve) for window, pages in zip(self.windows, need, strict=True))

    def adopt(self, table: BlockTable, match: Match) -> BlockTable:
        assert match.windows is not None
        held = (frozen_ints(pool.hold(pages)) for pool, pages in zip(self.pools, match.window_pages, strict=True))
        return table._replace(read_only=match.prefix, windows=match.windows._replace(pages=tuple(held)))

    def grow(self, tables: Sequence[BlockTable], tokens: Sequence[int]) -> Sequence[BlockTable]:
        grown = []
        for table, count in zip(tables, tokens, strict=True):
            windows = table.windows._replace(reach=-(-count // self.page_size) * self.page_size)
            grown.append(self._slide(table._replace(windows=windows), table.num_computed_tokens))
        return grown

    def cache(self, table: BlockTable, tokens: Tokens, computed: range, tail: bool) -> BlockTable:
        windows, before = table.windows, computed.start
        for boundary in windows.due:
            if before < boundary <= computed.stop:
                self._save(table, tokens, before, boundary)
        last = computed.stop // self.page_size * self.page_size
        if self.checkpoints and table.keys and last > before and last >= windows.prefill_end:
            self._save(table, tokens, before, last, since=before)
        if windows.jump and computed.stop == self.kept_tokens:
            replaying = windows._replace(first_key=windows.jump, jump=0)
            table = table._replace(num_computed_tokens=windows.jump, windows=replaying)
        return self._slide(table, before)

    def retract(self, table: BlockTable, tokens: Tokens, trusted: int) -> BlockTable:
        computed = table.num_computed_tokens
        if table.keys:
            saved = [boundary for boundary in (*table.windows.due, computed) if boundary <= computed]
            for window in self.windows:
                window.forget(saved, trusted, self._addresses(table, tokens))
        return table._replace(windows=table.windows._replace(exact_from=MOST_POSITIONS))

    def release(self, table: BlockTable, tokens: Tokens, until: int | None) -> BlockTable:
        """The pages stay cached as a checkpoint at the last page boundary, if they are exact there."""
        windows, last = table.windows, table.num_computed_tokens // self.page_size * self.page_size
        if not windows.pages:
            return table
        if self.checkpoints and table.keys and last >= windows.exact_from:
            self._save(table, tokens, table.num_computed_tokens, last)
            if table.context_key is not None:
                saved = [*(boundary for boundary in windows.due if boundary < last), last]
                for window in self.windows:
                    window.keep(table.context_key, saved, self._addresses(table, tokens))
        for window, pages in zip(self.windows, windows.pages, strict=True):
            window.release(pages)
        return table._replace(windows=Windows())

    def bounds(self, table: BlockTable) -> tuple[int, int]:
        pairs = zip(self.windows, table.windows.pages, strict=True)
        horizon = min(window.horizon(pages, table.num_computed_tokens) for window, pages in pairs)
        return table.windows.reach, min(horizon, self.kept_tokens) if table.windows.jump else horizon

    def coming(self, table: BlockTable, tokens: Tokens) -> tuple[bytes, ...]:
        """A checkpoint that is due goes by the key of its prefix."""
        due = (boundary // self.page_size for boundary in table.windows.due if boundary > table.num_computed_tokens)
        return tuple(table.keys[index] for index in due if index < len(table.keys))

    def receive(self, table: BlockTable, tokens: Tokens, theirs: Windows) -> BlockTable:
        """A request holds most pages at position 0. The first of them were filled, and it gives back the rest."""
        windows, kept = table.windows._replace(first_key=theirs.first_key, exact_from=theirs.exact_from), []
        for window, pages in zip(self.windows, windows.pages, strict=True):
            size = window.size(len(tokens), windows)
            window.release(pages[size:])
            kept.append(pages[:size])
        return table._replace(windows=windows._replace(pages=tuple(kept)))

    def _cheapest_start(self, address: Addresses | None, end: int) -> Start:
        """For a prompt that matches up to the page boundary `end`. `address` is None if it is not cached."""
        start = Start(0, None, self._nothing())
        if self.replays and (first := end - self.replay_tokens) > self.kept_tokens:
            pages, missing = self._find(address, [range(window.spec.kept_pages) for window in self.windows])
            start = Start(first, "replay", pages) if missing is None else Start(0, "replay", start.pages, jump=first)
        while end > 0 and end >= max(start.position, start.jump):
            pages, missing = self._find(address, [window.checkpoint(end) for window in self.windows])
            if missing is None:
                return Start(end, "checkpoint", pages)
            end = missing * self.page_size  # Every boundary between needs that page too.
        return start

    def _find(self, address: Addresses | None, indices: Sequence[Sequence[int]]) -> tuple[PagesByPool, int | None]:
        """Each pool's cached pages for its indices, or else an index whose page is missing."""
        found = []
        for pool, wanted in zip(self.pools, indices, strict=True):
            pages = []
            for index in wanted:
                if address is None or (page := pool.find(address(index))) is None:
                    return (), index
                pages.append(page)
            found.append(tuple(pages))
        return tuple(found), None

    def _nothing(self) -> PagesByPool:
        return ((),) * len(self.windows)

    def _addresses(self, table: BlockTable, tokens: Tokens) -> Addresses:
        return functools.partial(table.address, tokens, page_size=self.page_size)

    def _save(self, table: BlockTable, tokens: Tokens, held_at: int, boundary: int, since: int | None = None) -> None:
        """Caches the checkpoint at `boundary`. The table's pages are still those of position `held_at`."""
        for window, pages in zip(self.windows, table.windows.pages, strict=True):
            window.save(pages, held_at, boundary, self._addresses(table, tokens), since)

    def _slide(self, table: BlockTable, before: int) -> BlockTable:
        windows = table.windows
        pairs = zip(self.windows, windows.pages, strict=True)
        pages = tuple(window.slide(held, before, table.num_computed_tokens, windows) for window, held in pairs)
        return table._replace(windows=windows._replace(pages=pages))
