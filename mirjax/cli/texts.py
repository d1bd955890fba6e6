"""A text for each line in, and a line of JSON for each result out."""

import sys
from typing import Any

from mirjax.formats import json_lines
from mirjax.formats.lines import decode
from mirjax.types.errors import InvalidArgumentError


def stdin_text() -> str:
    """All of stdin. A text with a byte that could not be decoded is refused by the engine as invalid Unicode."""
    return "".join(decode([sys.stdin.buffer.read()]))


def stdin_lines(flag: str) -> list[str]:
    """Blank lines count, so that results keep their line numbers."""
    text = "" if sys.stdin.isatty() else stdin_text()
    if not text:
        raise InvalidArgumentError(f"there is no text; give {flag}=TEXT, or pipe in a line for each")
    return [line.removesuffix("\r") for line in text.removesuffix("\n").split("\n")]


def json_line(**fields: Any) -> str:
    """In ASCII, which stdout takes under any locale."""
    return json_lines.json_line(fields, only_ascii=True)
