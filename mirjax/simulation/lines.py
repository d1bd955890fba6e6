"""Text files line by line, however they were saved, and errors that name the line."""

import codecs
import contextlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mirjax.errors import InvalidArgumentError

FilePath = str | os.PathLike[str]
Lines = Iterator[tuple[int, str]]

_COMMENTS = ("#", "//", "```")
_PACKED = {b"\x1f\x8b": "compressed with gzip; unpack it", b"PK\x03\x04": "a workbook or an archive; save it as text"}


def read_lines(path: FilePath) -> Lines:
    """The lines that are neither blank nor comments, each with its number as an editor shows it."""
    try:
        with Path(path).expanduser().open("rb") as file:
            start = file.peek(4)
            for magic, what in _PACKED.items():
                if start.startswith(magic):
                    raise InvalidArgumentError(f"{path} is {what} first")
            encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
            # Every field that is read is ASCII, so text in a legacy encoding beside them does no harm.
            with io.TextIOWrapper(file, encoding, errors="replace") as text:
                for number, line in enumerate(text, start=1):
                    # Files that were joined have a byte-order mark at each joint.
                    line = line.lstrip("\ufeff").rstrip()
                    if line and not line.lstrip().startswith(_COMMENTS):
                        yield number, line
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}; check the path") from None


@contextlib.contextmanager
def at_line(path: FilePath, number: int) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}, line {number}: {error}") from None


def json_object(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise InvalidArgumentError(f"it is not JSON ({cause}); write one whole object on each line") from None
    if not isinstance(fields, dict):
        raise InvalidArgumentError(f"{line!r:.60} is not a JSON object; write one whole object on each line")
    return fields
