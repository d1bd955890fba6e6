"""A checkpoint's `config.json`, and the facts about a decoder that are read from it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from mirjax.checks import as_float, is_integer
from mirjax.errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class Settings:
    """Typed reads of a JSON object. A null counts as absent, and a value with no default is required."""

    values: Mapping[str, Any]

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.values.get(name) is None else self.values[name]

    def integer(self, name: str, default: int | None = None) -> int:
        value = self.get(name, default)
        self.require(name, is_integer(value) and value > 0, "a positive integer")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = as_float(self.get(name, default))
        self.require(name, 0 < value < math.inf, "a positive number")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        self.require(name, isinstance(value, bool), "true or false")
        return value

    def require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            found = f"is {self.values[name]!r:.80}" if name in self.values else "is missing"
            raise CheckpointError(f"in config.json, {name} must be {wanted}, but {found}")


@dataclasses.dataclass(frozen=True)
class Rope:
    """Radians a position for each pair of a head's channels, and a factor on the rotated vectors."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """All that decides a decoder's function, apart from its weights."""

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_epsilon: float
    rope: Rope
    tied_head: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
