"""Each token's routed experts. They are stored in pages beside its K and V, so a cached prefix has them too."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from mirjax.runtime.mesh import Grid
from mirjax.runtime.programs import Programs, ProgramSpec
from mirjax.scheduler import Spans
from mirjax_kernels import RaggedBatch

Routes = Int[Array, "pages page_size layers*chosen"]
# For each replica and row: a first position, and the experts of the tokens from there on.
Found = list[dict[int, tuple[int, Int[np.ndarray, "tokens layers chosen"]]]]
_READ_AT_ONCE = 1024


@jax.named_scope("routes")
def store_routes(
    routes: Routes,
    experts: Int[Array, "tokens layers chosen"],
    batch: RaggedBatch,
    owners: Int[Array, " tokens"],
    positions: Int[Array, " tokens"],
    live: Bool[Array, " tokens"],
) -> Routes:
    """Writes wherever the full-attention layers, whose `batch` this is, write K and V."""
    size = routes.shape[1]
    if batch.first_writes is not None:
        live &= positions >= batch.first_writes[owners]
    pages = jnp.where(live, batch.block_tables[owners, positions // size], len(routes))
    return routes.at[pages, positions % size].set(experts.reshape(len(experts), -1).astype(routes.dtype), mode="drop")


def routes_programs(block: Any, grid: Grid) -> dict[Hashable, ProgramSpec]:
    places = jax.ShapeDtypeStruct((_READ_AT_ONCE, 2), np.int32)
    return {"routes": ProgramSpec(_read, lambda: grid.spread((block, places)))}


def read_routes(
    programs: Programs, grid: Grid, routes: Routes, chosen: int, spans: Sequence[Spans], rows: Sequence[Sequence[int]]
) -> Callable[[], Found]:
    """Copies out what the rows' requests have not yet been given, after a step. The result waits for those copies.

    A row may stop early or reject drafts. The positions past its last token are then read again by its next step.
    """
    size = routes.shape[1]
    wanted = [
        {row: _places(replica, row, size) for row in its_rows} for replica, its_rows in zip(spans, rows, strict=True)
    ]
    nowhere = np.zeros((0, 2), np.int32)
    joined = [np.concatenate([nowhere, *(places for _, places in by_row.values())]) for by_row in wanted]
    total = max(math.ceil(max(map(len, joined)) / _READ_AT_ONCE), 1) * _READ_AT_ONCE
    padded = np.stack([np.pad(places, ((0, total - len(places)), (0, 0))) for places in joined])
    starts = range(0, total, _READ_AT_ONCE)
    parts = [programs.run("routes", routes, padded[:, at : at + _READ_AT_ONCE].reshape(-1, 2)) for at in starts]

    def wait() -> Found:
        found: Found = [{} for _ in spans]
        for replica, values in enumerate(np.concatenate(grid.fetch(parts), 1)):
            experts, start = values.reshape(total, -1, chosen), 0
            for row, (first, places) in wanted[replica].items():
                found[replica][row] = first, experts[start : start + len(places)].copy()
                start += len(places)
        return found

    return wait


def _places(spans: Spans, row: int, page_size: int) -> tuple[int, Int[np.ndarray, "tokens 2"]]:
    """A request's first position that no committed step has covered, and the page and offset of each from there on.

    A step that only recomputes has none, so a request keeps the experts that its tokens were sampled with.
    """
    span = spans.span(row)
    pages, written = span.state.table.pages, span.start + span.length + max(span.samples - 1, 0)
    # A window replay may skip some of the cached prefix.
    stop = min(max(written, span.state.table.read_only), len(pages) * page_size)
    positions = np.arange(span.state.scored, stop, dtype=np.int32)
    return span.state.scored, np.stack([pages[positions // page_size], positions % page_size], 1)


def _read(routes: Routes, places: Int[Array, "tokens 2"]) -> Int[Array, "tokens layers*chosen"]:
    return routes[places[:, 0], places[:, 1]]
