"""One layer of a weight, to and from its checkpoint tensors, as pure functions of arrays."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

from mirjax.checkpoints.fingerprint import checksum, factors
from mirjax.config.parallel import Split
from mirjax.models import Layout
from mirjax.models.axes import Dimension, Indices, indices, length, local_length
from mirjax.models.weight import Dimensions, Shape, join

# For each part of a weight, that tensor of every expert, or else the one tensor.
Names = list[list[str]]


def layers_of(layout: Layout) -> Iterator[tuple[tuple[int, ...], Names]]:
    """Each layer's index in the weight, and its tensors."""
    layers = [each for each in layout.stack if isinstance(each, range)]
    experts = list(itertools.product(*(range(each.count) for each in layout.stack if not isinstance(each, range))))
    for index in np.ndindex(*map(len, layers)):
        numbers = [each[at] for each, at in zip(layers, index, strict=True)]
        yield index, [[name.format(*numbers, *expert) for expert in experts] for name, _ in layout.parts]


@dataclasses.dataclass(frozen=True)
class Form:
    """A layout without its names and its stack of layers, so that all layers share their programs.

    Each of its parts has a first axis of experts, with one entry if the weight is not `by_expert`.
    """

    parts: tuple[Dimensions, ...]
    by_expert: bool
    pattern: str | None
    padding: Shape
    split: Split
    cuts: int

    @staticmethod
    def of(layout: Layout) -> "Form":
        experts: list[Dimension] = [each for each in layout.stack if not isinstance(each, range)]
        parts = tuple((*(experts or [1]), *dimensions) for _, dimensions in layout.parts)
        return Form(parts, bool(experts), layout.pattern, layout.padding, layout.split, layout.num_shards)

    def share(self, parts: list[Array], cut: Array | int) -> Array:
        """What the device at `cut` holds of the whole parts."""
        blocks = []
        for part, dimensions in zip(parts, self.parts, strict=True):
            for axis, dimension in enumerate(dimensions):
                if (table := self._table(dimension)) is not None:
                    # An index past the end gives a zero, where a negative one would wrap.
                    places = jnp.asarray(np.where(table < 0, length(dimension), table))[cut]
                    part = jnp.take(part, places, axis, mode="fill", fill_value=0)
            blocks.append(part)
        return self._joined(blocks)

    def whole(self, shares: Array) -> list[Array]:
        """The parts, from the shares of all cuts, which lie along a first axis."""
        dtype = shares.dtype if jnp.issubdtype(shares.dtype, jnp.floating) else jnp.float32
        shapes = [tuple(local_length(each, self.split) for each in dimensions) for dimensions in self.parts]
        # Joining only moves values and adds zeros, so its transpose moves them back.
        unjoin = jax.linear_transpose(self._joined, [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes])
        (blocks,) = jax.vmap(unjoin)(shares.astype(dtype))
        return [self._collected(*each).astype(shares.dtype) for each in zip(blocks, self.parts, strict=True)]

    def _joined(self, blocks: list[Array]) -> Array:
        joined = functools.partial(join, pattern=self.pattern, padding=self.padding)
        return jax.vmap(joined)(blocks) if self.by_expert else joined([lax.squeeze(each, (0,)) for each in blocks])

    def _collected(self, blocks: Array, dimensions: Dimensions) -> Array:
        """Takes each value from the first cut that holds it. Where two axes are cut, their cuts add up to that one."""
        tables = {axis: table for axis, each in enumerate(dimensions) if (table := self._table(each)) is not None}
        if not tables:
            return blocks[0]
        firsts = []
        for table in tables.values():
            held, first = np.unique(table, return_index=True)
            firsts.append(np.divmod(first[held >= 0], table.shape[1]))
        cuts, places = (np.ix_(*each) for each in zip(*firsts, strict=True))
        front = range(len(tables))
        blocks = jnp.moveaxis(blocks, [axis + 1 for axis in tables], [axis + 1 for axis in front])
        return jnp.moveaxis(blocks[(sum(cuts), *places)], front, list(tables))

    def _table(self, dimension: Dimension) -> Indices | None:
        """The places that each cut holds, or None if each holds them all, in order."""
        table = np.stack([indices(dimension, self.split, cut) for cut in range(self.cuts)])
        return None if all(np.array_equal(row, np.arange(length(dimension))) for row in table) else table


def checksums(part: Array) -> UInt32[Array, "experts lanes"]:
    weighting = [jnp.asarray(each) for each in factors([np.arange(size) for size in part.shape[1:]])]
    return jax.vmap(lambda tensor: checksum(tensor, weighting))(part)
