"""A batch's rows of input, in one form whatever the file's format."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

# The lines of output for one row: one for each sample.
Records = list[dict[str, Any]]


class Columns(NamedTuple):
    """The columns that a command reads. A row needs one of `content`, and a line of plain text fills the first."""

    content: tuple[str, ...]
    options: tuple[str, ...]


class Row(NamedTuple):
    """One row of input.

    Attributes:
        index: Its number from 0, counting bad rows too.
        line: The line of the file on which it starts.
        id: The value of its `id` column, if any.
        fields: Its other values, converted.
        digest: A hash of its id and fields, which survives a change of format or of line endings.
        error: Why it cannot run, if it cannot.
    """

    index: int  # type: ignore[assignment]
    line: int
    id: Any
    fields: dict[str, Any]
    digest: str
    error: str | None = None


class Rows(NamedTuple):
    """An open input.

    Attributes:
        name: The file's name, for messages.
        iterator: Reads the rows as they are needed.
        pipe: Whether a read may block.
        start: The first text that was read.
    """

    name: str
    iterator: Iterator[Row]
    pipe: bool
    start: str = ""


def digest_of(value: Any) -> str:
    """A short hash of the value's `repr`. It starts with a letter, so that no reader takes it for a number."""
    return "h" + hashlib.sha256(ascii(value).encode()).hexdigest()[:15]
