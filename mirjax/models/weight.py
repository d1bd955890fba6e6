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
from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array

from mirjax.config.parallel import Split
from mirjax.models.axes import Axis, Dimension, Indices, axes_in, devices_along, indices, length, local_length
from mirjax_kernels import Packing
from mirjax_kernels.quantized.weight import Format

TRANSPOSED = "outputs inputs -> inputs outputs"
_OUTPUTS_FIRST = "inputs outputs -> outputs inputs"
Shape = tuple[int, ...]
Dimensions = tuple[Dimension, ...]
# A TPU transposes an array that does not fill its tiles, and a step that indexes the array then copies all of it.
TILE_BYTE_ROWS, TILE_COLUMNS = 32, 128


class Matmul(enum.Enum):
    """The matmul for a weight: XLA in floats, the C++ kernel, or XLA in int8 for a GPU that cannot fuse a cast."""

    FLOAT = enum.auto()
    NATIVE = enum.auto()
    INTEGER = enum.auto()


class MatmulBackend(NamedTuple):
    """The back end of `quantized_matmul`."""

    implementation: str = "xla"
    interpret: bool = False


class Scheme(NamedTuple):
    """How a checkpoint stores one quantised matrix.

    Attributes:
        outputs, inputs: The sides of the block that shares a scale. None means the whole side. The last block on each
            side may be cut short.
    """

    format: Format
    outputs: int | None
    inputs: int | None
    has_zeros: bool = False


class Channels(NamedTuple):
    """The inputs of a matrix that may be quantised: their `axis`, a negative index, and how they are sharded."""

    axis: int
    ways: int
    length: int
    local_length: int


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
        input_major: The checkpoint's matrix has a row for each input, where torch's `Linear` has one for each output.
        packing: Set if the weight is held quantised.
        backend: What multiplies by it then, unless `matmul` names the C++ or integers.
        published: It holds the checkpoint's own codes and scales, so nothing is rounded as it loads.
        in_strips: It is quantised, and lies in the order that the C++ matmul reads.
        rounds_activations: That matmul rounds its activations to int8.
        invariant: It is in floats, and its C++ matmul sums in one order for any number of tokens.
    """

    parts: tuple[tuple[str, Dimensions], ...]
    pattern: str | None
    stack: tuple[range | Axis, ...]
    padding: Shape
    split: Split
    channels: Channels | None = None
    projected: bool = False
    matmul: Matmul = Matmul.FLOAT
    input_major: bool = False
    packing: Packing | None = None
    backend: MatmulBackend = MatmulBackend()  # noqa: RUF009
    published: bool = False
    in_strips: bool = False
    rounds_activations: bool = False
    invariant: bool = False

    def outputs_first(self, matmul: Matmul) -> "Layout":
        """A projected weight's layout for a matmul that takes `[outputs, inputs]`."""
        channels = self.channels and self.channels._replace(axis=-1)
        pattern = _OUTPUTS_FIRST if self.input_major else None
        return dataclasses.replace(self, pattern=pattern, channels=channels, matmul=matmul)

    @property
    def input_axis(self) -> int:
        """The axis of a projected weight that a matmul contracts."""
        transposed = self.pattern is not None
        return 0 if transposed != self.input_major else 1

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
    def local_shape(self) -> Shape:
        """That of one device's shard."""
        shapes = tuple(tuple(local_length(size, self.split) for size in dimensions) for _, dimensions in self.parts)
        return *self.stack_shape, *_joined_shape(shapes, self.pattern, self.padding)

    @property
    def shape(self) -> Shape:
        first, *rest = self.local_shape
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
    """A weight that is an `nnx.Param`. All are, except frozen ones, buffers, and packed ones, which hold bytes."""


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
        input_major: bool = False,
        buffer: bool = False,
    ) -> Weight:
        """Declares a weight. Read its value with `weight[...]`.

        Args:
            shapes: The tensors that it is made of, by name under this scope. Several are concatenated on axis 0.
            pattern: An einops pattern that rearranges them.
            packed: Keep the checkpoint's bytes as uint8, whatever the model's dtype.
            padding: The zeros to append to the last axes.
            summed: For a matrix that may be quantised, its contracting axis and that axis's dimension.
            projected: Only `project` multiplies by it.
            input_major: The stored matrix has a row for each input.
            buffer: Training leaves it alone, as it does a buffer in torch.
        """
        channels = None
        if summed is not None:
            axis, inputs = summed
            ways = max((sharded.rule.ways(self.split) for sharded in axes_in(inputs)), default=1)
            channels = Channels(axis, ways, length(inputs), local_length(inputs, self.split))
        parts = tuple((self.prefix + name, shape) for name, shape in shapes.items())
        layout = Layout(parts, pattern, self.stack, padding, self.split, channels, projected, input_major=input_major)
        kind = Weight if packed or buffer else Trainable
        return kind(jax.ShapeDtypeStruct(layout.shape, jnp.uint8 if packed else self.dtype), layout=layout)


def weights_of(model: nnx.Module | list[Weight]) -> list[Weight]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, Weight)]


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
