"""Converts one layer of a weight to and from its checkpoint tensors, with pure functions of arrays."""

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

# For each part of a weight, the names of its tensors: one for each expert, or else a single one.
Names = list[list[str]]


def layers_of(layout: Layout) -> Iterator[tuple[tuple[int, ...], Names]]:
    """Each layer's index in the weight, and its tensors."""
    layers = [entry for entry in layout.stack if isinstance(entry, range)]
    experts = list(itertools.product(*(range(entry.count) for entry in layout.stack if not isinstance(entry, range))))
    for index in np.ndindex(*map(len, layers)):
        numbers = [layer_range[at] for layer_range, at in zip(layers, index, strict=True)]
        yield index, [[name.format(*numbers, *expert) for expert in experts] for name, _ in layout.parts]


@dataclasses.dataclass(frozen=True)
class Form:
    """A layout without its names and its stack of layers, so that all layers share compiled programs.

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
        experts: list[Dimension] = [entry for entry in layout.stack if not isinstance(entry, range)]
        parts = tuple((*(experts or [1]), *dimensions) for _, dimensions in layout.parts)
        return Form(parts, bool(experts), layout.pattern, layout.padding, layout.split, layout.num_shards)

    def share(self, parts: list[Array], cut: Array | int) -> Array:
        """Shard number `cut` of the weight, from the unsharded parts."""
        blocks = []
        for part, dimensions in zip(parts, self.parts, strict=True):
            for axis, dimension in enumerate(dimensions):
                if (table := self._table(dimension)) is not None:
                    # An index past the end gives a zero, where a negative one would wrap.
                    rows = jnp.asarray(np.where(table < 0, length(dimension), table))[cut]
                    part = jnp.take(part, rows, axis, mode="fill", fill_value=0)
            blocks.append(part)
        return self._joined(blocks)

    def whole(self, shards: Array) -> list[Array]:
        """The unsharded parts, from all shards stacked on a first axis."""
        dtype = shards.dtype if jnp.issubdtype(shards.dtype, jnp.floating) else jnp.float32
        shapes = [tuple(local_length(dimension, self.split) for dimension in dimensions) for dimensions in self.parts]
        # Joining only moves values and adds zeros, so its transpose moves them back.
        unjoin = jax.linear_transpose(self._joined, [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes])
        (blocks,) = jax.vmap(unjoin)(shards.astype(dtype))
        return [self._collected(*pair).astype(shards.dtype) for pair in zip(blocks, self.parts, strict=True)]

    def _joined(self, blocks: list[Array]) -> Array:
        joined = functools.partial(join, pattern=self.pattern, padding=self.padding)
        return jax.vmap(joined)(blocks) if self.by_expert else joined([lax.squeeze(block, (0,)) for block in blocks])

    def _collected(self, blocks: Array, dimensions: Dimensions) -> Array:
        """Takes each value from the first shard that holds it. If two axes are sharded, their shard numbers add up."""
        tables = {
            axis: table for axis, dimension in enumerate(dimensions) if (table := self._table(dimension)) is not None
        }
        if not tables:
            return blocks[0]
        firsts = []
        for table in tables.values():
            held, first = np.unique(table, return_index=True)
            firsts.append(np.divmod(first[held >= 0], table.shape[1]))
        shards, offsets = (np.ix_(*per_axis) for per_axis in zip(*firsts, strict=True))
        front = range(len(tables))
        blocks = jnp.moveaxis(blocks, [axis + 1 for axis in tables], [axis + 1 for axis in front])
        return jnp.moveaxis(blocks[(sum(shards), *offsets)], front, list(tables))

    def _table(self, dimension: Dimension) -> Indices | None:
        """The indices that each shard holds, or None if every shard holds them all, in order."""
        table = np.stack([indices(dimension, self.split, cut) for cut in range(self.cuts)])
        return None if all(np.array_equal(row, np.arange(length(dimension))) for row in table) else table


def checksums(part: Array) -> UInt32[Array, "experts lanes"]:
    weighting = [jnp.asarray(factor) for factor in factors([np.arange(size) for size in part.shape[1:]])]
    return jax.vmap(lambda tensor: checksum(tensor, weighting))(part)
