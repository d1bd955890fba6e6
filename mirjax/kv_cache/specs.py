"""What a model's layers remember. The engine groups them into pools of pages."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Collection, Mapping, Set
from typing import Any

import numpy as np

from mirjax.types.attention import Attention, LayerSpec


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """`layers` attention layers that each see the latest `window` tokens, or all."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None

    @property
    def values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim


@dataclasses.dataclass(frozen=True)
class RecurrentSpec:
    """`layers` Gated DeltaNet layers, each after a convolution over `taps` tokens. Their state is float32."""

    layers: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def channels(self) -> int:
        """The width of Q, K and V side by side, as the convolution takes them."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_bytes(self) -> int:
        return 4 * self.layers * (self.value_heads * self.key_dim * self.value_dim + (self.taps - 1) * self.channels)


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """An image encoder's outputs, which stand in for the embeddings of placeholder tokens. They are float32."""

    width: int

    @property
    def layers(self) -> int:
        return 1

    @property
    def token_bytes(self) -> int:
        return 4 * self.width


@dataclasses.dataclass(frozen=True)
class CrossSpec:
    """`layers` cross-attention layers, which see the K and V of every token of an encoder's source."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim


@dataclasses.dataclass(frozen=True)
class OwnLayers:
    """The model's layers with these `numbers` each keep a state, whose `leaves` have these shapes and dtypes."""

    spec: LayerSpec
    numbers: tuple[int, ...]
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...]

    @property
    def layer_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.leaves)


@dataclasses.dataclass(frozen=True)
class OwnSpec:
    """The user's `attention` in place of every `AttentionSpec`, with a group for each."""

    attention: Attention
    groups: tuple[OwnLayers, ...]

    @property
    def layers(self) -> int:
        """The groups' states may differ in shape, so to its pool they are all one layer."""
        return 1

    @property
    def state_bytes(self) -> int:
        return max(sum(len(group.numbers) * group.layer_bytes for group in self.groups), 1)

    @property
    def name(self) -> str:
        """The class and its settings, in a way that is the same in another process."""
        return _described(self.attention, depth=8)


def _described(value: Any, depth: int) -> str:
    """A function counts by its name, and an array by a hash of its values."""
    if isinstance(value, str | bytes | int | float | np.dtype | None) or not depth:
        return repr(value) if depth else "..."
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    if hasattr(value, "__array__"):
        return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:16]
    if isinstance(value, functools.partial):
        value = value.func, value.args, value.keywords
    if isinstance(value, Collection):
        parts = [_described(each, depth - 1) for each in (value.items() if isinstance(value, Mapping) else value)]
        parts = sorted(parts) if isinstance(value, Set) else parts
    else:
        slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
        own = {name: getattr(value, name, None) for name in slots if name[0] != "_"} | getattr(value, "__dict__", {})
        parts = [f"{name}={_described(each, depth - 1)}" for name, each in own.items()]
    return f"{type(value).__name__}({', '.join(parts)})"


CacheSpec = AttentionSpec | RecurrentSpec | OwnSpec | FeatureSpec | CrossSpec
