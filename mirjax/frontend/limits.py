"""Refuses a text that is too long before it is tokenized whole, which takes about 80 bytes for each character."""

from collections.abc import Mapping
from typing import Any

# About four million tokens of English.
MOST_PROMPT_CHARS = 2**24
_PIECE_CHARS = 2**16
# A cut changes the tokens beside it, so pieces must exceed a context by this factor to prove that the whole does.
_MARGIN = 2


def too_many_characters(value: Any) -> str | None:
    """Why a text, or all the texts in some messages, cannot be a prompt of any model."""
    if (count := _characters(value)) <= MOST_PROMPT_CHARS:
        return None
    return f"the prompt has {count:,} characters, but the limit is {MOST_PROMPT_CHARS:,}; shorten it"


def too_many_tokens(tokenizer: Any, text: str, context: int) -> str | None:
    """Tokenizes a long text in pieces, and stops once it is far past the context. None does not say that it fits."""
    if len(text) <= max(_PIECE_CHARS, _MARGIN * context):
        return None
    count = 0
    for start in range(0, len(text), _PIECE_CHARS):
        piece = text[start : start + _PIECE_CHARS]
        count += len(tokenizer.encode(piece, add_special_tokens=False, verbose=False))
        if count > _MARGIN * context + _PIECE_CHARS // 64:
            return (
                f"the first {start + len(piece):,} of the prompt's {len(text):,} characters have about {count:,} tokens"
                f", more than a context of {context}; shorten it, or raise max_model_len if the model allows"
            )
    return None


def _characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(_characters, value.values()))
    return sum(map(_characters, value)) if isinstance(value, list | tuple) else 0
