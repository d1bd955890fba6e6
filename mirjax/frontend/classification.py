"""Builds the inputs of `classify`: the tokens that transformers would classify, and the one that the head reads."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mirjax.frontend.frontend import Frontend
from mirjax.frontend.inputs import Input
from mirjax.frontend.limits import kept_end
from mirjax.frontend.prompts import Conversation, TextPair
from mirjax.frontend.readings import NO_SAMPLING, within_context
from mirjax.models import Settings
from mirjax.types.errors import ErrorCode, InvalidArgumentError
from mirjax.types.prompt import Prompt
from mirjax.types.request import Reading
from mirjax.types.values import is_integer, plain


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classifying:
    """The settings of one call of `classify`.

    Attributes:
        context: The engine's maximum length.
        limit: Longer prompts are cut to this many tokens. With None, one that is past the context is refused.
        first_token: The head reads the first token, and not the last that is not `pad_token`.
        template_options: More variables for the chat template.
    """

    context: int
    limit: int | None
    first_token: bool
    pad_token: int | None
    template_options: Mapping[str, Any]


class _Tokens(NamedTuple):
    ids: list[int]
    types: Sequence[int] = ()
    truncated: int = 0


def truncation_limit(truncate: Any, context: int) -> int | None:
    """The number of tokens that `classify`'s option `truncate` cuts a prompt to."""
    truncate = plain(truncate)
    if isinstance(truncate, bool | None):
        return context if truncate else None
    if not is_integer(truncate) or truncate <= 0:
        raise InvalidArgumentError(f"truncate must be True, False or a number of tokens, but is {truncate!r:.80}")
    return min(truncate, context)


def read_pad_token(settings: Settings) -> int | None:
    """The text model's `pad_token_id`. If the config leaves it out, the family's default in transformers applies."""
    text = settings.text_model
    if "pad_token_id" in text.values:
        token = text.get("pad_token_id")
        text.require("pad_token_id", token is None or is_integer(token), "a token id or null")
        return token
    from transformers import CONFIG_MAPPING

    model_type = text.get("model_type", settings.get("model_type"))
    if model_type not in CONFIG_MAPPING:
        return None
    return getattr(CONFIG_MAPPING[model_type]().get_text_config(), "pad_token_id", None)


def label_names(settings: Settings | None, count: int) -> list[str]:
    """A config's `id2label` if it is for `count` labels, and otherwise transformers' default names."""
    named = settings.section("id2label").values if settings else {}
    if named.keys() == set(map(str, range(count))):
        return [str(named[str(index)]) for index in range(count)]
    return [f"LABEL_{index}" for index in range(count)]


def read_classification(frontend: Frontend, given: Prompt | TextPair | Conversation, how: Classifying) -> Input:
    """The input that classifies a prompt, a pair of texts or a conversation."""
    if isinstance(given, TextPair):
        source = _read_texts(frontend, Prompt(given.text), given, how)
    elif not isinstance(given, Prompt):
        source = _read_messages(frontend, given, how)
    elif given.text is not None:
        source = _read_texts(frontend, given, [given.text], how)
    else:
        ids = given.token_ids or ()
        kept = list(ids[: how.limit])
        source = frontend.read_tokens(given, NO_SAMPLING, kept)._replace(truncated=len(ids) - len(kept))
    source = within_context(source, how.context)
    if source.refusal:
        return source
    position = 0 if how.first_token else _last_unpadded(source.token_ids, how.pad_token)
    reading = Reading(position, position + 1, pooled=True, classified=True)
    return source.with_request(causal=frontend.causal, reading=reading, samples=False)


def _last_unpadded(ids: Sequence[int], pad_token: int | None) -> int:
    """As in transformers, a prompt that is all padding is read at its first token."""
    return next((position for position in reversed(range(len(ids))) if ids[position] != pad_token), 0)


def _read_messages(frontend: Frontend, messages: Conversation, how: Classifying) -> Input:
    """A reward model judges a finished conversation, so the template starts no new turn."""
    options = {"add_generation_prompt": False, **how.template_options}
    if not frontend.has_chat_template(options):
        message = "the checkpoint has no chat template; give a text or a pair of texts, and no messages"
        return Input.refused(Prompt(""), NO_SAMPLING, message)
    rendered = frontend.render(messages, Prompt(""), NO_SAMPLING, options)
    if isinstance(rendered, Input):
        return rendered
    return _read_texts(frontend, rendered, [rendered.text or ""], how, add_special_tokens=False)


def _read_texts(
    frontend: Frontend, prompt: Prompt, texts: Sequence[str], how: Classifying, *, add_special_tokens: bool = True
) -> Input:
    tokenizer = frontend.require_tokenizer("a text prompt")
    if how.limit is not None:
        texts = [kept_end(tokenizer, text, how.limit, from_left=tokenizer.truncation_side == "left") for text in texts]
    for text in texts:
        if refused := frontend.refuse_text(prompt, NO_SAMPLING, text, how.context if how.limit is None else None):
            return refused
    ids, types, truncated = _tokenize(tokenizer, texts, how.limit, add_special_tokens)
    source = frontend.read_tokens(prompt, NO_SAMPLING, ids)._replace(truncated=truncated)
    known_types = frontend.abilities.token_types
    if source.refusal or not known_types or not any(types):
        return source
    if max(types) >= known_types:
        message = f"the tokenizer gives the token type {max(types)}, but the config's type_vocab_size is {known_types}"
        return source.refuse(ErrorCode.INVALID_PROMPT, f"{message}; give one text, or use the model's own tokenizer")
    return source.with_request(token_types=tuple(types))


def _tokenize(tokenizer: Any, texts: Sequence[str], limit: int | None, add_special_tokens: bool) -> _Tokens:
    """Tokenizes one text or a pair, and truncates it as the tokenizer would, keeping the special tokens.

    The tokenizer's own truncation changes its state, which other threads share.
    """
    # Only in a batch does an empty second text count as one.
    batch = tokenizer(
        *([text] for text in texts),
        add_special_tokens=add_special_tokens,
        return_special_tokens_mask=True,
        verbose=False,
    )
    ids, types = batch["input_ids"][0], batch.get("token_type_ids", [()])[0]
    if limit is None or len(ids) <= limit:
        return _Tokens(ids, types)

    ordinary = [position for position, special in enumerate(batch["special_tokens_mask"][0]) if not special]
    split = len(tokenizer.encode(texts[0], add_special_tokens=False, verbose=False)) if texts[1:] else len(ordinary)
    parts, room = (ordinary[:split], ordinary[split:]), max(limit - (len(ids) - len(ordinary)), len(texts))
    cut: set[int] = set()
    for part, length in zip(parts, _longest_first(split, len(ordinary) - split, room), strict=True):
        cut.update(part[: len(part) - length] if tokenizer.truncation_side == "left" else part[length:])
    kept = [position for position in range(len(ids)) if position not in cut]
    return _Tokens([ids[position] for position in kept], types and [types[position] for position in kept], len(cut))


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each of two texts keeps. The shorter one loses none unless it has over half of the room."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
