"""Where window layers begin, when a prompt matches up to a page boundary: at a checkpoint, by replay, or at 0."""

from collections.abc import Sequence
from typing import NamedTuple

from mirjax.kv_cache.window import Addresses, WindowPool

Found = tuple[tuple[int, ...], ...]


class Start(NamedTuple):
    """A `position`, with each pool's cached `pages` for it.

    A replay needs the kept pages. If they are gone, it computes them from position 0, and then goes on at `jump`.
    """

    position: int
    method: str | None
    pages: Found
    jump: int = 0


def replay_tokens(windows: Sequence[WindowPool]) -> int:
    """After so many, a whole checkpoint is exact. Each window layer carries an error W - 1 tokens further."""
    reaches = [((window.spec.window or 1) - 1, window.spec) for window in windows]
    rounding = max(spec.past_pages * spec.page_size - reach for reach, spec in reaches)
    return max(rounding, 1) + sum(reach * spec.layers for reach, spec in reaches)


def kept_tokens(windows: Sequence[WindowPool]) -> int:
    """The positions in the kept pages."""
    return max(window.spec.kept_pages * window.spec.page_size for window in windows)


def cheapest_start(windows: Sequence[WindowPool], address: Addresses | None, end: int) -> Start:
    """`address` is None for a request that is not cached."""
    start = Start(0, None, ((),) * len(windows))
    if (first := end - replay_tokens(windows)) > kept_tokens(windows):
        pages, missing = _find(windows, address, [range(window.spec.kept_pages) for window in windows])
        start = Start(first, "replay", pages) if missing is None else Start(0, "replay", start.pages, jump=first)
    while end > 0 and end >= max(start.position, start.jump):
        pages, missing = _find(windows, address, [window.checkpoint(end) for window in windows])
        if missing is None:
            return Start(end, "checkpoint", pages)
        end = missing * windows[0].spec.page_size  # Every boundary between needs that page too.
    return start


def _find(
    windows: Sequence[WindowPool], address: Addresses | None, indices: Sequence[Sequence[int]]
) -> tuple[Found, int | None]:
    """Each pool's cached pages for its indices, or else an index whose page is missing."""
    found = []
    for window, own in zip(windows, indices, strict=True):
        pages = []
        for index in own:
            if address is None or (page := window.pool.prefixes.pages.get(address(index))) is None:
                return (), index
            pages.append(page)
        found.append(tuple(pages))
    return tuple(found), None
