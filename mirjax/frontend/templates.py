"""Renders a conversation with a checkpoint's chat template."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from mirjax.frontend.messages import Message, for_text_template

# transformers hands these to every template, and many never read them.
_SHOWN_TO_THE_MODEL = ("tools", "documents")


def render_chat(tokenizer: Any, messages: list[Message], options: Mapping[str, Any], *, text_only: bool) -> str:
    """Calls `apply_chat_template` with `options`, and raises whatever the template raises."""
    render = functools.partial(tokenizer.apply_chat_template, tokenize=False, **options)
    if text_only:
        messages = for_text_template(messages, render)
    text = render(messages)
    for name in _SHOWN_TO_THE_MODEL:
        if options.get(name) and text == _without(name, render, messages):
            warnings.warn(
                f"the checkpoint's chat template never reads {name}, so the model does not see them; describe them in "
                "a system message, or give a template that does with chat_template_kwargs={'chat_template': ...}",
                UserWarning,
                stacklevel=1,
            )
    return text


def _without(name: str, render: functools.partial[str], messages: list[Message]) -> str | None:
    try:
        return render(messages, **{name: None})
    except Exception:  # The template needs them, so it reads them.
        return None
