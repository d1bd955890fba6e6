"""The XLA back end on a GPU, where every test of a loop of unknown length costs a host sync.

A pass, over the decodes or over the prefill chunks, is a list of equal loop iterations, called trips here. One
`lax.switch` picks the shortest of a few fixed-length loops that covers the list, and the spare trips do nothing. So a
pass costs one host sync, its time is proportional to the visible keys, and only one trip's keys are ever gathered. The
lists depend on no layer's values, so unrolled layers share them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from mirjax_kernels.attention.layout import Queries, expand
from mirjax_kernels.attention.xla_blocks import Call, Keys, Softmax, Tiles, Tiling, View, cut_tiles, whole_pages

DECODE_SCOPE, PREFILL_SCOPE = "attention_decode", "attention_prefill"
# Each loop is compiled for each layer. So their lengths double only this many times, and then grow fourfold.
_DOUBLINGS = 4


class Trips(NamedTuple):
    """The work of a pass. In each trip, each lane takes one block of one tile's keys. A tile that ends at 0 is idle."""

    tiles: Tiles  # Like the other arrays, these are `[trips, lanes]`.
    # Whether the block is one of the kept keys, and its index among the blocks of its kind.
    kept: Bool[Array, "trips lanes"]
    block: Int[Array, "trips lanes"]
    # The number of blocks in the run that ends with this one, or 0 if no run ends here.
    run: Int[Array, "trips lanes"]
    # In a prefill, whether a run begins with this block.
    begins: Bool[Array, "trips lanes"] | None


class Pass(NamedTuple):
    """The plan of a pass: its trips and their tiling, the lengths of its loops, and the loop that it needs."""

    trips: Trips
    tiling: Tiling
    lengths: tuple[int, ...]
    branch: Int[Array, ""]


def attend(call: Call, decode: Tiling, prefill: Tiling | None) -> Queries:
    """Attends for the decodes and, given a `prefill` tiling, for the prefill chunks."""
    out, batch, tokens = jnp.zeros_like(call.q), call.keys.batch, len(call.q)
    passes = plan(call.keys, tokens, call.page_size, decode, prefill)

    work = passes[DECODE_SCOPE]
    # The first trip reads none of the blocks before it, so any values serve.
    start = call.start(len(batch.query_lens), 1), call.start(work.tiling.tiles, 1)
    softmax, _ = _run(DECODE_SCOPE, _decode_trip, call, work, start)
    out = call.finish(out, jnp.where(batch.query_lens == 1, batch.query_starts, tokens)[:, None], softmax)
    if prefill is not None:
        work = passes[PREFILL_SCOPE]
        out, _ = _run(PREFILL_SCOPE, _prefill_trip, call, work, (out, call.start(*work.tiling[:2])))
    return out


def plan(keys: Keys, tokens: int, page_size: int, decode: Tiling, prefill: Tiling | None) -> dict[str, Pass]:
    """Each pass, by the name of the scope around its switch."""
    passes = {DECODE_SCOPE: _plan_decodes(keys, tokens, page_size, decode)}
    if prefill is not None:
        passes[PREFILL_SCOPE] = _plan_prefills(keys, tokens, page_size, prefill)
    return passes


def _plan_decodes(keys: Keys, tokens: int, page_size: int, tiling: Tiling) -> Pass:
    """Distributes all the requests' blocks over the lanes, so that a long context does not hold up short ones.

    A request's blocks are cut into runs of as many as there are lanes, counted from its first. A whole run is one trip.
    The shorter last runs follow end to end, and may go on into the next trip. So no trip ends two runs of one request.
    """
    batch, requests = keys.batch, min(len(keys.batch.query_lens), tokens)
    # Two trips give each request a block. XLA would inline a loop of one trip, and might then round otherwise.
    lanes = min(tiling.tiles, max(-(-requests // 2), 2))
    tiling, most_blocks = _fit(keys, page_size, tiling._replace(tiles=lanes))
    lengths = _lengths(shortest=2, most=-(-requests * most_blocks // lanes))

    ends = jnp.where(batch.query_lens == 1, batch.context_lens, 0)
    tiles = Tiles(jnp.arange(len(ends)), batch.query_starts, batch.context_lens - 1, ends)
    kept_blocks, other_blocks = _count_blocks(keys, tiles, page_size, tiling)
    blocks = kept_blocks + other_blocks
    whole_runs, rest = jnp.divmod(blocks, lanes)

    trip, lane = jnp.arange(lengths[-1])[:, None], jnp.arange(lanes)
    run_owner, nth_run = (field[:, None] for field in expand(whole_runs, lengths[-1]))
    # The last entry of this list is always spare, and serves all the trips past the end.
    item = (trip - whole_runs.sum()) * lanes + lane
    rest_owner, nth = (field.at[item].get(mode="clip") for field in expand(rest, requests * (lanes - 1) + 1))
    whole = trip < whole_runs.sum()
    owner = jnp.where(whole, run_owner, rest_owner)
    place, run = jnp.where(whole, lane, nth), jnp.where(whole, lanes, rest[owner])
    block = jnp.where(whole, nth_run, whole_runs[owner]) * lanes + place

    tiles = jax.tree.map(lambda field: field[owner], tiles)
    tiles = tiles._replace(end=jnp.where(place < run, tiles.end, 0))
    kept = block < kept_blocks[owner]
    block = jnp.where(kept, block, block - kept_blocks[owner])
    trips = Trips(tiles, kept, block, jnp.where(place == run - 1, run, 0), begins=None)
    return Pass(trips, tiling, lengths, _branch(lengths, -(-blocks.sum() // lanes)))


def _plan_prefills(keys: Keys, tokens: int, page_size: int, tiling: Tiling) -> Pass:
    """Gives each tile of a group a lane, in which it walks all its blocks as one run.

    A tile's softmax is large, so merging it across lanes would cost more than the few lanes can waste.
    """
    most_tiles = min(len(keys.batch.query_lens), tokens // 2) + tokens // tiling.queries
    lanes = min(tiling.tiles, most_tiles)
    tiling, most_blocks = _fit(keys, page_size, tiling._replace(tiles=lanes))
    groups = -(-most_tiles // lanes)
    # One of the loops fits the commonest step exactly: a new prompt that fills it.
    prompt = sum(min(-(-end // tiling.keys), most_blocks) for end in range(tokens, 0, -lanes * tiling.queries))
    lengths = _lengths(shortest=prompt, most=groups * most_blocks, halvings=1)

    tiles, _ = cut_tiles(keys.batch, keys.batch.query_lens > 1, tiling.queries, groups * lanes)
    kept_blocks, other_blocks = (
        count.reshape(groups, lanes).max(1) for count in _count_blocks(keys, tiles, page_size, tiling)
    )
    blocks = kept_blocks + other_blocks
    group, block = expand(blocks, lengths[-1])
    kept = block < kept_blocks[group]
    by_trip = (
        kept,
        jnp.where(kept, block, block - kept_blocks[group]),
        jnp.where(block == blocks[group] - 1, blocks[group], 0),
        block == 0,
    )
    tiles = jax.tree.map(lambda field: field.reshape(groups, lanes)[group], tiles)
    trips = Trips(tiles, *(jnp.broadcast_to(field[:, None], tiles.end.shape) for field in by_trip))
    return Pass(trips, tiling, lengths, _branch(lengths, blocks.sum()))


def _fit(keys: Keys, page_size: int, tiling: Tiling) -> tuple[Tiling, int]:
    """The tiling with blocks of whole pages, no longer than a window needs, and the most blocks that a tile has."""
    sight, size = keys.sight, whole_pages(tiling.keys, page_size)
    span = table = keys.batch.block_tables.shape[1] * page_size
    if sight.window is not None:
        span = (page_size - 1) + (sight.window - 1) + tiling.queries
        size = min(size, -(-span // page_size) * page_size)
    return tiling._replace(keys=size), -(-min(sight.keep_tokens, table) // size) - (-min(span, table) // size)


def _count_blocks(keys: Keys, tiles: Tiles, page_size: int, tiling: Tiling) -> tuple[Array, Array]:
    """How many blocks of kept keys each tile has, and how many of the others."""
    kept, other = (
        jnp.where(view.starts[:, 0] < view.ends[:, -1], -(-view.span(page_size) // tiling.keys), 0)
        for view in keys.views(tiles, tiling.queries, group=1)
    )
    return kept, other


def _lengths(*, shortest: int, most: int, halvings: int = 0) -> tuple[int, ...]:
    """The trips of each loop, from none to at least `most`."""
    lengths = [0, *sorted({-(-shortest // 2**times) for times in range(halvings + 1)})]
    while lengths[-1] < most:
        lengths.append(min(lengths[-1] * (2 if len(lengths) <= _DOUBLINGS + 1 else 4), most))
    return tuple(lengths)


def _branch(lengths: tuple[int, ...], needed: Int[Array, ""]) -> Int[Array, ""]:
    return (needed > np.array(lengths[:-1])).sum()


def _run(scope: str, trip: Callable[..., Any], call: Call, work: Pass, carry: Any) -> Any:
    """Takes `carry` through the loop that `work` needs."""
    # One array, so that a trip needs one slice.
    fields, structure = jax.tree.flatten(work.trips)
    table = jnp.stack(fields, axis=1).astype(jnp.int32)

    @jax.jit  # All the loops share one trace.
    def step(index: Int[Array, ""], carry: Any) -> Any:
        row = lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)
        return trip(call, work.tiling, jax.tree.unflatten(structure, list(row)), *carry)

    def loop(length: int, carry: Any) -> Any:
        return lax.fori_loop(0, length, step, carry) if length else carry

    with jax.named_scope(scope):
        return lax.switch(work.branch, [functools.partial(loop, length) for length in work.lengths], carry)


def _visit(call: Call, tiling: Tiling, trip: Trips, softmax: Softmax | None) -> Softmax:
    """Adds each lane's block to its softmax."""
    tokens = trip.tiles.tokens(tiling.queries, len(call.q))
    kept_view, view = call.keys.views(trip.tiles, tiling.queries, call.group)
    q = call.queries(tokens)
    if call.keys.sight.keep_tokens:
        view = View(*(jnp.where(trip.kept[:, None], *pair) for pair in zip(kept_view, view, strict=True)))
        q = jnp.where(trip.kept[:, None, None, None], call.queries(tokens, kept=True), q)
    return call.visit(trip.tiles, q, view, tiling.keys, trip.block[:, None], softmax)


def _decode_trip(
    call: Call, tiling: Tiling, trip: Trips, by_request: Softmax, before: Softmax
) -> tuple[Softmax, Softmax]:
    """Attends to each lane's block alone, and adds each run that ends here to its request's softmax.

    The terms of that sum are ordered by their index in the run, whichever lanes and trips had them, and runs are added
    in order. So a request's result does not depend on the others in its batch, which batch invariance relies on.
    """
    lanes, blocks = tiling.tiles, _visit(call, tiling, trip, None)
    terms = jax.tree.map(
        lambda before, now, so_far: jnp.concatenate([before, now, so_far.at[trip.tiles.row].get(mode="clip")]),
        before,
        blocks,
        by_request,
    )
    # A lane's terms are its run's blocks from the last, and then its request's softmax so far. That also stands in,
    # with no weight, for the blocks that a short run lacks, since another request's might be NaN.
    lane, back = jnp.arange(lanes)[:, None], jnp.arange(lanes + 1)
    in_run = back < trip.run[:, None]
    index = jnp.where(in_run, lanes + lane - back, 2 * lanes + lane)
    terms = jax.tree.map(lambda field: field.at[index].get(mode="clip"), terms)
    peak = terms.peak.max(1)
    weights = jnp.where((in_run | (back == lanes))[..., None, None, None], jnp.exp(terms.peak - peak[:, None]), 0)
    merged = Softmax(peak, (terms.total * weights).sum(1), (terms.weighted * weights).sum(1))
    rows = jnp.where(trip.run > 0, trip.tiles.row, len(by_request.peak))
    return jax.tree.map(lambda whole, part: whole.at[rows].set(part, mode="drop"), by_request, merged), blocks


def _prefill_trip(call: Call, tiling: Tiling, trip: Trips, out: Queries, softmax: Softmax) -> tuple[Queries, Softmax]:
    """Adds each lane's block to its tile's softmax, and writes the tiles that end here."""
    assert trip.begins is not None
    restart = functools.partial(jnp.where, trip.begins[:, None, None, None])
    softmax = _visit(call, tiling, trip, jax.tree.map(restart, call.start(*tiling[:2]), softmax))
    tokens = jnp.where(trip.run[:, None] > 0, trip.tiles.tokens(tiling.queries, len(out)), len(out))
    return call.finish(out, tokens, softmax), softmax
