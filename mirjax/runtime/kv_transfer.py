"""Exports and imports KV-cache pages, for a hand-over, a snapshot or a fork.

A `Parcel` has a list of batches of pages for each pool of each model. Its arrays are on one replica's devices, or on
the host. Their shapes cover all of a replica's heads, so an engine that shards heads differently can import them.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from mirjax.kv_cache.pool_spec import PoolSpec
from mirjax.kv_cache.specs import OwnSpec, RecurrentSpec
from mirjax.runtime.mesh import Grid
from mirjax.runtime.runner import Runner

Parcel = list[list[Any]]
# For each pool, some of its pages, all on the device or all in the host tier.
Pages = Sequence[Sequence[int]]
Numbers = TypeVar("Numbers", range, list[int])


def export(runners: Sequence[Runner], replica: int, pages: Pages, *, to_host: bool = False) -> Parcel:
    """Copies pages out of the pools.

    With `to_host`, the result is in NumPy arrays, and every process gets all of it.
    """
    parcel = []
    for runner, pool in _pools(runners):
        grid = runner.placement
        batches = runner.movers[pool].export(runner.programs, runner.allocate().pages[pool], replica, pages[pool])
        if to_host:
            parcel.append([jax.tree.map(lambda array: array[replica].copy(), grid.fetch(batch)) for batch in batches])
        else:
            pairs = zip(batches, _shapes(runner, pool, replica, len(pages[pool])), strict=True)
            parcel.append(
                [jax.tree.map(lambda *leaves, grid=grid: _narrow(grid, replica, *leaves), *pair) for pair in pairs]
            )
    return parcel


def insert(runners: Sequence[Runner], replica: int, pages: Pages, parcel: Parcel) -> None:
    """Writes a parcel to these pages. If it raises, the KV cache's contents are lost."""
    for (runner, pool), batches in zip(_pools(runners), parcel, strict=True):
        grid, mover, state = runner.placement, runner.movers[pool], runner.allocate()
        pairs = zip(batches, map(mover.shapes, mover.batches(len(pages[pool]))), strict=True)
        contents = (jax.tree.map(lambda *leaves, grid=grid: _widen(grid, replica, *leaves), *pair) for pair in pairs)
        runner.replace_pool(pool, mover.insert(runner.programs, state.pages[pool], replica, pages[pool], contents))


def copy(sources: Sequence[Runner], targets: Sequence[Runner], replica: int, pages: Pages) -> None:
    """Copies pages to the same page ids in an engine on the same mesh. Only one batch at a time is staged."""
    for (source, pool), (target, _) in zip(_pools(sources), _pools(targets), strict=True):
        contents = source.movers[pool].export(source.programs, source.allocate().pages[pool], replica, pages[pool])
        filled = target.movers[pool].insert(
            target.programs, target.allocate().pages[pool], replica, pages[pool], contents
        )
        target.replace_pool(pool, filled)


def in_parts(pools: Sequence[PoolSpec], pages: Sequence[Numbers], most_bytes: int) -> Iterator[list[Numbers]]:
    """Splits a transfer into parts of up to about `most_bytes` per device, each with an even share of every pool."""
    parts = -(-sum(len(ids) * pool.page_bytes for pool, ids in zip(pools, pages, strict=True)) // most_bytes)
    for part in range(parts):
        yield [ids[len(ids) * part // parts : len(ids) * (part + 1) // parts] for ids in pages]


def shapes(runners: Sequence[Runner], replica: int, counts: Sequence[int]) -> Parcel:
    """The shapes of a parcel with `counts` pages per pool, on the replica's devices."""
    return [_shapes(runner, pool, replica, counts[pool]) for runner, pool in _pools(runners)]


def layout(runners: Sequence[Runner]) -> list[str]:
    """Describes the page format of each pool. Two engines can exchange pages if their layouts are equal."""
    described = []
    for runner, number in _pools(runners):
        pool, grid = runner.config.pools[number], runner.placement
        arrays = jax.tree.leaves(runner.movers[number].shapes(1, grid.replica(0)))
        facts = [f"{pool.kind} pages of {pool.page_size} tokens", *(f"{a.dtype}{list(a.shape[1:])}" for a in arrays)]
        if pool.window:
            facts.append(f"a window of {pool.window} beside {pool.keep_tokens} kept tokens")
        if isinstance(pool.specs[0], RecurrentSpec | OwnSpec):
            facts.append(f"split {grid.split.tensor} ways")  # A state's parts lie end to end on each device.
        facts += [f"for {spec.name}" for spec in pool.specs if isinstance(spec, OwnSpec)]
        described.append(", ".join(facts))
    return described


def _pools(runners: Sequence[Runner]) -> Iterator[tuple[Runner, int]]:
    """Yields each runner with each of its pool indices. A draft model's one pool uses the target's first page ids."""
    return ((runner, pool) for runner in runners for pool in range(len(runner.movers)))


def _shapes(runner: Runner, pool: int, replica: int, count: int) -> list[Any]:
    mover, grid = runner.movers[pool], runner.placement.replica(replica)
    return [mover.shapes(size, grid) for size in mover.batches(count)]


def _narrow(grid: Grid, replica: int, array: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    blocks = grid.blocks(array)
    return grid.replica(replica).assemble(like, lambda seat: blocks[replica, seat[1]])


def _widen(grid: Grid, replica: int, array: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    if isinstance(array, np.ndarray):
        ways = grid.split.tensor if like.sharding.spec[2:] else 1
        blocks: dict[int, Any] = dict(enumerate(np.split(array, ways, axis=2) * (grid.split.tensor // ways)))
    else:
        replica_grid = grid.replica(replica)
        array = jax.device_put(array, like.sharding.update(mesh=replica_grid.mesh))
        blocks = {shard: block for (_, shard), block in replica_grid.blocks(array).items()}
    return grid.assemble(like, lambda seat: blocks[seat[1]] if seat[0] == replica else None)
