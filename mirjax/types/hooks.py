"""What a request asks of the model's hook sites: captures, patches and calls of the user's hook functions."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

# The shape of a site's value at one token. An attention pattern's is `(heads, KEYS)`, as it grows with the context.
Shape = tuple[int, ...]
KEYS = -1


def with_keys(shape: Shape, keys: int) -> Shape:
    return tuple(keys if size == KEYS else size for size in shape)


class Site(NamedTuple):
    """A named point in one layer."""

    layer: int
    name: str

    def __str__(self) -> str:
        return f"layers.{self.layer}.{self.name}"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class FrozenArray:
    """An immutable copy of an array, which can be hashed and compared. `np.asarray` reads it."""

    shape: Shape
    dtype: str
    data: bytes

    @staticmethod
    def of(array: np.ndarray) -> "FrozenArray":
        return FrozenArray(array.shape, array.dtype.name, array.tobytes())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(np.frombuffer(self.data, self.dtype).reshape(self.shape), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)} #{hashlib.sha256(self.data).hexdigest()[:16]}"


class Capture(NamedTuple):
    """A site that a request returns under `label`.

    Attributes:
        call: The index among the request's calls of the hook whose report it returns in place of the site's value.
    """

    label: str
    site: Site
    shape: Shape
    call: int | None = None


class Patch(NamedTuple):
    """Values for a site at sorted `positions`. `mask` says which heads or channels they replace."""

    site: Site
    shape: Shape
    positions: Int[np.ndarray, " positions"]
    values: Float[np.ndarray, "positions *shape"]
    mask: Bool[np.ndarray, "positions first_axis"]

    def digest(self, index: int) -> bytes:
        """A hash of what it does at `positions[index]`."""
        return hashlib.sha256(
            str(self.site).encode() + self.values[index].tobytes() + self.mask[index].tobytes()
        ).digest()


class HookCall(NamedTuple):
    """One of the engine's hook functions, with a request's arguments.

    Attributes:
        key: Its key in `EngineConfig.hooks`, which stands for the site `name` in these `layers`.
        code: The function's fingerprint.
        edits: It changes the site's value, and so the request's KV cache.
    """

    key: str
    name: str
    layers: tuple[int, ...]
    shape: Shape
    code: str
    edits: bool
    args: Mapping[str, FrozenArray]

    @property
    def digest(self) -> bytes:
        data = b"".join(array.data for array in self.args.values())
        return hashlib.sha256(repr(self).encode() + data).digest()


class HookContext(NamedTuple):
    """The second argument of a hook function: the token whose activation is the first.

    Attributes:
        position: The token's position in its sequence.
        layer: The layer's index, from 0.
        logits: A function that applies the model's final norm and LM head to a vector of the residual stream.
    """

    position: Int[Array, ""]
    layer: Int[Array, ""]
    logits: Callable[[Float[Array, "*batch width"]], Float[Array, "*batch vocab"]]
