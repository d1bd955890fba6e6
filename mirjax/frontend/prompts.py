"""Normalises the `prompts` and `messages` arguments, which may each be one item or a list."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mirjax.types.errors import InvalidArgumentError
from mirjax.types.prompt import Prompt
from mirjax.types.values import is_integer, plain
from mirjax.types.vllm_names import vllm_advice

PromptLike = str | Sequence[int] | np.ndarray | Prompt
Conversation = Sequence[Mapping[str, Any]]


class TextPair(NamedTuple):
    """Two texts that a classifier reads together, such as a query and a passage."""

    text: str
    text_pair: str


def prompt_of(prompt: Any) -> Prompt:
    prompt = plain(prompt)
    if isinstance(prompt, Prompt):
        return prompt
    if prompt is None or isinstance(prompt, Mapping) or is_conversation(prompt):
        keys = prompt if isinstance(prompt, Mapping) else ()
        fixes = [f"{key!r}: {advice}" for key in keys if (advice := vllm_advice("prompt option", key))]
        fix = "; ".join(fixes) or "messages go to chat"
        raise InvalidArgumentError(f"a prompt is a string, a list of token ids or a Prompt, not {prompt!r:.80}; {fix}")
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


def classified_of(prompts: Any) -> list[Prompt | TextPair | Conversation]:
    """Returns the list that `classify` takes. Strings are a pair only inside it, so `["a", "b"]` is two prompts."""
    prompts = _listed(prompts)
    if not isinstance(prompts, list) or (prompts and is_integer(prompts[0])) or is_conversation(prompts):
        prompts = [prompts]
    return list(map(_classified, prompts))


def _classified(prompt: Any) -> Prompt | TextPair | Conversation:
    prompt = _listed(prompt)
    if is_conversation(prompt):
        return conversations_of(prompt)[0]
    if isinstance(prompt, list) and any(isinstance(part, str) for part in prompt):
        if len(prompt) != 2 or not all(isinstance(part, str) for part in prompt):
            raise InvalidArgumentError(f"a pair is two strings, not {prompt!r:.80}")
        return TextPair(*map(str, prompt))
    if prompt is None or isinstance(prompt, Mapping):
        raise InvalidArgumentError(
            f"a prompt is a string, a pair of strings, a list of messages or of token ids, not {prompt!r:.80}"
        )
    return prompt_of(prompt)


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
    if hasattr(type(value), "columns"):
        raise InvalidArgumentError(
            f"a {type(value).__name__} is a table, whose items are not prompts; give one column, or a list of its rows"
        )
    value = plain(value)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else value
