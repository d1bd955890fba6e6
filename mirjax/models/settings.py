"""A checkpoint's `config.json`, and the facts about a decoder that are read from it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from mirjax.kv_cache.specs import RecurrentSpec
from mirjax.models.layers.activations import ClampedSwiGLU
from mirjax.types.errors import CheckpointError
from mirjax.types.values import as_float, is_integer

MOST_LAYERS = 1024


@dataclasses.dataclass(frozen=True)
class Settings:
    """Typed reads of a JSON object. A null counts as absent, and a value with no default is required."""

    values: Mapping[str, Any]
    path: str = ""
    file: str = "config.json"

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

    def token(self, name: str, default: int, vocab_size: int) -> int:
        value = self.count(name, default)
        self.require(name, value < vocab_size, f"one of the {vocab_size} token ids")
        return value

    def choice(self, name: str, default: str, *others: str) -> str:
        value = self.get(name, default)
        self.require(name, value in (default, *others), " or ".join((default, *others)))
        return value

    def section(self, name: str) -> "Settings":
        value = self.get(name, {})
        self.require(name, isinstance(value, dict), "an object")
        return Settings(value, f"{self.path}{name}.", self.file)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        """A family's own defaults. They do not replace a null, which is how a config switches its window off."""
        return Settings({**defaults, **self.values}, self.path, self.file)

    def with_aliases(self, aliases: Mapping[str, str]) -> "Settings":
        """Copies the value of each alias to the name that it stands for. As in transformers, the alias wins."""
        return self.replace(**{name: self.get(alias) for alias, name in aliases.items() if self.get(alias) is not None})

    def replace(self, **values: Any) -> "Settings":
        return Settings({**self.values, **values}, self.path, self.file)

    @property
    def text_model(self) -> "Settings":
        """The `text_config` of a multimodal config, or else these same settings."""
        nested = "text_config" in self.values and not str(self.get("model_type")).endswith("_text")
        return self.section("text_config") if nested else self

    @property
    def quantization(self) -> str | None:
        for settings in (self, self.text_model):
            if (quantization := settings.section("quantization_config")).values:
                return str(quantization.get("quant_method", "an unnamed method"))
        return None

    def require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            found = f"is {self.values[name]!r:.80}" if name in self.values else "is missing"
            raise CheckpointError(f"in {self.file}, {self.path}{name} must be {wanted}, but {found}")


@dataclasses.dataclass(frozen=True)
class Rope:
    """Radians a position for each pair of a head's channels, and a factor on the rotated vectors.

    Channels past those pairs do not turn. Where positions have several axes, `axes` names the one of each pair.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0
    axes: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts:
    """Each token takes `chosen` of `count` experts. With `renormalize`, its shares of those alone sum to 1.

    With a `shared_width`, every token also takes one more expert of that width, under a gate of its own.
    """

    count: int
    chosen: int
    width: int
    renormalize: bool
    shared_width: int = 0
    clamp: ClampedSwiGLU | None = None
    mxfp4: bool = False

    @staticmethod
    def read(settings: Settings, *, count: int = 128, chosen: int, **fields: Any) -> "Experts":
        """`count` and `chosen` are the family's defaults. transformers writes the count under either of two names."""
        count = settings.integer("num_local_experts" if settings.get("num_experts") is None else "num_experts", count)
        chosen = settings.integer("num_experts_per_tok", chosen)
        settings.require("num_experts_per_tok", chosen <= count, f"at most the {count} experts")
        return Experts(count=count, chosen=chosen, **fields)


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """One Gated DeltaNet layer, in place of attention. If `interleaved`, its projections are stored by key head."""

    spec: RecurrentSpec
    interleaved: bool


@dataclasses.dataclass(frozen=True)
class Layer:
    """What may differ between a model's layers. A token sees the latest `window` tokens, itself included, or all."""

    rope: Rope
    window: int | None = None
    experts: Experts | None = None
    recurrence: Recurrence | None = None


@dataclasses.dataclass(frozen=True)
class BidirectionalLayer(Layer):
    """A layer in which a token sees `window` tokens on each side of itself, or all. A model has only these, or none."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """All that decides an image encoder's function, apart from its weights.

    Attributes:
        image_token: The placeholder for one of its outputs.
        patch_shape: A patch's channels, perhaps its frames, and its rows and columns of pixels.
        merge: A square with so many patches on a side makes one output.
        side: The learned positions cover a square with so many patches on a side.
        rope: Locks a patch by its row and by its column, in images of any size. Without it, the encoder reads tiles.
    """

    image_token: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    norm_epsilon: float
    patch_shape: tuple[int, ...]
    merge: int
    side: int
    rope: Rope | None = None

    @property
    def merged(self) -> int:
        return self.merge**2

    @property
    def patch_values(self) -> int:
        return math.prod(self.patch_shape)

    @property
    def rotates_by_grid(self) -> bool:
        """Whether the decoder, too, places an image's tokens by their rows and columns."""
        return self.rope is not None

    @property
    def fixed_rows(self) -> int | None:
        """The patches in a tile."""
        return None if self.rotates_by_grid else self.side**2

    @property
    def activation_width(self) -> int:
        """About how many float32 values a patch needs at once."""
        return self.patch_values + 2 * self.width + max(6 * self.width, 2 * self.mlp_width)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """All that decides a decoder's function, apart from its weights.

    Attributes:
        norm_offset: Is added to the stored scale of every norm.
        output_norms: Attention and the MLP each have a norm after them, as well as before.
        gated_attention: Each head's output passes a gate, which is projected beside its query.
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
    gated_attention: bool = False
    sinks: bool = False
    overflows_float16: bool = False
    vision: VisionConfig | None = None

    @property
    def causal(self) -> bool:
        return not isinstance(self.layers[0], BidirectionalLayer)

    @property
    def activation_width(self) -> int:
        """About how many float32 values a token needs at once in the widest layer."""
        attention = ((2 + self.gated_attention) * self.heads + 2 * self.kv_heads) * self.head_dim
        recurrences = (6 * layer.recurrence.spec.channels for layer in self.layers if layer.recurrence)
        mlps = (
            2 * layer.experts.chosen * self.width + 3 * layer.experts.width if layer.experts else 3 * self.mlp_width
            for layer in self.layers
        )
        return max(attention, *recurrences, *mlps) + 2 * self.width
