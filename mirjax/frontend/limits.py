"""Refuses a text that is too long before it is tokenized whole, which takes about 80 bytes for each character."""

from collections.abc import Mapping
from typing import Any

from mirjax.frontend.inputs import invalid_unicode

# About four million tokens of English.
MOST_PROMPT_CHARS = 2**24
_PIECE_CHARS = 2**16
# A cut changes the tokens beside it, so pieces must exceed a context by this factor to prove that the whole does.
_MARGIN = 2
_FIX = "shorten it, or raise max_model_len if the model allows"


def too_many_characters(value: Any) -> str | None:
    """Why a text, or all the texts in some messages, cannot be a prompt of any model."""
    if (count := _characters(value)) <= MOST_PROMPT_CHARS:
        return None
    return f"the prompt has {count:,} characters, but the limit is {MOST_PROMPT_CHARS:,}; shorten it"


def too_many_tokens(tokenizer: Any, text: str, context: int) -> str | None:
    """Tokenizes a long text in pieces, and stops once it is far past the context. None does not say that it fits."""
    if (length := _enough_characters(tokenizer, text, context)) is None:
        return None
    return (
        f"the first {length:,} of the prompt's {len(text):,} characters already have more tokens than a context of "
        f"{context}; {_FIX}"
    )


def too_many_ids(count: int, context: int) -> str | None:
    """For token ids that are too many to be worth checking and keeping."""
    return f"the prompt has {count} tokens, more than a context of {context}; {_FIX}" if count > _far(context) else None


def kept_end(tokenizer: Any, text: str, tokens: int, *, from_left: bool) -> str:
    """Enough of a text that is to be truncated to so many tokens. `from_left` says which end is cut off."""
    length = _enough_characters(tokenizer, text, tokens, from_end=from_left) or len(text)
    return text[len(text) - length :] if from_left else text[:length]


def _enough_characters(tokenizer: Any, text: str, tokens: int, *, from_end: bool = False) -> int | None:
    """How many characters at one end of a long text have far more than so many tokens, if any do."""
    if len(text) <= max(_PIECE_CHARS, _MARGIN * tokens):
        return None
    count = 0
    for start in range(0, min(len(text), MOST_PROMPT_CHARS), _PIECE_CHARS):
        stop = min(start + _PIECE_CHARS, len(text))
        piece = text[len(text) - stop : len(text) - start] if from_end else text[start:stop]
        if invalid_unicode(piece):
            return stop  # The caller refuses it.
        count += len(tokenizer.encode(piece, add_special_tokens=False, verbose=False))
        if count > _far(tokens):
            return stop
    return None


def _far(tokens: int) -> int:
    return _MARGIN * tokens + _PIECE_CHARS // 64


def _characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(_characters, value.values()))
    return sum(map(_characters, value)) if isinstance(value, list | tuple) else 0
