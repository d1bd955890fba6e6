"""Copies pages within the device, and to and from the host tier."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from mirjax.cache.pool import Move
from mirjax.pools import PoolSpec
from mirjax.runtime.programs import Programs, Recipe
from mirjax_kernels.attention.layout import Pages

Contents = Float[Array, "count layers kv_heads page_size two_dim"]
# Any number of pages splits into batches of these sizes, with no padding to transfer.
_BATCHES = (8, 1)


class Mover:
    """Serves one pool, and owns its host tier, whose pages are numbered after the device's."""

    def __init__(self, pool: PoolSpec, pages: Any) -> None:
        self._pages, self._num_pages = pages, pool.pages
        self._page = (pool.layers, *pages.shape[1:])
        self._host = np.empty((pool.host_pages, *self._page), pages.dtype)

    def recipes(self) -> dict[Hashable, Recipe]:
        def arguments(count: int, contents: bool) -> tuple[Any, ...]:
            data = [jax.ShapeDtypeStruct((count, *self._page), self._pages.dtype)] * contents
            return self._pages, jax.ShapeDtypeStruct((count, self._page[0]), np.int32), *data

        return {
            (self, function, count): (function, functools.partial(arguments, count, function is _write))
            for function in (_read, _write)
            for count in _BATCHES
        }

    def run(self, programs: Programs, pages: Pages, moves: Sequence[Move]) -> Pages:
        """Reads every source before it writes any target. `pages` is donated."""
        first_host = self._num_pages
        if not all(0 <= page < first_host + len(self._host) for move in moves for page in move[:2]):
            raise IndexError(f"a move names a page outside the pool of {first_host} and its host tier")

        def read(sources: np.ndarray) -> Any:
            if sources[0] >= first_host:
                return self._host[sources - first_host]
            return programs[self, _read, len(sources)](pages, self._rows(sources))

        from_host = [(targets, read(sources)) for sources, targets in self._batches(moves, from_host=True)]
        within = []
        for sources, targets in self._batches(moves, from_host=False):
            if targets[0] >= first_host:
                # At once, so that an eviction of the whole pool does not hold a second pool on the device.
                self._host[targets - first_host] = np.asarray(read(sources))
            else:
                within.append((targets, read(sources)))
        for targets, contents in from_host + within:
            if targets[0] >= first_host:
                self._host[targets - first_host] = contents
            else:
                pages = programs[self, _write, len(targets)](pages, self._rows(targets), contents)
        return pages

    def close(self) -> None:
        self._host = self._host[:0].copy()

    def _batches(self, moves: Sequence[Move], *, from_host: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Sources and targets. Those of a batch lie in one memory each."""
        for to_host in (True, False):
            left = [
                m for m in moves if (m.source >= self._num_pages, m.target >= self._num_pages) == (from_host, to_host)
            ]
            while left:
                count = next(size for size in _BATCHES if size <= len(left))
                sources, targets, _ = np.array(left[:count], np.int32).T
                left = left[count:]
                yield sources, targets

    def _rows(self, pages: np.ndarray) -> Int[np.ndarray, "count layers"]:
        return pages[:, None] + np.arange(self._page[0], dtype=np.int32) * self._num_pages


@jax.jit
def _read(pages: Pages, rows: Int[Array, "count layers"]) -> Contents:
    return pages[rows]


@functools.partial(jax.jit, donate_argnames="pages")
def _write(pages: Pages, rows: Int[Array, "count layers"], contents: Contents) -> Pages:
    return pages.at[rows].set(contents, unique_indices=True)
