"""A weight knows the checkpoint tensors that it is made of, so fusing and stacking stay private to the model."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx


@dataclasses.dataclass(frozen=True)
class Layout:
    """Checkpoint tensors, by name and shape, are joined on their first axis, and then perhaps transposed.

    With a `stack`, that is done for each of so many layers, whose number replaces `{}` in the names.
    """

    parts: tuple[tuple[str, tuple[int, ...]], ...]
    transposed: bool = False
    stack: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        joined = (sum(shape[0] for _, shape in self.parts), *self.parts[0][1][1:])
        return (*([self.stack] if self.stack else []), *(joined[::-1] if self.transposed else joined))

    def tensors(self) -> list[dict[str, tuple[int, ...]]]:
        """The parts of each layer, or of the one weight."""
        return [{name.format(layer): shape for name, shape in self.parts} for layer in range(self.stack or 1)]


class Weight(nnx.Param):
    """A parameter with a `layout`. Until it is loaded, its value is only a shape and a dtype."""


@dataclasses.dataclass(frozen=True)
class Scope:
    """Where in the checkpoint a module's tensors are."""

    dtype: np.dtype
    prefix: str = ""
    stack: int | None = None

    def __truediv__(self, name: str) -> "Scope":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def weight(self, shapes: Mapping[str, tuple[int, ...]], *, transposed: bool = False) -> Weight:
        layout = Layout(tuple((self.prefix + name, shape) for name, shape in shapes.items()), transposed, self.stack)
        return Weight(jax.ShapeDtypeStruct(layout.shape, self.dtype), layout=layout)


def weights_of(model: nnx.Module) -> list[Weight]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, Weight)]
