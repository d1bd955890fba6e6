"""Exports and imports KV-cache pages, for a hand-over, a snapshot or a fork.

A `Parcel` has a list of batches of pages for each store of each model. Its arrays are on one replica's devices, or on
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
    for runner, store, pool in _stores(runners):
        grid = runner.placement
        batches = runner.movers[store].export(runner.programs, runner.caches().pages[store], replica, pages[pool])
        if to_host:
            parcel.append([jax.tree.map(lambda array: array[replica].copy(), grid.fetch(batch)) for batch in batches])
        else:
            pairs = zip(batches, _shapes(runner, store, replica, len(pages[pool])), strict=True)
            parcel.append(
                [jax.tree.map(lambda *leaves, grid=grid: _narrow(grid, replica, *leaves), *pair) for pair in pairs]
            )
    return parcel


def insert(runners: Sequence[Runner], replica: int, pages: Pages, parcel: Parcel) -> None:
    """Writes a parcel to these pages. If it raises, the KV cache's contents are lost."""
    for (runner, store, pool), batches in zip(_stores(runners), parcel, strict=True):
        grid, mover, state = runner.placement, runner.movers[store], runner.caches()
        pairs = zip(batches, map(mover.shapes, mover.batches(len(pages[pool]))), strict=True)
        contents = (jax.tree.map(lambda *leaves, grid=grid: _widen(grid, replica, *leaves), *pair) for pair in pairs)
        runner.replace_store(store, mover.insert(runner.programs, state.pages[store], replica, pages[pool], contents))


def copy(sources: Sequence[Runner], targets: Sequence[Runner], replica: int, pages: Pages) -> None:
    """Copies pages to the same page ids in an engine on the same mesh. Only one batch at a time is staged."""
    for (source, store, pool), (target, *_) in zip(_stores(sources), _stores(targets), strict=True):
        contents = source.movers[store].export(source.programs, source.caches().pages[store], replica, pages[pool])
        filled = target.movers[store].insert(
            target.programs, target.caches().pages[store], replica, pages[pool], contents
        )
        target.replace_store(store, filled)


def in_parts(pools: Sequence[PoolSpec], pages: Sequence[Numbers], most_bytes: int) -> Iterator[list[Numbers]]:
    """Splits a transfer into parts of up to about `most_bytes` per device, each with an even share of every pool."""
    parts = -(-sum(len(ids) * pool.page_bytes for pool, ids in zip(pools, pages, strict=True)) // most_bytes)
    for part in range(parts):
        yield [ids[len(ids) * part // parts : len(ids) * (part + 1) // parts] for ids in pages]


def shapes(runners: Sequence[Runner], replica: int, counts: Sequence[int]) -> Parcel:
    """The shapes of a parcel with `counts` pages per pool, on the replica's devices."""
    return [_shapes(runner, store, replica, counts[pool]) for runner, store, pool in _stores(runners)]


def layout(runners: Sequence[Runner]) -> list[str]:
    """Describes the page format of each store. Two engines can exchange pages if their layouts are equal."""
    described = []
    for runner, store, _ in _stores(runners):
        (_, pool), grid = runner.config.stores[store], runner.placement
        arrays = jax.tree.leaves(runner.movers[store].shapes(1, grid.replica(0)))
        facts = [f"{pool.kind} pages of {pool.page_size} tokens", *(f"{a.dtype}{list(a.shape[1:])}" for a in arrays)]
        if pool.kv_cache_dtype:
            facts.append(f"kv_cache_dtype={pool.kv_cache_dtype}")
        if pool.window:
            facts.append(f"a window of {pool.window} beside {pool.keep_tokens} kept tokens")
        if isinstance(pool.specs[0], RecurrentSpec | OwnSpec):
            facts.append(f"split {grid.split.tensor} ways")  # A state's parts lie end to end on each device.
        facts += [f"for {spec.name}" for spec in pool.specs if isinstance(spec, OwnSpec)]
        described.append(", ".join(facts))
    return described


def _stores(runners: Sequence[Runner]) -> Iterator[tuple[Runner, int, int]]:
    """Yields each runner with the number of each store and of its pool. A draft model's has the target's first pool."""
    for runner in runners:
        for store in range(len(runner.movers)):
            yield runner, store, runner.config.stores[store][0]


def _shapes(runner: Runner, store: int, replica: int, count: int) -> list[Any]:
    mover, grid = runner.movers[store], runner.placement.replica(replica)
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
