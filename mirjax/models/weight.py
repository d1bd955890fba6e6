"""A weight knows the checkpoint tensors that it is made of, so fusing and stacking stay private to the model."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

TRANSPOSED = "outputs inputs -> inputs outputs"
Shape = tuple[int, ...]
# A TPU stores an array that does not fill its tiles in another order, and a step that indexes it then copies it whole.
TILE_BYTE_ROWS, TILE_COLUMNS = 32, 128


@dataclasses.dataclass(frozen=True)
class Layout:
    """Checkpoint tensors, by name and shape, are joined on their first axis, and then perhaps rearranged.

    The `pattern` is einops', and its axis `pair` has length 2. Each range in `stack` adds a leading axis, of layers
    or of experts, whose numbers replace a `{}` in the names. `padding` adds zeros to the ends of the last axes.
    """

    parts: tuple[tuple[str, Shape], ...]
    pattern: str | None = None
    stack: tuple[range, ...] = ()
    padding: Shape = ()

    @property
    def shape(self) -> Shape:
        shapes = tuple(shape for _, shape in self.parts)
        return (*map(len, self.stack), *_joined_shape(shapes, self.pattern, self.padding))

    def tensors(self) -> dict[tuple[int, ...], dict[str, Shape]]:
        """The parts at each index of the leading axes."""
        return {
            index: {name.format(*numbers): shape for name, shape in self.parts}
            for index, numbers in zip(np.ndindex(*map(len, self.stack)), itertools.product(*self.stack), strict=True)
        }


def join(parts: list[Array], pattern: str | None, padding: Shape) -> Array:
    joined = jnp.concatenate(parts)
    if pattern:
        joined = einops.rearrange(joined, pattern, **({"pair": 2} if "pair" in pattern else {}))
    return jnp.pad(joined, [(0, 0)] * (joined.ndim - len(padding)) + [(0, zeros) for zeros in padding])


@functools.cache
def _joined_shape(shapes: tuple[Shape, ...], pattern: str | None, padding: Shape) -> Shape:
    parts = [jax.ShapeDtypeStruct(shape, jnp.uint8) for shape in shapes]
    return jax.eval_shape(functools.partial(join, pattern=pattern, padding=padding), parts).shape


class Weight(nnx.Param):
    """A parameter with a `layout`. Until it is loaded, its value is only a shape and a dtype."""


@dataclasses.dataclass(frozen=True)
class Scope:
    """Where in the checkpoint a module's tensors are."""

    dtype: np.dtype
    prefix: str = ""
    stack: tuple[range, ...] = ()

    def __truediv__(self, name: str | int | range) -> "Scope":
        """A range stacks the modules of those numbers."""
        if isinstance(name, range):
            return dataclasses.replace(self / "{}", stack=(*self.stack, name))
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def in_float32(self) -> "Scope":
        """For small weights whose rounding would matter, whatever the model's dtype."""
        return dataclasses.replace(self, dtype=np.dtype(np.float32))

    def weight(
        self, shapes: Mapping[str, Shape], pattern: str | None = None, *, packed: bool = False, padding: Shape = ()
    ) -> Weight:
        """A `packed` weight keeps the checkpoint's bytes, whatever the model's dtype."""
        layout = Layout(
            tuple((self.prefix + name, shape) for name, shape in shapes.items()), pattern, self.stack, padding
        )
        return Weight(jax.ShapeDtypeStruct(layout.shape, jnp.uint8 if packed else self.dtype), layout=layout)


def weights_of(model: nnx.Module) -> list[Weight]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, Weight)]


def bytes_of(model: nnx.Module) -> int:
    return sum(math.prod(weight.shape) * weight.dtype.itemsize for weight in weights_of(model))
