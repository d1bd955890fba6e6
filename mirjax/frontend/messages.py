"""Chat messages in the form that a checkpoint's template wants, with their images taken out."""

import math
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from mirjax.frontend.prompts import Conversation
from mirjax.types.values import is_missing, plain, plain_tree

Message = dict[str, Any]
_IMAGE_KEYS = ("image", "path", "url", "image_url")
_TEXT_TYPES = (None, "text", "input_text", "output_text")
_MEDIA_TYPE = re.compile("image|audio|video|file|document")
_PROBES = ("mirjaxFirstPart", "mirjaxSecondPart")
_PRINTED_PROBE = re.compile(rf"""text['"]: ?['"]{_PROBES[0]}""")


def split_images(messages: Conversation) -> tuple[list[Message], list[Any]]:
    """Returns the messages with each image replaced by `{"type": "image"}`, and the images.

    Raises `ValueError` for content that no template could render.
    """
    marked, images = list[Message](), list[Any]()
    for message in messages:
        fields = _filled({key: value for key, value in message.items() if key != "content"})
        if "content" in message:
            fields["content"] = _content(plain(message["content"]), images)
        marked.append({key: fields[key] for key in message if key in fields})
    return marked, images


def for_text_template(messages: list[Message], render: Callable[[list[Message]], str]) -> list[Message]:
    """Adapts messages to a text-only template.

    A role keeps its lists of parts if the template reads them. Otherwise the parts are joined with newlines.
    """
    roles = {str(message["role"]) for message in messages if _has_parts(message)}
    parts_read = {role: _parts_read(role, messages, render) for role in roles}
    shaped = []
    for message in messages:
        count = parts_read.get(str(message["role"]), 0)
        if count == 0:
            _require_text(message)
        elif count == 1 and _has_parts(message) and message["content"][1:]:
            problem = f"the checkpoint's chat template reads only the first part of a {message['role']} message"
            warnings.warn(f"{problem}, so the model does not see the others; give one", UserWarning, stacklevel=1)
        shaped.append(message if count else _with_string(message))
    return shaped


def with_parts(message: Message) -> Message:
    """Wraps string content in a text part, since SmolVLM's templates silently drop strings."""
    if not isinstance(text := message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": text}]}


def _parts_read(role: str, messages: list[Message], render: Callable[[list[Message]], str]) -> int:
    """How many of two probe parts the template renders.

    A template that wants strings raises on parts, drops them, or prints them as a list.
    """
    parts = [{"type": "text", "text": text} for text in _PROBES]
    probed = [{**message, "content": parts} if str(message["role"]) == role else message for message in messages]
    # Other roles go as strings for a template that needs those, and as they came for one that needs parts.
    for trial in ([m if m.get("content") is parts else _with_string(m) for m in probed], probed):
        try:
            text = render(trial)
        except Exception:  # A template can raise any exception.
            continue
        return 0 if _PRINTED_PROBE.search(text) else sum(probe in text for probe in _PROBES)
    return 0


def _require_text(message: Message) -> None:
    if not _has_parts(message):
        return
    for part in message["content"]:
        if part["type"] != "text":
            raise ValueError(f"it takes only text, but a message has the part {part!r:.80}; take that out")


def _has_parts(message: Message) -> bool:
    return isinstance(message.get("content"), list)


def _with_string(message: Message) -> Message:
    if not _has_parts(message):
        return message
    return {**message, "content": "\n".join(part.get("text", "") for part in message["content"])}


def _content(content: Any, images: list[Any]) -> Any:
    if isinstance(content, list | tuple):
        return [_marked(part, images) for part in content]
    if isinstance(content, str | Mapping | int | None) or (isinstance(content, float) and math.isfinite(content)):
        return plain_tree(content)
    # A template would print it as Python does, and a table's empty cell as "nan".
    raise ValueError(f"a message has the content {content!r:.80}; give a string, or a list of parts")


def _filled(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Drops None and NaN values, which a table puts in the keys that only other rows have."""
    return {key: plain_tree(value) for key, value in fields.items() if not is_missing(value)}


def _marked(part: Any, images: list[Any]) -> dict[str, Any]:
    if isinstance(part, Mapping):
        given = [part[key] for key in _IMAGE_KEYS if not is_missing(part.get(key))]
        if len(given) == 1 and part.get("type") in (None, "image", "image_url"):
            images.append(given[0])
            return {"type": "image"}
        fields = _filled(part)
        kind = "text" if fields.get("type") in _TEXT_TYPES else fields["type"]
        if kind == "text" and not given and isinstance(fields.get("text"), str):
            return fields | {"type": kind}
        if kind != "text" and not given and not _MEDIA_TYPE.search(str(kind)):
            return fields  # Such as a model's thinking, which only the template knows.
    raise ValueError(
        f"a message has the part {part!r:.80}; "
        "give {'type': 'text', 'text': ...} or {'type': 'image', 'image': ...}"
    )
