"""The hooks that add to a site's value, replace it and capture it.

Each serves all sites of one shape, and its inputs say which of them are meant. So one program serves every layer.
"""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mirjax.models.hooks.sites import Point
from mirjax.types.hooks import Shape, Site

# For each site, its layer and a hash of its name. A layer of -1 is padding.
SiteIds = Int[Array | np.ndarray, "sites 2"]


def site_ids(sites: Sequence[Site], count: int | None = None) -> SiteIds:
    """The sites as the device takes them, padded to `count`."""
    ids = np.full((len(sites) if count is None else count, 2), -1, np.int32)
    for row, site in zip(ids, sites, strict=False):
        row[:] = site.layer, _name_id(site.name)
    return ids


def per_token(flags: Array, like: Array) -> Array:
    """Gives flags the trailing axes to broadcast against `like`."""
    return flags.reshape(*flags.shape, *[1] * (like.ndim - flags.ndim))


def _name_id(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1


@dataclasses.dataclass(frozen=True)
class _AtSites:
    sites: SiteIds
    shape: Shape = dataclasses.field(metadata={"static": True})

    def may_act(self, point: Point) -> bool:
        return point.shape == self.shape

    def acts(self, point: Point) -> Bool[Array, ""]:
        return self.matches(point).any()

    def matches(self, point: Point) -> Bool[Array, " sites"]:
        return jnp.logical_and(self.sites[:, 0] == point.layer, self.sites[:, 1] == _name_id(point.name))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Additions(_AtSites):
    """Adds a request's vector to all of its tokens. `owners` has each token's row, or one past the end for padding."""

    vectors: Float[Array, "sites rows width"]
    owners: Int[Array, " tokens"]
    edits = True

    def visit(self, point: Point, value: Array) -> tuple[Array, "Additions"]:
        here = self.matches(point)
        vectors = self.vectors[here.argmax()].at[self.owners].get(mode="fill", fill_value=0)
        return value + jnp.where(here.any(), vectors, 0), self


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Patches(_AtSites):
    """Replaces single tokens' values where `mask` is set. A token past the end is not in this forward pass."""

    tokens: Int[Array, " sites"]
    values: Float[Array, "sites *shape"]
    mask: Bool[Array, "sites first_axis"]
    edits = True

    def visit(self, point: Point, value: Array) -> tuple[Array, "Patches"]:
        tokens = jnp.where(self.matches(point), self.tokens, len(value))
        new = jnp.where(per_token(self.mask, self.values), self.values, value.at[tokens].get(mode="clip"))
        return value.at[tokens].set(new, mode="drop"), self


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Captures(_AtSites):
    """Keeps each site's value at the `picked` tokens, or with None at all. `kept` is `[sites, tokens, ...]`."""

    picked: Int[Array, " picked"] | None
    kept: Any
    edits = False

    @staticmethod
    def empty(sites: SiteIds, shape: Shape, picked: Array | None, like: Any) -> "Captures":
        """`like` is a pytree with the shapes and dtypes of what one site keeps."""
        kept = jax.tree.map(lambda leaf: jnp.zeros((len(sites), *leaf.shape), leaf.dtype), like)
        return Captures(sites, shape, picked, kept)

    def pick(self, by_token: Any) -> Any:
        return by_token if self.picked is None else jax.tree.map(lambda leaf: leaf[self.picked], by_token)

    def visit(self, point: Point, value: Array) -> tuple[Array, "Captures"]:
        return value, self.keep(point, self.pick(value))

    def keep(self, point: Point, values: Any) -> "Captures":
        here = self.matches(point)

        def store(kept: Array, value: Array) -> Array:
            # Without a match, this writes the first site's values back where they are.
            return kept.at[here.argmax()].set(jnp.where(here.any(), value, kept[0]))

        return dataclasses.replace(self, kept=jax.tree.map(store, self.kept, values))
