"""Logical axes. A weight names its dimensions, and `RULES` says how those are sharded over the device mesh."""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from mirjax.config.parallel import AXES, EXPERT_AXES, TENSOR_AXIS, Split
from mirjax.types.errors import InvalidArgumentError

# The indices that a device holds of one dimension of a checkpoint's tensor, in its order. -1 stands for zero padding.
Indices = Int[np.ndarray, " local"]
UNSPLIT = Split()


class Uneven(enum.Enum):
    """What happens to an axis that the number of shards does not divide."""

    REFUSED = enum.auto()
    REPEATED = enum.auto()
    PADDED = enum.auto()


class ShardRule(NamedTuple):
    """How an axis is sharded.

    Attributes:
        mesh_axes: The mesh axes that it is sharded over. A device's index along them is its `shard`.
        ways: The number of pieces under a split.
        piece: The piece that a shard holds.
    """

    mesh_axes: tuple[str, ...]
    ways: Callable[[Split], int]
    piece: Callable[[Split, Any], Any]


BY_TENSOR = ShardRule((TENSOR_AXIS,), lambda split: split.tensor, lambda split, shard: shard)
BY_GROUP = ShardRule(EXPERT_AXES, lambda split: split.experts, lambda split, shard: shard // split.within_expert)
IN_GROUP = ShardRule(EXPERT_AXES, lambda split: split.within_expert, lambda split, shard: shard % split.within_expert)
RULES = {
    "heads": (BY_TENSOR, Uneven.REFUSED),
    # With fewer KV heads than devices, a device holds a copy of the one that its query heads read.
    "kv_heads": (BY_TENSOR, Uneven.REPEATED),
    "image_heads": (BY_TENSOR, Uneven.PADDED),
    "mlp": (BY_TENSOR, Uneven.PADDED),
    "vocab": (BY_TENSOR, Uneven.PADDED),
    "experts": (BY_GROUP, Uneven.REFUSED),
    "expert_mlp": (IN_GROUP, Uneven.PADDED),
}


@dataclasses.dataclass(frozen=True)
class Axis:
    """A dimension that may be sharded: `count` units, such as heads, of `size` values. A unit stays on one device."""

    name: str
    count: int
    size: int = 1

    @property
    def rule(self) -> ShardRule:
        return RULES[self.name][0]

    def allows(self, ways: int) -> bool:
        """Whether it can be sharded so many ways."""
        uneven = RULES[self.name][1]
        repeats = uneven is Uneven.REPEATED and ways % self.count == 0
        return self.count % ways == 0 or repeats or uneven is Uneven.PADDED

    def local_count(self, split: Split) -> int:
        """The units on one device."""
        if not self.allows(ways := self.rule.ways(split)):
            raise InvalidArgumentError(f"{self.count} {self.name} cannot be cut {ways} ways; use a size that divides")
        return -(-self.count // ways)

    def indices(self, split: Split, shard: int, *, once: bool = False) -> Indices:
        count, ways, piece = self.local_count(split), self.rule.ways(split), self.rule.piece(split, shard)
        piece, copy = divmod(piece, max(ways // self.count, 1) if RULES[self.name][1] is Uneven.REPEATED else 1)
        indices = np.arange(piece * count * self.size, (piece + 1) * count * self.size)
        return np.where((indices >= self.count * self.size) | (once and copy > 0), -1, indices)


@dataclasses.dataclass(frozen=True)
class Fused:
    """Several axes in one dimension of a tensor, such as a fused QKV. A device holds its shards of them in order.

    With `groups`, the checkpoint interleaves them: it stores that many groups, and a group has its part of every axis.
    """

    axes: tuple[Axis, ...]
    groups: int = 1

    def indices(self, split: Split, shard: int, *, once: bool = False) -> Indices:
        widths, parts = [length(axis) // self.groups for axis in self.axes], []
        for number, (axis, width) in enumerate(zip(self.axes, widths, strict=True)):
            local = axis.indices(split, shard, once=once)
            parts.append(np.where(local < 0, -1, local // width * sum(widths) + sum(widths[:number]) + local % width))
        return np.concatenate(parts)


Dimension = int | Axis | Fused


def axes_in(*dimensions: Dimension | range) -> list[Axis]:
    parts = (dimension.axes if isinstance(dimension, Fused) else (dimension,) for dimension in dimensions)
    return [axis for part in parts for axis in part if isinstance(axis, Axis)]


def length(dimension: Dimension) -> int:
    """A dimension's length in the checkpoint."""
    return dimension if isinstance(dimension, int) else sum(axis.count * axis.size for axis in axes_in(dimension))


def local_length(dimension: Dimension, split: Split) -> int:
    """A dimension's length on one device."""
    if isinstance(dimension, int):
        return dimension
    return sum(axis.local_count(split) * axis.size for axis in axes_in(dimension))


def indices(dimension: Dimension, split: Split, shard: int, *, once: bool = False) -> Indices:
    """The indices that `shard` holds. With `once`, those that an earlier shard also holds are -1 too."""
    return np.arange(dimension) if isinstance(dimension, int) else dimension.indices(split, shard, once=once)


def local_heads(split: Split, heads: int, kv_heads: int) -> tuple[int, int]:
    """The query heads and KV heads on one device."""
    return Axis("heads", heads).local_count(split), Axis("kv_heads", kv_heads).local_count(split)


def devices_along(split: Split, mesh_axes: tuple[str, ...]) -> int:
    return math.prod(split.mesh_shape[AXES.index(name)] for name in mesh_axes)
