"""Copies pages within the device, and to and from the host tier. A page may span several arrays."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from mirjax.cache.pool import Move
from mirjax.pools import PoolSpec
from mirjax.runtime.programs import Programs, Recipe

# Any number of pages splits into batches of these sizes, with no padding to transfer.
_BATCHES = (8, 1)
_MOST_BATCH_BYTES = 2**28


class Mover:
    """Serves one pool, and owns its host tier, whose pages are numbered after the device's."""

    def __init__(self, pool: PoolSpec, pages: Any) -> None:
        self._pages, self._pool = pages, pool
        self._sizes = [size for size in _BATCHES if size == 1 or size * pool.page_bytes <= _MOST_BATCH_BYTES]
        self._host = jax.tree.map(lambda each: np.empty(each.shape, each.dtype), self._contents(pool.host_pages))

    def recipes(self) -> dict[Hashable, Recipe]:
        def arguments(count: int, contents: bool) -> tuple[Any, ...]:
            rows = jax.ShapeDtypeStruct((count, self._pool.layers), np.int32)
            return self._pages, rows, *[self._contents(count)] * contents

        return {
            (self, function, count): (function, functools.partial(arguments, count, function is _write))
            for function in (_read, _write)
            for count in self._sizes
        }

    def run(self, programs: Programs, pages: Any, moves: Sequence[Move]) -> Any:
        """As if it read every source before it wrote any target. `pages` is donated."""
        first_host = self._pool.pages
        if not all(0 <= page < first_host + self._pool.host_pages for move in moves for page in move[:2]):
            raise IndexError(f"a move names a page outside the pool of {first_host} and its host tier")

        def read(sources: np.ndarray) -> Any:
            if sources[0] >= first_host:
                return jax.tree.map(lambda host: host[sources - first_host], self._host)
            return programs[self, _read, len(sources)](pages, self._rows(sources))

        def write(targets: np.ndarray, contents: Any) -> Any:
            if targets[0] < first_host:
                return programs[self, _write, len(targets)](pages, self._rows(targets), contents)
            for host, part in zip(jax.tree.leaves(self._host), jax.tree.leaves(contents), strict=True):
                host[targets - first_host] = np.asarray(part)
            return pages

        later = [(targets, read(sources)) for sources, targets in self._batches(moves, from_host=True)]
        unread = {move.source for move in moves if move.source < first_host}
        for sources, targets in self._batches(moves, from_host=False):
            # At once if it can, so that many moves do not hold a second pool on the device.
            if unread.isdisjoint(targets.tolist()):
                pages = write(targets, read(sources))
            else:
                later.append((targets, read(sources)))
        for targets, contents in later:
            pages = write(targets, contents)
        return pages

    def close(self) -> None:
        self._host = None

    def _contents(self, count: int) -> Any:
        """The shapes of so many pages, apart from the pool."""
        leading = count, self._pool.layers
        return jax.tree.map(lambda each: jax.ShapeDtypeStruct((*leading, *each.shape[1:]), each.dtype), self._pages)

    def _batches(self, moves: Sequence[Move], *, from_host: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Sources and targets. Those of a batch lie in one memory each."""
        first_host = self._pool.pages
        for to_host in (True, False):
            left = [m for m in moves if (m.source >= first_host, m.target >= first_host) == (from_host, to_host)]
            while left:
                count = next(size for size in self._sizes if size <= len(left))
                sources, targets, _ = np.array(left[:count], np.int32).T
                left = left[count:]
                yield sources, targets

    def _rows(self, pages: np.ndarray) -> Int[np.ndarray, "count layers"]:
        return pages[:, None] + np.arange(self._pool.layers, dtype=np.int32) * self._pool.pages


@jax.jit
def _read(pages: Any, rows: Int[Array, "count layers"]) -> Any:
    return jax.tree.map(lambda each: each[rows], pages)


@functools.partial(jax.jit, donate_argnames="pages")
def _write(pages: Any, rows: Int[Array, "count layers"], contents: Any) -> Any:
    return jax.tree.map(lambda each, new: each.at[rows].set(new, unique_indices=True), pages, contents)
