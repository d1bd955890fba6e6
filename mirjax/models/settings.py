"""A checkpoint's `config.json`, and the facts about a decoder that are read from it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from mirjax.checks import as_float, is_integer
from mirjax.errors import CheckpointError
from mirjax.models.activations import ClampedSwiGLU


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

    def count(self, name: str, default: int) -> int:
        value = self.get(name, default)
        self.require(name, is_integer(value) and value >= 0, "0 or a positive integer")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = as_float(self.get(name, default))
        self.require(name, 0 < value < math.inf, "a positive number")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        self.require(name, isinstance(value, bool), "true or false")
        return value

    def section(self, name: str) -> "Settings":
        value = self.get(name, {})
        self.require(name, isinstance(value, dict), "an object")
        return Settings(value)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        """A family's own defaults. They do not replace a null, which is how a config switches its window off."""
        return Settings({**defaults, **self.values})

    def replace(self, **values: Any) -> "Settings":
        return Settings({**self.values, **values})

    @property
    def quantization(self) -> str | None:
        own = self.section("quantization_config")
        return str(own.get("quant_method", "an unnamed method")) if own.values else None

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
class Experts:
    """Each token takes `chosen` of `count` experts. With `renormalize`, its shares of those alone sum to 1."""

    count: int
    chosen: int
    width: int
    renormalize: bool
    clamp: ClampedSwiGLU | None = None
    mxfp4: bool = False

    @staticmethod
    def read(settings: Settings, *, chosen: int, **fields: Any) -> "Experts":
        """`chosen` is the family's default. transformers writes the count under either of two names."""
        count = settings.integer("num_local_experts" if settings.get("num_experts") is None else "num_experts", 128)
        chosen = settings.integer("num_experts_per_tok", chosen)
        settings.require("num_experts_per_tok", chosen <= count, f"at most the {count} experts")
        return Experts(count=count, chosen=chosen, **fields)


@dataclasses.dataclass(frozen=True)
class Layer:
    """What may differ between a model's layers. A token sees the latest `window` tokens, itself included, or all."""

    rope: Rope
    window: int | None = None
    experts: Experts | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """All that decides a decoder's function, apart from its weights.

    Attributes:
        norm_offset: Is added to the stored scale of every norm.
        output_norms: Attention and the MLP each have a norm after them, as well as before.
        sinks: Each head has a learned logit that takes a share of its softmax.
        overflows_float16: The published weights give activations past float16's range.
    """

    vocab_size: int
    width: int
    mlp_width: int
    layers: tuple[Layer, ...]
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_epsilon: float
    tied_head: bool
    attention_scale: float
    embedding_scale: float = 1.0
    norm_offset: float = 0.0
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    output_norms: bool = False
    gelu: bool = False
    sinks: bool = False
    overflows_float16: bool = False

    @property
    def activation_width(self) -> int:
        """About how many float32 values a token needs at once in the widest layer."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        mlps = (
            2 * layer.experts.chosen * self.width + 3 * layer.experts.width if layer.experts else 3 * self.mlp_width
            for layer in self.layers
        )
        return max(attention, *mlps) + 2 * self.width
