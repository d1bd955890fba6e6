"""A weight knows the checkpoint tensors that it is made of, so fusing and stacking stay private to the model."""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Mapping

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array

from mirjax.config.parallel import Split
from mirjax.models.axes import Axis, Dimension, Indices, axes_in, devices_along, held_length, indices, length
from mirjax.models.int8 import Channels, Int8

TRANSPOSED = "outputs inputs -> inputs outputs"
Shape = tuple[int, ...]
Dimensions = tuple[Dimension, ...]
# A TPU stores an array that does not fill its tiles in another order, and a step that indexes it then copies it whole.
TILE_BYTE_ROWS, TILE_COLUMNS = 32, 128


class Matmul(enum.Enum):
    """What multiplies by a weight: XLA in floats, the C++ kernel, or XLA in int8 for a GPU that cannot fuse a cast."""

    FLOAT = enum.auto()
    NATIVE = enum.auto()
    INTEGER = enum.auto()


@dataclasses.dataclass(frozen=True)
class Layout:
    """A device's blocks of checkpoint tensors are joined on their first axis, and then perhaps rearranged.

    The `pattern` is einops'. Each item of `stack` adds a leading axis, of layers or of experts, whose numbers replace
    a `{}` in the names. `padding` adds zeros to the ends of the last axes. The weight as a whole is the results of all
    its `cuts`, end to end on the first axis. One that has `channels` can be quantised. One that is `projected`
    is multiplied only by `layers.project`, and so can be given another `matmul`.
    """

    parts: tuple[tuple[str, Dimensions], ...]
    pattern: str | None
    stack: tuple[range | Axis, ...]
    padding: Shape
    split: Split
    channels: Channels | None = None
    projected: bool = False
    matmul: Matmul = Matmul.FLOAT

    @property
    def native(self) -> bool:
        return self.matmul is Matmul.NATIVE

    @property
    def axes(self) -> list[Axis]:
        return axes_in(*self.stack, *(each for _, dimensions in self.parts for each in dimensions))

    @property
    def cuts(self) -> int:
        """The number of devices that differ in what they hold."""
        return devices_along(self.split, self._mesh_axes)

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(self._mesh_axes) if self.cuts > 1 else PartitionSpec()

    @property
    def stack_shape(self) -> Shape:
        return tuple(len(each) if isinstance(each, range) else each.held(self.split) for each in self.stack)

    @property
    def shape(self) -> Shape:
        shapes = tuple(tuple(held_length(each, self.split) for each in dimensions) for _, dimensions in self.parts)
        first, *rest = *self.stack_shape, *_joined_shape(shapes, self.pattern, self.padding)
        return self.cuts * first, *rest

    def tensors(self) -> dict[str, Shape]:
        """All that the weight is made of, on any device."""
        stack = (each if isinstance(each, range) else range(each.count) for each in self.stack)
        shapes = [(name, tuple(map(length, dimensions))) for name, dimensions in self.parts]
        return {name.format(*numbers): shape for numbers in itertools.product(*stack) for name, shape in shapes}

    def names(self, index: tuple[int, ...], cut: int) -> list[str]:
        """The parts at an index of a device's leading axes."""
        stack = (each if isinstance(each, range) else each.indices(self.split, cut) for each in self.stack)
        numbers = [each[at] for each, at in zip(stack, index, strict=True)]
        return [name.format(*numbers) for name, _ in self.parts]

    def blocks(self, cut: int, *, once: bool = False) -> list[list[Indices]]:
        """What a device holds of each part, along each axis."""
        return [[indices(each, self.split, cut, once=once) for each in dimensions] for _, dimensions in self.parts]

    @property
    def _mesh_axes(self) -> tuple[str, ...]:
        return next((axis.cutting.mesh_axes for axis in self.axes), ())


def join(parts: list[Array], pattern: str | None, padding: Shape) -> Array:
    joined = jnp.concatenate(parts)
    if pattern:
        joined = einops.rearrange(joined, pattern)
    return jnp.pad(joined, [(0, 0)] * (joined.ndim - len(padding)) + [(0, zeros) for zeros in padding])


@functools.cache
def _joined_shape(shapes: tuple[Shape, ...], pattern: str | None, padding: Shape) -> Shape:
    parts = [jax.ShapeDtypeStruct(shape, jnp.uint8) for shape in shapes]
    return jax.eval_shape(functools.partial(join, pattern=pattern, padding=padding), parts).shape


class Weight(nnx.Variable):
    """A variable with a `layout`. Until it is loaded, its value is only a shape and a dtype."""


class Trainable(Weight, nnx.Param):
    """Every weight but a packed one, whose bytes have no gradient."""


@dataclasses.dataclass(frozen=True)
class Scope:
    """Where in the checkpoint a module's tensors are, and how they are to be held."""

    dtype: np.dtype
    split: Split
    prefix: str = ""
    stack: tuple[range | Axis, ...] = ()

    def __truediv__(self, name: str | int | range | Axis) -> "Scope":
        """A range or an axis stacks the modules of those numbers."""
        if isinstance(name, range | Axis):
            return dataclasses.replace(self / "{}", stack=(*self.stack, name))
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def in_float32(self) -> "Scope":
        """For small weights whose rounding would matter, whatever the model's dtype."""
        return dataclasses.replace(self, dtype=np.dtype(np.float32))

    def weight(
        self,
        shapes: Mapping[str, Dimensions],
        pattern: str | None = None,
        *,
        packed: bool = False,
        padding: Shape = (),
        summed: tuple[int, Dimension] | None = None,
        projected: bool = False,
    ) -> Weight:
        """A `packed` weight keeps the checkpoint's bytes, whatever the model's dtype.

        A matrix that may be quantised names the axis that its products are `summed` over, and that dimension.
        """
        ways = [axis.cutting.ways(self.split) for axis in axes_in(summed[1])] if summed else []
        channels = summed and Channels(summed[0], max(ways, default=1))
        parts = tuple((self.prefix + name, shape) for name, shape in shapes.items())
        layout = Layout(parts, pattern, self.stack, padding, self.split, channels, projected)
        kind, dtype = (Weight, jnp.uint8) if packed else (Trainable, self.dtype)
        return kind(jax.ShapeDtypeStruct(layout.shape, dtype), layout=layout)


def weights_of(model: nnx.Module | list[Weight]) -> list[Weight]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, Weight)]


def use_matmul(model: nnx.Module, matmul: Matmul) -> None:
    """Before it is quantised or loaded. Both other matmuls take a row for each output, and have no gradient."""
    for weight in weights_of(model):
        if weight.layout.projected:
            channels = weight.layout.channels and weight.layout.channels._replace(axis=-1)
            layout = dataclasses.replace(weight.layout, pattern=None, channels=channels, matmul=matmul)
            weight.set_metadata("layout", layout)
            weight.set_raw_value(jax.ShapeDtypeStruct(layout.shape, weight.dtype))


def quantize(model: nnx.Module) -> None:
    """Before it is loaded, so that each matrix is rounded as it comes."""
    for weight in weights_of(model):
        if (channels := weight.layout.channels) is not None:
            weight.set_raw_value(Int8.shapes(weight.get_raw_value(), channels))


def partition_specs(model: nnx.Module) -> list[PartitionSpec]:
    """In the order of the leaves of `nnx.state(model)`."""
    weights = jax.tree.leaves(nnx.state(model), is_leaf=lambda node: isinstance(node, Weight))
    return [weight.layout.spec for weight in weights for _ in jax.tree.leaves(weight)]


def array_bytes(model: nnx.Module | list[Weight]) -> list[int]:
    """The size of each array of the weights, on each device."""
    arrays = ((array, weight.layout.cuts) for weight in weights_of(model) for array in jax.tree.leaves(weight))
    return [math.prod(array.shape) // cuts * array.dtype.itemsize for array, cuts in arrays]


def bytes_of(model: nnx.Module | list[Weight]) -> int:
    """On each device."""
    return sum(array_bytes(model))
