"""A row of input, which is the same whatever file it came from."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple


class Columns(NamedTuple):
    """What a command reads. A row needs one of `content`, the first of which a line of text stands for."""

    content: tuple[str, ...]
    options: tuple[str, ...]


class Row(NamedTuple):
    """`index` counts rows from 0, bad ones too, and `line` is where it starts. With an `error`, it cannot run.

    Its `digest` is of its id and its fields, and so outlasts a change of format or of line ends.
    """

    index: int  # type: ignore[assignment]
    line: int
    id: Any
    fields: dict[str, Any]
    digest: str
    error: str | None = None


class Rows(NamedTuple):
    """`name` is for messages. A `pipe` can keep its reader waiting. `start` is the first text that was read."""

    name: str
    each: Iterator[Row]
    pipe: bool
    start: str = ""


def digest_of(value: Any) -> str:
    """It starts with a letter, so that no reader takes it for a number."""
    return "h" + hashlib.sha256(ascii(value).encode()).hexdigest()[:15]
