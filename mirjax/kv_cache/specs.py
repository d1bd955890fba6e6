"""What a model's layers remember. The engine groups them into pools of pages."""

import dataclasses
import math

import numpy as np

from mirjax.fingerprint import fingerprint_code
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
        """The attention's class, and a hash of its code and settings that is the same in every process."""
        return fingerprint_code(self.attention).label


CacheSpec = AttentionSpec | RecurrentSpec | OwnSpec | FeatureSpec | CrossSpec
