"""How a text becomes one vector: its tokens, the pooling of their hidden states, and the layers after that."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from mirjax.frontend.sentence_layers import Dense, Layer, Normalize, Vector
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.values import is_integer, plain_tree

POOLINGS = ("mean", "first", "last", "max", "mean_sqrt_len_tokens", "weightedmean")
# Each mode by its name here, and by sentence-transformers' name for it.
MODE_NAMES = {mode: mode for mode in POOLINGS} | {"cls": "first", "lasttoken": "last"}


class ChatFormat(NamedTuple):
    """How to embed through the chat template: the text is a user message, and the prefix is a system message.

    Attributes:
        structured: A message's content is a list of parts, and not a string.
        options: For `apply_chat_template`.
        keeps_suffix: A truncated text still ends with the tokens that the template writes after it.
    """

    structured: bool
    options: Mapping[str, Any]
    keeps_suffix: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pooling:
    """The pre- and post-processing of `embed`.

    Attributes:
        truncate: Cuts a text to `max_tokens`, or to the context. Otherwise one that is past the context is refused.
        truncation_side: None for the tokenizer's own.
        image_options: The names of those that the folder sets for its images, which mirjax does not honour.
        modes: Each pools the hidden states into a vector. The vectors are concatenated.
        pools_prefix: Whether the prefix's own tokens are pooled.
        truncate_dim: Keeps this many values of the last layer's output.
        normalize: Scales what is kept to length 1.
    """

    prefix: str = ""
    chat: ChatFormat | None = None
    lower_case: bool = False
    add_special_tokens: bool = True
    truncate: bool = False
    max_tokens: int | None = None
    truncation_side: str | None = None
    image_options: tuple[str, ...] = ()
    modes: tuple[str, ...]
    pools_prefix: bool = True
    layers: tuple[Layer, ...] = ()
    truncate_dim: int | None = None
    normalize: bool = False

    def with_options(self, pooling: Any, normalize: Any, truncate: Any, prefix: Any) -> "Pooling":
        """Applies the options of `LLM.embed`. One that is None changes nothing."""
        pooling, normalize, truncate, prefix = plain_tree([pooling, normalize, truncate, prefix])
        changes: dict[str, Any] = {}
        if pooling is not None:
            modes = pooling if isinstance(pooling, list) else [pooling]
            known = bool(modes) and all(isinstance(mode, str) and mode in MODE_NAMES for mode in modes)
            _require("pooling", pooling, known, f"one of {', '.join(POOLINGS)}, or a list of them")
            changes["modes"] = tuple(MODE_NAMES[mode] for mode in modes)
        if normalize is not None:
            _require("normalize", normalize, isinstance(normalize, bool), "True or False")
            layers = self.layers
            while layers and isinstance(layers[-1], Normalize):
                layers = layers[:-1]
            changes |= {"layers": layers, "normalize": normalize}
        if isinstance(truncate, bool):
            changes["truncate"] = truncate
        elif truncate is not None:
            _require("truncate", truncate, is_integer(truncate) and truncate > 0, "True, False or a number of tokens")
            changes |= {"truncate": True, "max_tokens": truncate}
        if prefix is not None:
            _require("prefix", prefix, isinstance(prefix, str), "a string")
            changes["prefix"] = prefix
        return dataclasses.replace(self, **changes)

    def output_width(self, hidden_width: int) -> int:
        """The length of an embedding. Raises if a layer does not fit what comes before it."""
        width = hidden_width * len(self.modes)
        for layer in self.layers:
            if not isinstance(layer, Normalize) and layer.inputs != width:
                raise InvalidArgumentError(
                    f"the checkpoint's {type(layer).__name__} module takes {layer.inputs} values, but gets {width} "
                    f"with pooling by {' and '.join(self.modes)}; use the pooling that it was trained with"
                )
            if isinstance(layer, Dense):
                width = len(layer.weight)
        return min(width, self.truncate_dim or width)

    def finish(self, pooled: Vector) -> Vector:
        """Applies the layers, truncation and normalisation to the pooled vector."""
        for layer in self.layers:
            pooled = layer(pooled)
        kept = pooled[: self.truncate_dim]
        return Normalize()(kept) if self.normalize else kept


def _require(name: str, value: object, holds: bool, wanted: str) -> None:
    if not holds:
        raise InvalidArgumentError(f"{name} must be {wanted}, but is {value!r:.80}")
