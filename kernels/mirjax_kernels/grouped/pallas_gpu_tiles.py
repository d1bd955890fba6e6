"""The sizes of the Mosaic GPU kernel's tiles, and the tile that each block of its grid takes.

A block finds its tile from the running sum of the group sizes alone, so XLA plans nothing else. The same code runs on
a block's scalars in the kernel, and on NumPy arrays of all blocks to count the copies.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from mirjax_kernels.grouped.weights import GroupedShape
from mirjax_kernels.mosaic_gpu import ROW_ALIGNMENT

# A scalar in the kernel, or a NumPy array with an entry for each block. It is never negative.
Index = Any

# Outputs are addressed in strips of this many, and inputs are multiplied in steps of a multiple of it.
STRIP = 64

# Mosaic rounds each buffer in shared memory up to this.
_BUFFER_ALIGNMENT = 1024
# The system keeps 1 KiB of shared memory for each block, and the signals take a little.
_SPARE_BYTES = 1024 + 128
_MOST_STAGES = 8
# The rows of scales and of zero points that a block holds at once. On their way in, each takes a thread a register.
_MOST_WINDOW_ROWS = 48


class TileSizes(NamedTuple):
    """A tile is `width` outputs of some rows, and sums `depth` inputs at a step, from a ring of `stages` buffers.

    Its number of rows is the first of `heights` that holds its part of a group. So the few rows by which a group
    overflows a tall tile do not cost a second tall one.

    Attributes:
        steps: Those of one block. Several blocks may each sum a part of the inputs.
        window: The steps whose scales and zero points are in shared memory together.
    """

    heights: tuple[int, ...]
    width: int
    depth: int
    stages: int
    steps: int
    window: int

    @property
    def rows(self) -> int:
        return self.heights[-1]


def choose_sizes(shape: GroupedShape, typical_size: float, shared_bytes: int) -> TileSizes:
    """The tile sizes for a decode, a large decode or a prefill, on a GPU that gives a block `shared_bytes`.

    They depend on neither the rows nor the groups, so a start-up check of a few groups meets every choice.
    """
    heights = (16,) if typical_size <= 6 else (32, 64) if typical_size <= 48 else (32, 128)
    return sizes_for(shape, heights, shared_bytes)


def sizes_for(shape: GroupedShape, heights: tuple[int, ...], shared_bytes: int, splits: int = 1) -> TileSizes:
    """The other sizes of tiles with these heights. `splits` blocks share the inputs, in multiples of `input_unit`."""
    # In floats, a row of a narrow tile is still a whole cache line, and one token has twice the blocks to fill the GPU.
    width = STRIP if shape.packing is None and heights[-1] <= 16 else min(2 * STRIP, shape.outputs)
    depth, unit = _depth(shape, heights[-1]), input_unit(shape, heights[-1])
    window = steps = shape.inputs // splits // depth
    if shape.packing and shape.packing.group:
        units = _MOST_WINDOW_ROWS // window_buffers(shape) // (unit // shape.packing.group)
        window = min(steps, units * unit // depth)
    stage_bytes = 2 * heights[-1] * depth + weight_bytes(shape, depth, width)
    buffer_bytes = _BUFFER_ALIGNMENT * math.ceil(2 * window_rows(shape, window * depth) * width / _BUFFER_ALIGNMENT)
    fixed_bytes, blocks = _SPARE_BYTES + window_buffers(shape) * buffer_bytes, blocks_on_a_core(heights[-1])
    while blocks > 1 and fixed_bytes + 2 * stage_bytes > shared_bytes // blocks:
        blocks -= 1
    stages = (shared_bytes // blocks - fixed_bytes) // stage_bytes
    return TileSizes(heights, width, depth, min(stages, _MOST_STAGES, steps), steps, window)


def blocks_on_a_core(height: int) -> int:
    """A block waits for its own matmuls, so a core needs several blocks. Their sums' registers limit how many."""
    return 3 if height <= 64 else 2


def input_unit(shape: GroupedShape, height: int) -> int:
    """The fewest inputs that are both whole steps and whole groups of scales."""
    return math.lcm(_depth(shape, height), (shape.packing and shape.packing.group) or 1)


def _depth(shape: GroupedShape, height: int) -> int:
    """A step's barriers cost the same however few bytes it has, so a short tile of 4-bit codes takes deep ones."""
    if shape.packing is None or shape.packing.bits == 8 or height > 32:
        return STRIP
    choices = (3 * STRIP, 2 * STRIP) if shape.format == "mxfp4" or shape.inputs % (2 * STRIP) else (2 * STRIP,)
    return next((depth for depth in choices if shape.inputs % depth == 0), STRIP)


def weight_bytes(shape: GroupedShape, inputs: int, outputs: int) -> int:
    """The bytes of an `inputs` by `outputs` part of a matrix, without its scales."""
    return inputs * outputs * (16 if shape.packing is None else shape.packing.bits) // 8


def window_buffers(shape: GroupedShape) -> int:
    """A block keeps scales by group in shared memory, and any zero points. Scales by channel go on its sums."""
    return 0 if shape.packing is None else (shape.packing.group is not None) + shape.packing.has_zeros


def window_rows(shape: GroupedShape, inputs: int) -> int:
    """The rows of scales, or of zero points, for this many inputs."""
    return inputs // shape.packing.group if shape.packing and shape.packing.group else 1


def first_window_row(shape: GroupedShape, sizes: TileSizes, step: Index) -> Index:
    """The first row of the window that opens at `step`. Near the end it is earlier, so that loads stay in bounds."""
    rows = window_rows(shape, shape.inputs)
    last = rows - window_rows(shape, sizes.window * sizes.depth)
    return _module(step).minimum(_divide(step * sizes.depth, shape.inputs // rows), last)


class Tile(NamedTuple):
    """A block writes a group's rows from `start` to `stop`, and the outputs from `column * width` on."""

    group: Index
    start: Index
    stop: Index
    column: Index


@dataclasses.dataclass(frozen=True)
class Grid:
    """Assigns tiles to blocks. `rows` is a multiple of `ROW_ALIGNMENT`, and no less than a tile has.

    A group's tiles begin at the band that holds its first row, since a copy moves whole bands. Each group has a run
    of slots, at least one for each tile's worth of its rows, and a slot is as many blocks as span the outputs.
    All of that is repeated for each of the `splits` of the inputs.
    """

    sizes: TileSizes
    groups: int
    rows: int
    outputs: int
    splits: int = 1

    @property
    def columns(self) -> int:
        """The tiles that span the outputs. The last may have only one strip to write."""
        return math.ceil(self.outputs / self.sizes.width)

    @property
    def blocks(self) -> int:
        return int(self._first_slot(self.groups, self.rows)) * self.columns

    def tile(self, block: Index, end_of: Callable[[Index], Index]) -> Tile:
        """The block's tile, whose `start` is not below its `stop` if it has none. `end_of(group)` ends its rows."""
        xp, height = _module(block), self.sizes.rows
        slot = _divide(block, self.columns)
        # Bisection for the last group whose first slot is not past this one.
        group = start = 0 * block
        for bit in reversed(range((self.groups - 1).bit_length())):
            later = xp.minimum(group + (1 << bit), self.groups - 1)
            later_start = end_of(later - 1)
            reached = self._first_slot(later, later_start) <= slot
            group, start = xp.where(reached, later, group), xp.where(reached, later_start, start)
        end, origin = end_of(group), _divide(start, ROW_ALIGNMENT) * ROW_ALIGNMENT
        # Neighbouring blocks share weights, and a group's blocks share its rows, so that L2 serves both again.
        rank = block - self._first_slot(group, start) * self.columns
        tiles_down = xp.maximum(_divide(end - origin + height - 1, height), 1)
        column = _divide(rank, tiles_down)
        top = origin + (rank - column * tiles_down) * height
        stop = xp.where(column < self.columns, xp.minimum(top + height, end), 0)
        return Tile(group, xp.maximum(top, start), stop, column)

    def height_index(self, tile: Tile) -> Index:
        """Which of the heights the tile takes."""
        needed = tile.stop - _divide(tile.start, ROW_ALIGNMENT) * ROW_ALIGNMENT
        return sum(((needed > height).astype(np.int32) for height in self.sizes.heights[:-1]), 0 * needed)

    def first_band(self, tile: Tile, height: Index) -> Index:
        """Where the tile's copies of rows begin. Near the end they begin earlier, so that they stay in bounds."""
        return _divide(_module(tile.start).minimum(tile.start, self.rows - height), ROW_ALIGNMENT)

    def first_strip(self, tile: Tile) -> Index:
        """Where the tile's copies of weights begin, which is likewise earlier near the end."""
        width = self.sizes.width
        return _module(tile.column).minimum(tile.column * (width // STRIP), (self.outputs - width) // STRIP)

    def _first_slot(self, group: Index, start: Index) -> Index:
        """A group's first slot.

        Both terms grow over a group by at least its number of tiles down, so the lesser does too.
        """
        return _module(start).minimum(start, group + _divide(start, self.sizes.rows))


def _module(index: Index) -> Any:
    return np if isinstance(index, int | np.ndarray) else jnp


def _divide(index: Index, divisor: Index) -> Index:
    """Floor division for non-negative indices. In the kernel, `//` would add corrections for signs."""
    return index // divisor if _module(index) is np else lax.div(index, jnp.int32(divisor))
