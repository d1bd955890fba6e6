"""Tensor names for a decoder whose checkpoints do not use Llama's."""

from collections.abc import Mapping
from typing import NamedTuple


class Prefixes(NamedTuple):
    """The two directions of `Decoder.stored_name` and `Decoder.public_name`.

    Attributes:
        base: The prefix of the model without its head. A checkpoint of that alone leaves it out.
        parts: For each part under `base`, the prefix that its weights ask for.
        head: The prefix of the LM head.
    """

    base: str
    parts: Mapping[str, str]
    head: str = "lm_head."

    def stored_name(self, name: str) -> str:
        inner = name.removeprefix(self.base)
        for theirs, ours in (*self.parts.items(), (self.head, "lm_head.")):
            if inner.startswith(theirs):
                return ours + inner.removeprefix(theirs)
        return name

    def public_name(self, name: str) -> str:
        for theirs, ours in self.parts.items():
            if name.startswith(ours):
                return self.base + theirs + name.removeprefix(ours)
        return self.head + name.removeprefix("lm_head.") if name.startswith("lm_head.") else name
