"""Chat messages in the form that a checkpoint's template wants, with their images taken out."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from mirjax.frontend.prompts import Conversation
from mirjax.values import plain, plain_tree

Message = dict[str, Any]
_IMAGE_KEYS = ("image", "path", "url", "image_url")
_PROBES = ("mirjaxFirstPart", "mirjaxSecondPart")
_PRINTED_PROBE = re.compile(rf"""text['"]: ?['"]{_PROBES[0]}""")


def split_images(messages: Conversation) -> tuple[list[Message], list[Any]]:
    """Plain messages, in which every part is a text or a bare mark of an image. Other content is a `ValueError`."""
    marked, images = list[Message](), list[Any]()
    for message in messages:
        # A table fills the keys that only other messages have with None.
        fields = {key: plain_tree(value) for key, value in message.items() if key != "content" and value is not None}
        if "content" in message:
            fields["content"] = _content(plain(message["content"]), images)
        marked.append({key: fields[key] for key in message if key in fields})
    return marked, images


def for_text_template(messages: list[Message], render: Callable[[list[Message]], str]) -> list[Message]:
    """Keeps the parts of the roles whose parts the template reads. The others' become one string, a part to a line."""
    roles = {str(message["role"]) for message in messages if _has_parts(message)}
    read = {role for role in roles if _reads_parts(role, messages, render)}
    return [message if str(message["role"]) in read else _with_string(message) for message in messages]


def with_parts(message: Message) -> Message:
    """SmolVLM's templates drop a string without a word."""
    if not isinstance(text := message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": text}]}


def _reads_parts(role: str, messages: list[Message], render: Callable[[list[Message]], str]) -> bool:
    """A template that wants strings raises on parts, drops them, or prints them as a list."""
    parts = [{"type": "text", "text": text} for text in _PROBES]
    probed = [{**message, "content": parts} if str(message["role"]) == role else message for message in messages]
    # Other roles go as strings for a template that needs those, and as they came for one that needs parts.
    for trial in ([m if m.get("content") is parts else _with_string(m) for m in probed], probed):
        try:
            text = render(trial)
        except Exception:  # A template is a program, and raises what it likes.
            continue
        return all(probe in text for probe in _PROBES) and not _PRINTED_PROBE.search(text)
    return False


def _has_parts(message: Message) -> bool:
    return isinstance(message.get("content"), list)


def _with_string(message: Message) -> Message:
    if not _has_parts(message):
        return message
    return {**message, "content": "\n".join(part["text"] for part in message["content"])}


def _content(content: Any, images: list[Any]) -> Any:
    if isinstance(content, list | tuple):
        return [_marked(part, images) for part in content]
    if isinstance(content, str | Mapping | int | None) or (isinstance(content, float) and math.isfinite(content)):
        return plain_tree(content)
    # A template would print it as Python does, and a table's empty cell as "nan".
    raise ValueError(f"a message has the content {content!r:.80}; give a string, or a list of parts")


def _marked(part: Any, images: list[Any]) -> dict[str, Any]:
    if isinstance(part, Mapping):
        # A table of parts, as data sets store them, fills the other kinds' keys with None.
        given = [part[key] for key in _IMAGE_KEYS if part.get(key) is not None]
        if len(given) == 1 and part.get("type") in (None, "image", "image_url"):
            images.append(given[0])
            return {"type": "image"}
        if not given and isinstance(part.get("text"), str):
            return {"type": "text", "text": part["text"]}
    raise ValueError(
        f"a message has the part {part!r:.80}; "
        "give {'type': 'text', 'text': ...} or {'type': 'image', 'image': ...}"
    )
