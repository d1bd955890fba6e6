"""Weights, and how they are made from a checkpoint's tensors.

A layer declares a weight with `Scope.weight`. Its `Layout` then tells the loader what to read, fuse, stack and shard,
so the loader knows nothing of any family.
"""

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
from mirjax.models.axes import Axis, Dimension, Indices, axes_in, devices_along, indices, length, local_length
from mirjax.models.int8 import Channels, Int8

TRANSPOSED = "outputs inputs -> inputs outputs"
Shape = tuple[int, ...]
Dimensions = tuple[Dimension, ...]
# A TPU transposes an array that does not fill its tiles, and a step that indexes the array then copies all of it.
TILE_BYTE_ROWS, TILE_COLUMNS = 32, 128


class Matmul(enum.Enum):
    """The matmul for a weight: XLA in floats, the C++ kernel, or XLA in int8 for a GPU that cannot fuse a cast."""

    FLOAT = enum.auto()
    NATIVE = enum.auto()
    INTEGER = enum.auto()


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one weight is made from checkpoint tensors. The global array is all shards, concatenated on axis 0.

    Attributes:
        parts: The names and dimensions of the tensors. A device concatenates its shards of them on axis 0.
        pattern: An einops pattern that then rearranges the result.
        stack: Leading axes of layers or experts. Their numbers fill the `{}` in the names.
        padding: The zeros to append to the last axes.
        channels: Set if the weight can be quantised.
        projected: Only `project` multiplies by it, so it may be laid out for another `matmul`.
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
        return axes_in(*self.stack, *(size for _, dimensions in self.parts for size in dimensions))

    @property
    def num_shards(self) -> int:
        """The number of different shards. Further devices hold replicas."""
        return devices_along(self.split, self._mesh_axes)

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(self._mesh_axes) if self.num_shards > 1 else PartitionSpec()

    @property
    def stack_shape(self) -> Shape:
        return tuple(len(axis) if isinstance(axis, range) else axis.local_count(self.split) for axis in self.stack)

    @property
    def shape(self) -> Shape:
        shapes = tuple(tuple(local_length(size, self.split) for size in dimensions) for _, dimensions in self.parts)
        first, *rest = *self.stack_shape, *_joined_shape(shapes, self.pattern, self.padding)
        return self.num_shards * first, *rest

    def tensors(self) -> dict[str, Shape]:
        """The name and shape of every checkpoint tensor in the weight, over all shards."""
        stack = (axis if isinstance(axis, range) else range(axis.count) for axis in self.stack)
        shapes = [(name, tuple(map(length, dimensions))) for name, dimensions in self.parts]
        return {name.format(*numbers): shape for numbers in itertools.product(*stack) for name, shape in shapes}

    def names(self, index: tuple[int, ...], shard: int) -> list[str]:
        """The names of the tensors at `index` of a shard's stacked axes."""
        stack = (axis if isinstance(axis, range) else axis.indices(self.split, shard) for axis in self.stack)
        picked = [numbers[at] for numbers, at in zip(stack, index, strict=True)]
        return [name.format(*picked) for name, _ in self.parts]

    def blocks(self, shard: int, *, once: bool = False) -> list[list[Indices]]:
        """For every part and every axis of it, the indices that a shard holds."""
        return [[indices(size, self.split, shard, once=once) for size in dimensions] for _, dimensions in self.parts]

    @property
    def _mesh_axes(self) -> tuple[str, ...]:
        return next((axis.rule.mesh_axes for axis in self.axes), ())


def join(parts: list[Array], pattern: str | None, padding: Shape) -> Array:
    """Concatenates, rearranges and pads one device's parts, as a `Layout` describes."""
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
    """A weight that is an `nnx.Param`. All are, except frozen ones, and packed ones, whose bytes have no gradient."""


@dataclasses.dataclass(frozen=True)
class Scope:
    """A module's prefix in the checkpoint's tensor names, with the dtype and the sharding of its weights.

    `scope / "mlp"` is the scope of a submodule.
    """

    dtype: np.dtype
    split: Split
    prefix: str = ""
    stack: tuple[range | Axis, ...] = ()

    def __truediv__(self, name: str | int | range | Axis) -> "Scope":
        """Appends to the prefix. A range or an axis stacks the modules with those numbers on a leading axis."""
        if isinstance(name, range | Axis):
            return dataclasses.replace(self / "{}", stack=(*self.stack, name))
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def in_float32(self) -> "Scope":
        """The same scope for small weights that must not be rounded to the model's dtype."""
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
        """Declares a weight. Read its value with `weight[...]`.

        Args:
            shapes: The tensors that it is made of, by name under this scope. Several are concatenated on axis 0.
            pattern: An einops pattern that rearranges them.
            packed: Keep the checkpoint's bytes as uint8, whatever the model's dtype.
            padding: The zeros to append to the last axes.
            summed: For a matrix that may be quantised, its contracting axis and that axis's dimension.
            projected: Only `project` multiplies by it.
        """
        ways = [axis.rule.ways(self.split) for axis in axes_in(summed[1])] if summed else []
        channels = summed and Channels(summed[0], max(ways, default=1))
        parts = tuple((self.prefix + name, shape) for name, shape in shapes.items())
        layout = Layout(parts, pattern, self.stack, padding, self.split, channels, projected)
        kind, dtype = (Weight, jnp.uint8) if packed else (Trainable, self.dtype)
        return kind(jax.ShapeDtypeStruct(layout.shape, dtype), layout=layout)


def weights_of(model: nnx.Module | list[Weight]) -> list[Weight]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, Weight)]


def use_matmul(model: nnx.Module, matmul: Matmul) -> None:
    """Lays the projected weights out for another matmul. Call it before quantising or loading.

    The native and integer matmuls both take `[outputs, inputs]`, and give the weight no gradient.
    """
    for weight in weights_of(model):
        if weight.layout.projected:
            channels = weight.layout.channels and weight.layout.channels._replace(axis=-1)
            layout = dataclasses.replace(weight.layout, pattern=None, channels=channels, matmul=matmul)
            weight.set_metadata("layout", layout)
            weight.set_raw_value(jax.ShapeDtypeStruct(layout.shape, weight.dtype))


def quantize(model: nnx.Module) -> None:
    """Marks the matrices as int8. Call it before loading, which then rounds them one at a time."""
    for weight in weights_of(model):
        if (channels := weight.layout.channels) is not None:
            weight.set_raw_value(Int8.shapes(weight.get_raw_value(), channels))


def freeze(model: nnx.Module) -> None:
    """Makes every weight one that is no `nnx.Param`, so that `nnx.grad` and optimisers leave it alone."""
    for _, module in list(nnx.iter_modules(model)):
        for name, value in list(vars(module).items()):
            if isinstance(value, Trainable):
                delattr(module, name)
                setattr(module, name, Weight(value.get_raw_value(), layout=value.layout))


def partition_specs(model: nnx.Module) -> list[PartitionSpec]:
    """The sharding of every leaf of `nnx.state(model)`, in order."""
    weights = jax.tree.leaves(nnx.state(model), is_leaf=lambda node: isinstance(node, Weight))
    return [weight.layout.spec for weight in weights for _ in jax.tree.leaves(weight)]


def array_bytes(model: nnx.Module | list[Weight]) -> list[int]:
    """The bytes of every array of the weights, on one device."""
    arrays = ((array, weight.layout.num_shards) for weight in weights_of(model) for array in jax.tree.leaves(weight))
    return [math.prod(array.shape) // num_shards * array.dtype.itemsize for array, num_shards in arrays]


def bytes_of(model: nnx.Module | list[Weight]) -> int:
    """The bytes of the weights on one device."""
    return sum(array_bytes(model))
