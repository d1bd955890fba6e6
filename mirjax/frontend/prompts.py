"""Normalises the `prompts` and `messages` arguments, which may each be one item or a list."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mirjax.types.errors import InvalidArgumentError
from mirjax.types.prompt import Prompt
from mirjax.types.values import is_integer, plain

PromptLike = str | Sequence[int] | np.ndarray | Prompt
Conversation = Sequence[Mapping[str, Any]]


def prompt_of(prompt: Any) -> Prompt:
    prompt = plain(prompt)
    if isinstance(prompt, Prompt):
        return prompt
    if prompt is None or isinstance(prompt, Mapping) or is_conversation(prompt):
        raise InvalidArgumentError(
            f"a prompt is a string, a list of token ids or a Prompt, not {prompt!r:.80}; messages go to chat"
        )
    return Prompt(text=prompt) if isinstance(prompt, str) else Prompt(token_ids=prompt)


def prompts_of(prompts: Any) -> list[Prompt]:
    """Returns a list of prompts. A flat list of integers is one prompt, and an empty list is none."""
    if not isinstance(prompts := _listed(prompts), list):
        return [prompt_of(prompts)]
    return [prompt_of(prompts)] if prompts and is_integer(prompts[0]) else [prompt_of(prompt) for prompt in prompts]


def pairs_of(contexts: Any, continuations: Any) -> list[tuple[Prompt, Prompt]]:
    firsts, seconds = prompts_of(contexts), prompts_of(continuations)
    if len(firsts) != len(seconds) and 1 not in (len(firsts), len(seconds)):
        raise InvalidArgumentError(
            f"there are {len(firsts)} contexts but {len(seconds)} continuations; give as many of each, or one of either"
        )
    firsts = firsts * len(seconds) if len(firsts) == 1 else firsts
    return list(zip(firsts, seconds * len(firsts) if len(seconds) == 1 else seconds, strict=True))


def is_conversation(value: object) -> bool:
    value = plain(value)
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def conversations_of(messages: Any) -> list[Conversation]:
    """Returns a list of conversations. Any iterable counts as a list, such as an array or a table's column."""
    messages = _listed(messages)
    many = isinstance(messages, list) and not is_conversation(messages)
    conversations = list(map(_listed, messages)) if many else [messages]
    for given in conversations:
        if not isinstance(given, list) or not all(isinstance(m, Mapping) and "role" in m for m in given):
            raise InvalidArgumentError(
                f"a conversation is a list of messages such as {{'role': 'user', 'content': 'Hi'}}, not {given!r:.80}"
            )
    return conversations


def _listed(value: Any) -> Any:
    """Converts an iterable to a list, unless it is a string, bytes or a mapping."""
    value = plain(value)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else value
