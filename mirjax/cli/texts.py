"""A text for each line in, and a line of JSON for each result out."""

import json
import math
import sys
from typing import Any

from mirjax.errors import InvalidArgumentError


def stdin_lines(flag: str) -> list[str]:
    """Blank lines count, so that results keep their line numbers."""
    text = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if not text:
        raise InvalidArgumentError(f"there is no text; give {flag}=TEXT, or pipe in a line for each")
    return [line.removesuffix("\r") for line in text.removesuffix("\n").split("\n")]


def json_line(**fields: Any) -> str:
    """Strict JSON, in which a number that is not finite is null."""

    def finite(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(finite, value))
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps({name: finite(value) for name, value in fields.items()})
