"""Logical axes. A weight names its dimensions, and the rules here say what each device holds of them."""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from mirjax.config.parallel import AXES, EXPERT_AXES, TENSOR_AXIS, Split
from mirjax.types.errors import InvalidArgumentError

# Places along one dimension of a checkpoint's tensor, in the order in which a device holds them. -1 is a zero.
Indices = Int[np.ndarray, " held"]
UNSPLIT = Split()


class Uneven(enum.Enum):
    """What becomes of an axis that does not divide."""

    REFUSED = enum.auto()
    REPEATED = enum.auto()
    PADDED = enum.auto()


class Cutting(NamedTuple):
    """An axis is cut so many `ways`. A device's number along the `mesh_axes`, its `cut`, decides its `piece`."""

    mesh_axes: tuple[str, ...]
    ways: Callable[[Split], int]
    piece: Callable[[Split, Any], Any]


BY_TENSOR = Cutting((TENSOR_AXIS,), lambda split: split.tensor, lambda split, cut: cut)
BY_GROUP = Cutting(EXPERT_AXES, lambda split: split.experts, lambda split, cut: cut // split.within_expert)
IN_GROUP = Cutting(EXPERT_AXES, lambda split: split.within_expert, lambda split, cut: cut % split.within_expert)
RULES = {
    "heads": (BY_TENSOR, Uneven.REFUSED),
    # With fewer of them than devices, each device has the one that its own query heads read.
    "kv_heads": (BY_TENSOR, Uneven.REPEATED),
    "image_heads": (BY_TENSOR, Uneven.PADDED),
    "mlp": (BY_TENSOR, Uneven.PADDED),
    "vocab": (BY_TENSOR, Uneven.PADDED),
    "experts": (BY_GROUP, Uneven.REFUSED),
    "expert_mlp": (IN_GROUP, Uneven.PADDED),
}


@dataclasses.dataclass(frozen=True)
class Axis:
    """A dimension of `count` units, such as heads, of `size` values each. No unit is ever cut."""

    name: str
    count: int
    size: int = 1

    @property
    def cutting(self) -> Cutting:
        return RULES[self.name][0]

    def allows(self, ways: int) -> bool:
        uneven = RULES[self.name][1]
        repeats = uneven is Uneven.REPEATED and ways % self.count == 0
        return self.count % ways == 0 or repeats or uneven is Uneven.PADDED

    def held(self, split: Split) -> int:
        """The units on each device."""
        if not self.allows(ways := self.cutting.ways(split)):
            raise InvalidArgumentError(f"{self.count} {self.name} cannot be cut {ways} ways; use a size that divides")
        return -(-self.count // ways)

    def indices(self, split: Split, cut: int, *, once: bool = False) -> Indices:
        held, ways, piece = self.held(split), self.cutting.ways(split), self.cutting.piece(split, cut)
        piece, copy = divmod(piece, max(ways // self.count, 1) if RULES[self.name][1] is Uneven.REPEATED else 1)
        places = np.arange(piece * held * self.size, (piece + 1) * held * self.size)
        return np.where((places >= self.count * self.size) | (once and copy > 0), -1, places)


@dataclasses.dataclass(frozen=True)
class Fused:
    """Several axes in one dimension, which a device holds one after another.

    The checkpoint stores `groups` in turn, and each group has its share of every axis.
    """

    axes: tuple[Axis, ...]
    groups: int = 1

    def indices(self, split: Split, cut: int, *, once: bool = False) -> Indices:
        widths, parts = [length(axis) // self.groups for axis in self.axes], []
        for number, (axis, width) in enumerate(zip(self.axes, widths, strict=True)):
            own = axis.indices(split, cut, once=once)
            parts.append(np.where(own < 0, -1, own // width * sum(widths) + sum(widths[:number]) + own % width))
        return np.concatenate(parts)


Dimension = int | Axis | Fused


def axes_in(*dimensions: Dimension | range) -> list[Axis]:
    parts = (each.axes if isinstance(each, Fused) else (each,) for each in dimensions)
    return [axis for part in parts for axis in part if isinstance(axis, Axis)]


def length(dimension: Dimension) -> int:
    """In the checkpoint."""
    return dimension if isinstance(dimension, int) else sum(axis.count * axis.size for axis in axes_in(dimension))


def held_length(dimension: Dimension, split: Split) -> int:
    return dimension if isinstance(dimension, int) else sum(axis.held(split) * axis.size for axis in axes_in(dimension))


def indices(dimension: Dimension, split: Split, cut: int, *, once: bool = False) -> Indices:
    """What the device at `cut` holds. With `once`, what it repeats of an earlier device is -1 too."""
    return np.arange(dimension) if isinstance(dimension, int) else dimension.indices(split, cut, once=once)


def held_heads(split: Split, heads: int, kv_heads: int) -> tuple[int, int]:
    return Axis("heads", heads).held(split), Axis("kv_heads", kv_heads).held(split)


def devices_along(split: Split, mesh_axes: tuple[str, ...]) -> int:
    return math.prod(split.mesh_shape[AXES.index(name)] for name in mesh_axes)
