"""Copies pages within the device, to and from the host tier, and out of the engine. A page may span several arrays."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from mirjax.kv_cache.page_pool import Move
from mirjax.kv_cache.pool_spec import PoolSpec
from mirjax.runtime.memory import pool_sharding
from mirjax.runtime.mesh import Grid, Seat
from mirjax.runtime.programs import Programs, ProgramSpec

# Any number of pages splits into batches of these sizes, with no padding to transfer.
_BATCHES = (8, 1)
_MOST_BATCH_BYTES = 2**28
# Each replica's page ids, all on the device or all in the host tier. -1 is padding.
Numbers = Int[np.ndarray, "replicas count"]


class Mover:
    """Copies the pages of one pool, and owns its host tier.

    `pages` has the shapes of the pool's shard on one device. Host pages are numbered after the device's.
    """

    def __init__(self, pool: PoolSpec, pages: Any, grid: Grid) -> None:
        self._pages, self._pool, self._grid, self._spec = pages, pool, grid, pool_sharding(pool)
        self._contents_spec = PartitionSpec(self._spec[0], None, *self._spec[1:])
        page_bytes = pool.page_bytes * grid.split.tensor
        self._sizes = [size for size in _BATCHES if size == 1 or size * page_bytes <= _MOST_BATCH_BYTES]
        self._host = {
            seat: [np.empty(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(self._blocks(pool.host_pages))]
            for seat in grid.seats.values()
        }

    def program_specs(self) -> dict[Hashable, ProgramSpec]:
        def arguments(count: int, contents: bool) -> tuple[Any, ...]:
            rows = self._grid.spread(jax.ShapeDtypeStruct((count, self._pool.layers), np.int32))
            shapes = self._grid.spread(self._pages, self._spec), rows
            return (*shapes, self.shapes(count)) if contents else shapes

        program_specs: dict[Hashable, ProgramSpec] = {}
        for count in self._sizes:
            program_specs[self, _read, count] = ProgramSpec(
                _read, functools.partial(arguments, count, False), self._contents_spec
            )
            program_specs[self, _write, count] = ProgramSpec(
                _write, functools.partial(arguments, count, True), self._spec, 0
            )
        return program_specs

    def run(self, programs: Programs, pages: Any, moves: Sequence[Sequence[Move]]) -> Any:
        """Runs each replica's moves, as if every source were read before any target is written. `pages` is donated."""
        first_host = self._pool.pages
        self._check(page for replica_moves in moves for move in replica_moves for page in move[:2])
        later = [(targets, self._load(programs, pages, sources)) for sources, targets in self._batches(moves, True)]
        unread = [{move.source for move in replica_moves if move.source < first_host} for replica_moves in moves]
        for sources, targets in self._batches(moves, False):
            # Write right away where that is safe, so that many moves do not stage a second pool on the device.
            if all(map(set.isdisjoint, unread, targets.tolist())):
                pages = self._store(programs, pages, targets, self._load(programs, pages, sources))
            else:
                later.append((targets, self._load(programs, pages, sources)))
        for targets, contents in later:
            pages = self._store(programs, pages, targets, contents)
        return pages

    def export(self, programs: Programs, pages: Any, replica: int, numbers: Sequence[int]) -> Iterator[Any]:
        """Yields copies of one replica's pages, in `batches`. The other replicas' shards are padding."""
        return (self._load(programs, pages, sources) for sources in self._of_one(replica, numbers))

    def insert(self, programs: Programs, pages: Any, replica: int, numbers: Sequence[int], contents: Any) -> Any:
        """The reverse of `export`. `pages` is donated."""
        for targets, batch in zip(self._of_one(replica, numbers), contents, strict=True):
            pages = self._store(programs, pages, targets, batch)
        return pages

    def batches(self, count: int) -> list[int]:
        sizes: list[int] = []
        for size in self._sizes:
            sizes, count = sizes + [size] * (count // size), count % size
        return sizes

    def shapes(self, count: int, grid: Grid | None = None) -> Any:
        """The shapes of a copy of `count` pages per replica, outside the pool."""
        return (grid or self._grid).spread(self._blocks(count), self._contents_spec)

    def close(self) -> None:
        self._host = {}

    def _blocks(self, count: int) -> Any:
        leading = count, self._pool.layers
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*leading, *leaf.shape[1:]), leaf.dtype), self._pages)

    def _check(self, numbers: Iterable[int]) -> None:
        if not all(0 <= page < self._pool.pages + self._pool.host_pages for page in numbers):
            raise IndexError(f"a move names a page outside the pool of {self._pool.pages} and its host tier")

    def _load(self, programs: Programs, pages: Any, sources: Numbers) -> Any:
        if sources.max() < self._pool.pages:
            return programs.run((self, _read, sources.shape[1]), pages, self._rows(sources))
        shapes, structure = jax.tree.flatten(self.shapes(sources.shape[1]))

        def block(leaf: int, seat: Seat) -> np.ndarray:
            return self._host[seat][leaf][np.maximum(sources[seat[0]] - self._pool.pages, 0)]

        arrays = [self._grid.assemble(like, functools.partial(block, n)) for n, like in enumerate(shapes)]
        return jax.tree.unflatten(structure, arrays)

    def _store(self, programs: Programs, pages: Any, targets: Numbers, contents: Any) -> Any:
        if targets.max() < self._pool.pages:
            return programs.run((self, _write, targets.shape[1]), pages, self._rows(targets), contents)
        for leaf, array in enumerate(jax.tree.leaves(contents)):
            for seat, block in self._grid.blocks(array).items():
                if count := (ids := targets[seat[0]])[ids >= 0].size:
                    self._host[seat][leaf][ids[:count] - self._pool.pages] = np.asarray(block)[:count]
        return pages

    def _batches(self, moves: Sequence[Sequence[Move]], from_host: bool) -> Iterator[tuple[Numbers, Numbers]]:
        """Yields batches of sources and targets. The replicas copy together, and one with fewer moves is padded."""
        first_host = self._pool.pages
        for to_host in (True, False):
            kind, start = (from_host, to_host), 0
            selected = (
                [m[:2] for m in replica_moves if (m.source >= first_host, m.target >= first_host) == kind]
                for replica_moves in moves
            )
            pairs = np.array(list(itertools.zip_longest(*selected, fillvalue=(-1, -1))), np.int32)
            for size in self.batches(len(pairs)):
                sources, targets = pairs[start : (start := start + size)].T
                yield sources, targets

    def _of_one(self, replica: int, numbers: Sequence[int]) -> Iterator[Numbers]:
        """Batches one replica's page ids, which are all on the device or all on the host.

        Other replicas get padding.
        """
        self._check(numbers)
        whole, start = np.full((self._grid.split.replicas, len(numbers)), -1, np.int32), 0
        whole[replica] = numbers
        for size in self.batches(len(numbers)):
            yield whole[:, start : (start := start + size)]

    def _rows(self, numbers: Numbers) -> Int[np.ndarray, "count layers"]:
        """The pool's row for each page and layer.

        Padding gets distinct rows past the end, as indices must be unique.
        """
        layers, size, pages = self._pool.layers, self._pool.pages, numbers.reshape(-1, 1)
        rows = pages + np.arange(layers, dtype=np.int32) * size
        return np.where(pages < 0, layers * size + np.arange(rows.size, dtype=np.int32).reshape(rows.shape), rows)


def _read(pages: Any, rows: Int[Array, "count layers"]) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], pages)


def _write(pages: Any, rows: Int[Array, "count layers"], contents: Any) -> Any:
    return jax.tree.map(lambda leaf, new: leaf.at[rows].set(new, unique_indices=True, mode="drop"), pages, contents)
