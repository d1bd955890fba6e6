"""Chat messages in the form that a checkpoint's template wants, with their images taken out."""

from collections.abc import Mapping
from typing import Any

from mirjax.frontend.prompts import Conversation

_IMAGE_KEYS = ("image", "path", "url", "image_url")


def split_images(messages: Conversation) -> tuple[list[dict[str, Any]], list[Any]]:
    """Every part becomes a text or a bare mark of an image. Any other kind of part is a `ValueError`."""
    marked, images = [dict(message) for message in messages], list[Any]()
    for message in marked:
        if isinstance(message.get("content"), list | tuple):
            message["content"] = [_marked(part, images) for part in message["content"]]
    return marked, images


def with_strings(message: dict[str, Any]) -> dict[str, Any]:
    """The templates of text models want a string."""
    if not isinstance(parts := message.get("content"), list):
        return message
    return {**message, "content": "\n".join(part["text"] for part in parts)}


def with_parts(message: dict[str, Any]) -> dict[str, Any]:
    """SmolVLM's templates drop a string without a word."""
    if not isinstance(text := message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": text}]}


def _marked(part: Any, images: list[Any]) -> dict[str, Any]:
    if isinstance(part, Mapping):
        # A table of parts, as data sets store them, fills the other kinds' keys with None.
        given = [part[key] for key in _IMAGE_KEYS if part.get(key) is not None]
        if len(given) == 1 and part.get("type", "image") in ("image", "image_url"):
            images.append(given[0].get("url") if isinstance(given[0], Mapping) else given[0])
            return {"type": "image"}
        if not given and isinstance(part.get("text"), str):
            return {"type": "text", "text": part["text"]}
    raise ValueError(
        f"a message has the part {part!r:.80}; "
        "give {'type': 'text', 'text': ...} or {'type': 'image', 'image': ...}"
    )
