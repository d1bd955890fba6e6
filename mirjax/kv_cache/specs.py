"""KV-cache specs: what each group of a model's layers remembers, and how a page of that lies on a device.

The engine groups the specs into pools. Every spec has:

- `kind`, which picks its manager;
- `page_shapes(pages, page_size, dtype)`, one device's arrays for so many pages, with K and V in `dtype`;
- `page_bytes(page_size)`, which also takes the bytes of a float if its pages hold K and V or latents;
- `sharded_by_head`, whether tensor parallelism splits its pages.

A model's specs have no `kv_cache_dtype`. The engine gives them one with `stored_in`, and their pages then have 8 bits.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mirjax.fingerprint import fingerprint_code
from mirjax.types.attention import Attention, LayerSpec
from mirjax_kernels import KV_CACHE_DTYPES, delta_state_shapes, latent_pages_shape, pages_shape


class Kind(enum.StrEnum):
    """What a pool's pages hold. Pools come in this order, and a recurrent page is a request's whole state."""

    FULL = "full"
    WINDOW = "window"
    RECURRENT = "recurrent"
    FEATURES = "features"
    CROSS = "cross"
    ROUTES = "routes"


@dataclasses.dataclass(frozen=True)
class KeysAndValues:
    """The base of the specs whose pages hold K and V or latents: in floats, or in `int8` or `fp8` with their scales."""

    layers: int
    kv_cache_dtype: str | None = dataclasses.field(default=None, kw_only=True)

    @property
    def values_per_token(self) -> int:
        raise NotImplementedError

    def array_shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        raise NotImplementedError

    def page_bytes(self, page_size: int, float_bytes: float) -> float:
        return math.prod(self.array_shape(self.layers, page_size)) * (1 if self.kv_cache_dtype else float_bytes)

    def page_shapes(self, pages: int, page_size: int, dtype: Any) -> Any:
        stored = KV_CACHE_DTYPES[self.kv_cache_dtype] if self.kv_cache_dtype else dtype
        return jax.ShapeDtypeStruct(self.array_shape(pages, page_size), stored)


@dataclasses.dataclass(frozen=True)
class AttentionSpec(KeysAndValues):
    """`layers` attention layers that each see the latest `window` tokens, or all."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None

    kind = Kind.FULL
    sharded_by_head = True

    @property
    def values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    def array_shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        return pages_shape(pages, page_size, self.kv_heads, self.head_dim, self.kv_cache_dtype)


@dataclasses.dataclass(frozen=True)
class LatentSpec(KeysAndValues):
    """`layers` layers of latent attention. A token has one latent of `width` values, whose first `rank` are its value.

    All heads read it, so under tensor parallelism every device has a copy.
    """

    heads: int
    width: int
    rank: int

    kind = Kind.FULL
    sharded_by_head = False
    window = None

    @property
    def values_per_token(self) -> int:
        return self.layers * self.width

    def array_shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        return latent_pages_shape(pages, page_size, self.width, self.kv_cache_dtype)


@dataclasses.dataclass(frozen=True)
class RecurrentSpec:
    """`layers` Gated DeltaNet layers, each after a convolution over `taps` tokens. Their state is float32."""

    layers: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    kind = Kind.RECURRENT
    sharded_by_head = True

    @property
    def channels(self) -> int:
        """The width of Q, K and V side by side, as the convolution takes them."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_bytes(self) -> int:
        return 4 * self.layers * (self.value_heads * self.key_dim * self.value_dim + (self.taps - 1) * self.channels)

    def page_bytes(self, page_size: int) -> int:
        return self.state_bytes

    def page_shapes(self, pages: int, page_size: int, dtype: Any) -> Any:
        return delta_state_shapes(pages, self.key_heads, self.value_heads, self.key_dim, self.value_dim, self.taps)


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """An image encoder's outputs, which stand in for the embeddings of placeholder tokens. They are float32."""

    width: int

    kind = Kind.FEATURES
    sharded_by_head = False

    @property
    def layers(self) -> int:
        return 1

    @property
    def token_bytes(self) -> int:
        return 4 * self.width

    def page_bytes(self, page_size: int) -> int:
        return page_size * self.token_bytes

    def page_shapes(self, pages: int, page_size: int, dtype: Any) -> Any:
        return jax.ShapeDtypeStruct((pages, page_size, self.width), jnp.float32)


@dataclasses.dataclass(frozen=True)
class CrossSpec(KeysAndValues):
    """`layers` cross-attention layers, which see the K and V of every token of an encoder's source."""

    heads: int
    kv_heads: int
    head_dim: int

    kind = Kind.CROSS
    sharded_by_head = True

    @property
    def values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    def array_shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        return pages_shape(pages, page_size, self.kv_heads, self.head_dim, self.kv_cache_dtype)


@dataclasses.dataclass(frozen=True)
class RoutesSpec:
    """The `chosen` experts of each token in every layer with experts. It follows the first pool's pages."""

    expert_layers: int
    chosen: int

    kind = Kind.ROUTES
    sharded_by_head = False

    @property
    def layers(self) -> int:
        return 1

    def page_bytes(self, page_size: int) -> int:
        return 2 * page_size * self.expert_layers * self.chosen

    def page_shapes(self, pages: int, page_size: int, dtype: Any) -> Any:
        return jax.ShapeDtypeStruct((pages, page_size, self.expert_layers * self.chosen), jnp.int16)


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

    kind = Kind.RECURRENT
    sharded_by_head = True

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

    def page_bytes(self, page_size: int) -> int:
        return self.state_bytes

    def page_shapes(self, pages: int, page_size: int = 1, dtype: Any = None) -> Any:
        """To write to a bfloat16 array, a CPU turns all of it into float32 and back. So the pool keeps the bits."""
        return tuple(
            tuple(
                jax.ShapeDtypeStruct((pages, len(group.numbers), *shape), jnp.uint16 if leaf == jnp.bfloat16 else leaf)
                for shape, leaf in group.leaves
            )
            for group in self.groups
        )


# The specs of self-attention, whose pages hold something for every token.
TokenSpec = AttentionSpec | LatentSpec
CacheSpec = TokenSpec | RecurrentSpec | OwnSpec | FeatureSpec | CrossSpec


def stored_in(specs: Sequence[Any], kv_cache_dtype: str) -> tuple[Any, ...]:
    """The specs under this value of the config field. Recurrent state and image features stay in float32."""
    name = None if kv_cache_dtype == "auto" else kv_cache_dtype
    return tuple(
        dataclasses.replace(spec, kv_cache_dtype=name) if isinstance(spec, KeysAndValues) else spec for spec in specs
    )


def same_pages(first: TokenSpec, second: TokenSpec) -> bool:
    """Whether the two have pages of one shape, and so can lie in one array."""
    return first.page_shapes(1, 1, jnp.float32) == second.page_shapes(1, 1, jnp.float32)
