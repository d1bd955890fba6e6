"""Which keys a tile of the Mosaic GPU kernel visits, and the ring of shared-memory buffers that loads them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Int

from mirjax_kernels.attention.layout import Sight
from mirjax_kernels.mosaic_gpu import Generation, Ref

Scalar = Int[Array, ""]


class Tiles(NamedTuple):
    """A tile is consecutive rows of one request; one with `key_end` 0 is unused."""

    request: Int[Array, " tiles"]
    first_band: Int[Array, " tiles"]
    # How many bands hold rows of this request. The rest of the tile is computed and dropped.
    bands: Int[Array, " tiles"]
    # Row `i` of the tile is a query at position `(rank + i) // group`.
    rank: Int[Array, " tiles"]
    # The first key past the kept ones that any row sees, or None if no option can move it from 0.
    key_start: Int[Array, " tiles"] | None
    # One past the last key that any live row sees.
    key_end: Int[Array, " tiles"]


class Tasks(NamedTuple):
    """The work list. A task is a run of one tile's steps, and one with no steps is unused."""

    tile: Tiles
    # This and `part` are None if no tile can be split.
    first_step: Int[Array, " tasks"] | None
    stop_step: Int[Array, " tasks"]
    # The part that takes the result, or -1 if the task has all its tile's steps.
    part: Int[Array, " tasks"] | None


class Span(NamedTuple):
    """A step's keys begin at `first`, and only those from `start` to `end` count. None is no limit."""

    first: Scalar
    start: Scalar | None
    end: Scalar
    window: Scalar | None

    def overhangs(self, keys: int) -> Bool[Array, ""]:
        """Whether a step of `keys` keys has any that do not count."""
        past_end = self.first + keys > self.end
        return past_end if self.start is None else past_end | (self.first < self.start)

    def counts(self, slots: Int[Array, "..."]) -> Bool[Array, "..."]:
        """Whether the key in each of these slots of the step counts."""
        before_end = slots < self.end - self.first
        return before_end if self.start is None else before_end & (slots >= self.start - self.first)


class Walk:
    """A tile's steps of `keys` keys: those over the kept keys, then those from `key_start` on.

    A step is made of pieces, each within one page, and begins at the edge of one. A page that holds keys of both
    kinds is visited by both kinds of step. The kernel walks one tile, and the plan many at once.
    """

    def __init__(self, tile: Tiles, sight: Sight, keys: int, page_size: int) -> None:
        self.tile, self.keys, self.page_size, self.piece = tile, keys, page_size, math.gcd(keys, page_size)
        # Capped, so that a huge window cannot overflow when it is counted in rows.
        self.window = None if sight.window is None else jnp.minimum(sight.window, tile.key_end)
        self.kept_end = jnp.minimum(sight.keep_tokens, tile.key_end) if sight.keep_tokens else None
        self.kept_steps = 0 if self.kept_end is None else pl.cdiv(self.kept_end, keys)
        self.origin = 0 if tile.key_start is None else divide(tile.key_start, self.piece)[0] * self.piece
        length = tile.key_end - self.origin
        if tile.key_start is not None:
            length = jnp.where(tile.key_start < tile.key_end, length, 0)
        self.steps = self.kept_steps + pl.cdiv(length, keys)

    def span(self, step: Scalar) -> Span:
        """The keys of a step, which may lie past the last step."""
        later = Span(
            self.origin + (step - self.kept_steps) * self.keys, self.tile.key_start, self.tile.key_end, self.window
        )
        if self.kept_end is None:
            return later
        # A window as long as the context hides nothing.
        kept = step * self.keys, 0, self.kept_end, None if self.window is None else self.tile.key_end
        return jax.tree.map(functools.partial(jnp.where, step < self.kept_steps), Span._make(kept), later)

    def pieces(self, step: Scalar) -> list[tuple[Scalar, Scalar]]:
        """The table entry of each of a step's pieces, and which piece of that page it is."""
        span = self.span(step)
        # Pieces past the end repeat the last: the signal gets its count, and no dead table entry is read.
        first, last = divide(span.first, self.piece)[0], pl.cdiv(span.end, self.piece) - 1
        pieces = [jnp.minimum(first + i, last) for i in range(self.keys // self.piece)]
        return [divide(piece, self.page_size // self.piece) for piece in pieces]


@dataclasses.dataclass(frozen=True)
class Ring:
    """Streams a block's K and V through shared memory. Its step `s` uses buffer and signal `s % stages`.

    Steps are counted from the block's first. The compiler then knows that all threads use the same buffer, which
    saves registers.

    A step is copied in equal pieces, each within one page. Its signal is given when all have arrived, and is awaited
    before the buffer's next fetch, so none is skipped.

    `buffers` is one array for K and V side by side, or one for K and one for a slice of V. `columns` has the columns of
    a page that each takes.
    """

    generation: Generation
    pages: Ref
    block_tables: Ref
    buffers: Sequence[Ref]
    columns: Sequence[pl.Slice | slice]
    signals: Ref
    walk: Walk
    first_step: Scalar | int
    steps: Scalar
    # Page `p` of the table is `pages[origin + p * kv_heads]`, for this layer and K/V head.
    origin: Scalar
    kv_heads: int

    @property
    def stages(self) -> int:
        return self.buffers[0].shape[0]

    def locate(self, step: Scalar) -> list[tuple[Scalar, Scalar]]:
        """The page of each of a step's pieces, and which piece of that page it is."""
        pieces = self.walk.pieces(self.first_step + step)
        return [(self.block_tables[self.walk.tile.request, entry], part) for entry, part in pieces]

    def fetch(self, step: Scalar, pieces: list[tuple[Scalar, Scalar]]) -> None:
        _, stage = divide(step, self.stages)
        piece = self.walk.piece
        for i, (page, part) in enumerate(pieces):
            slots = self.origin + page * self.kv_heads, pl.ds(part * piece, piece)
            for buffers, columns in zip(self.buffers, self.columns, strict=True):
                target = buffers.at[stage, pl.ds(i * piece, piece)]
                self.generation.fetch(self.pages.at[*slots, columns], target, self.signals, stage)

    def wait(self, step: Scalar) -> tuple[Ref, Ref]:
        """Waits for a step's keys and values, and returns them."""
        _, stage = divide(step, self.stages)
        self.generation.wait(self.signals, stage, *self.copies_after(step))
        return self.keys_and_values([buffers.at[stage] for buffers in self.buffers])

    def keys_and_values(self, buffers: Sequence[Ref]) -> tuple[Ref, Ref]:
        """The keys and the values in one step's buffers."""
        if len(buffers) == 2:
            return buffers[0], buffers[1]
        dim = self.pages.shape[-1] // 2
        return buffers[0].at[:, :dim], buffers[0].at[:, dim:]

    def copies_after(self, step: Scalar | int) -> tuple[int, Bool[Array, ""]]:
        """How many copies fill the other buffers while a step is awaited, and whether there are steps for them all."""
        copies = self.walk.keys // self.walk.piece * len(self.buffers)
        return (self.stages - 1) * copies, step + self.stages <= self.steps


def divide(x: Scalar, divisor: int) -> tuple[Scalar, Scalar]:
    """`divmod` for `x >= 0`, without the sign corrections of `//` and `%`."""
    return lax.div(x, jnp.int32(divisor)), lax.rem(x, jnp.int32(divisor))
