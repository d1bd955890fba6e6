"""Typed, checked access to a checkpoint's `config.json` and its other JSON files."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from mirjax.models.weight import Scheme
from mirjax.types.errors import CheckpointError
from mirjax.types.values import as_float, is_integer

# Early releases of compressed-tensors wrote the second.
QUANTIZATION_KEYS = "quantization_config", "compression_config"


@dataclasses.dataclass(frozen=True)
class Settings:
    """A JSON object whose getters check each value, and raise a `CheckpointError` that names the key.

    A null counts as absent, and a key with no default is required. `path` and `file` only appear in errors.
    `schemes` has the tensors that the weights hold quantised, once those are listed. It overrules the config.
    """

    values: Mapping[str, Any]
    path: str = ""
    file: str = "config.json"
    schemes: Mapping[str, Scheme] | None = None

    def get(self, name: str, default: Any = None) -> Any:
        """The value, unchecked."""
        return default if self.values.get(name) is None else self.values[name]

    def integer(self, name: str, default: int | None = None) -> int:
        """A positive integer."""
        value = self.get(name, default)
        self.require(name, is_integer(value) and value > 0, "a positive integer")
        return value

    def count(self, name: str, default: int) -> int:
        """An integer that may be 0."""
        value = self.get(name, default)
        self.require(name, is_integer(value) and value >= 0, "0 or a positive integer")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        """A positive, finite number."""
        value = as_float(self.get(name, default))
        self.require(name, 0 < value < math.inf, "a positive number")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        self.require(name, isinstance(value, bool), "true or false")
        return value

    def token(self, name: str, default: int, vocab_size: int) -> int:
        """A token id."""
        value = self.count(name, default)
        self.require(name, value < vocab_size, f"one of the {vocab_size} token ids")
        return value

    def choice(self, name: str, default: str, *others: str) -> str:
        """One of the given strings."""
        value = self.get(name, default)
        self.require(name, value in (default, *others), " or ".join((default, *others)))
        return value

    def section(self, name: str) -> "Settings":
        """A nested object, which is empty if it is absent."""
        value = self.get(name, {})
        self.require(name, isinstance(value, dict), "an object")
        return Settings(value, f"{self.path}{name}.", self.file)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        """Fills in absent keys. An explicit null stays, since that is how a config turns its sliding window off."""
        return dataclasses.replace(self, values={**defaults, **self.values})

    def with_aliases(self, aliases: Mapping[str, str]) -> "Settings":
        """Copies each alias's value to the key that it stands for. As in transformers, the alias wins."""
        return self.replace(**{name: self.get(alias) for alias, name in aliases.items() if self.get(alias) is not None})

    def replace(self, **values: Any) -> "Settings":
        return dataclasses.replace(self, values={**self.values, **values})

    @property
    def text_model(self) -> "Settings":
        """The `text_config` of a multimodal config, or else these same settings."""
        nested = "text_config" in self.values and not str(self.get("model_type")).endswith("_text")
        return self.section("text_config") if nested else self

    @property
    def quantization_config(self) -> "Settings":
        """That section of the config or of its text model. It is empty for a checkpoint in floats."""
        sections = [settings.section(key) for settings in (self, self.text_model) for key in QUANTIZATION_KEYS]
        return next((section for section in sections if section.values), sections[0])

    @property
    def quantization(self) -> str | None:
        """The `quant_method` of a quantised checkpoint."""
        config = self.quantization_config
        return str(config.get("quant_method", "an unnamed method")) if config.values else None

    def require(self, name: str, holds: bool, wanted: str) -> None:
        """Unless `holds`, raises an error that says that `name` must be `wanted`."""
        if not holds:
            found = f"is {self.values[name]!r:.80}" if name in self.values else "is missing"
            raise CheckpointError(f"in {self.file}, {self.path}{name} must be {wanted}, but {found}")
