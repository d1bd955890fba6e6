"""Turns a text into the tokens that sentence-transformers would embed: prefix, chat template, case and length."""

import re
from typing import Any, NamedTuple

from tokenizers import normalizers

from mirjax.frontend.frontend import Frontend
from mirjax.frontend.limits import kept_end
from mirjax.frontend.pooling import ChatFormat, Pooling


class TemplateError(Exception):
    """The chat template failed on one text."""


class Tokenized(NamedTuple):
    """Token ids to embed. `truncated` tokens were cut off, and pooling leaves out the first `skipped`."""

    ids: list[int]
    truncated: int = 0
    skipped: int = 0


def shortened(frontend: Frontend, text: str, pooling: Pooling, limit: int) -> str:
    """Drops the part of a huge text that truncation to `limit` tokens is sure to cut, to avoid tokenizing it."""
    tokenizer = frontend.require_tokenizer("a text prompt")
    return kept_end(tokenizer, text, limit, from_left=_cuts_left(tokenizer, pooling))


def tokenize(frontend: Frontend, text: str, pooling: Pooling, limit: int | None) -> Tokenized:
    """Tokenizes and truncates to `limit` tokens, keeping the special tokens and the end of the chat template."""
    tokenizer = frontend.require_tokenizer("a text prompt")
    ids, ends = _encode(frontend, text, pooling)
    truncated = 0 if limit is None else max(len(ids) - max(limit, sum(ends) + 1), 0)
    if truncated:
        start = ends[0] if _cuts_left(tokenizer, pooling) else len(ids) - ends[1] - truncated
        ids = ids[:start] + ids[start + truncated :]

    if pooling.chat is not None:
        if pooling.chat.keeps_suffix and limit is not None and len(ids) >= limit:
            suffix = _template_suffix(frontend, pooling)[-len(ids) :]
            ids = ids[: len(ids) - len(suffix)] + suffix
        return Tokenized(ids, truncated)
    if pooling.pools_prefix or not pooling.prefix:
        return Tokenized(ids, truncated)
    prefix_ids = _encode(frontend, "", pooling)[0][:limit]
    # A special token at the prefix's end is the one that ends the whole text, which is pooled.
    ends_text = bool(ends[1]) or bool(prefix_ids and prefix_ids[-1] in tokenizer.all_special_ids)
    return Tokenized(ids, truncated, len(prefix_ids) - int(ends_text))


def _cuts_left(tokenizer: Any, pooling: Pooling) -> bool:
    return (pooling.truncation_side or tokenizer.truncation_side) == "left"


def _encode(frontend: Frontend, text: str, pooling: Pooling) -> tuple[list[int], tuple[int, int]]:
    """The ids of the text with its prefix, and how many special tokens the tokenizer added at each end."""
    tokenizer, add_special_tokens = frontend.tokenizer, pooling.add_special_tokens
    if pooling.chat is None:
        text = pooling.prefix + text
    else:
        text = _render(tokenizer, text, pooling.prefix, pooling.chat)
        if tokenizer.bos_token and text.startswith(tokenizer.bos_token):
            add_special_tokens = False
    if pooling.lower_case:
        text = _lower_case(tokenizer, text)
    ids = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    return ids, frontend.special_ends if add_special_tokens else (0, 0)


def _render(tokenizer: Any, text: str, prefix: str, chat: ChatFormat) -> str:
    turns = [("system", prefix), ("user", text)] if prefix else [("user", text)]
    messages = [
        {"role": role, "content": [{"type": "text", "text": content}] if chat.structured else content}
        for role, content in turns
    ]
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **chat.options)
    except Exception as error:  # A template can raise any exception.
        raise TemplateError(f"the chat template, which modality_config asks for, failed: {error}") from error


def _template_suffix(frontend: Frontend, pooling: Pooling) -> list[int]:
    """The tokens that the template writes after any text: the common suffix of the library's two probe texts."""
    first, second = (_encode(frontend, text, pooling)[0] for text in ("0", "1 2 3 4"))
    for shared in range(min(len(first), len(second))):
        if first[-1 - shared] != second[-1 - shared]:
            return first[len(first) - shared :]
    return []


def _lower_case(tokenizer: Any, text: str) -> str:
    """Lower-cases as a tokenizer's normalizer does, leaving added tokens such as `[SEP]` unchanged."""
    lower = normalizers.Lowercase().normalize_str
    kept = [token.content for token in tokenizer.added_tokens_decoder.values() if not token.normalized]
    if not kept:
        return lower(text)
    pieces = re.split(f"({'|'.join(map(re.escape, sorted(kept, key=len, reverse=True)))})", text)
    pieces[::2] = map(lower, pieces[::2])
    return "".join(pieces)
