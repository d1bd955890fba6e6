"""Length limits that refuse a huge text before it is fully tokenized, which takes about 80 bytes per character."""

from collections.abc import Mapping
from typing import Any

from mirjax.frontend.inputs import invalid_unicode

# About four million tokens of English.
MOST_PROMPT_CHARS = 2**24
_PIECE_CHARS = 2**16
# Cutting a text changes the tokens at the cut, so the chunks must exceed the context by this factor to prove that the
# whole text does.
_MARGIN = 2
_FIX = "shorten it, or raise max_model_len if the model allows"


def too_many_characters(value: Any) -> str | None:
    """An error message if a text, or all the texts in some messages, exceed `MOST_PROMPT_CHARS`."""
    if (count := _characters(value)) <= MOST_PROMPT_CHARS:
        return None
    return f"the prompt has {count:,} characters, but the limit is {MOST_PROMPT_CHARS:,}; shorten it"


def too_many_tokens(tokenizer: Any, text: str, context: int) -> str | None:
    """An error message if the text is far longer than the context.

    It tokenizes in chunks and stops early. None does not mean that the text fits.
    """
    if (length := _enough_characters(tokenizer, text, context)) is None:
        return None
    return (
        f"the first {length:,} of the prompt's {len(text):,} characters already have more tokens than a context of "
        f"{context}; {_FIX}"
    )


def too_many_ids(count: int, context: int) -> str | None:
    """An error message if there are too many token ids to be worth checking and keeping."""
    return f"the prompt has {count} tokens, more than a context of {context}; {_FIX}" if count > _far(context) else None


def kept_end(tokenizer: Any, text: str, tokens: int, *, from_left: bool) -> str:
    """The part of a text that truncation to `tokens` tokens may keep. `from_left` says which end is cut off."""
    length = _enough_characters(tokenizer, text, tokens, from_end=from_left) or len(text)
    return text[len(text) - length :] if from_left else text[:length]


def _enough_characters(tokenizer: Any, text: str, tokens: int, *, from_end: bool = False) -> int | None:
    """The length of a prefix (or suffix) that has far more than `tokens` tokens, or None if there is none."""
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
