"""JSON Lines: one JSON object on each line."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mirjax.types.errors import InvalidArgumentError

# Some readers end a line at the first three, and UTF-8 cannot encode the rest.
_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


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


def json_line(fields: Mapping[str, Any], *, only_ascii: bool = False) -> str:
    """Strict JSON with no line end. Arrays become lists, dataclasses objects, and a number that is not finite null."""
    text = json.dumps(_plain(fields), ensure_ascii=only_ascii, allow_nan=False)
    return _UNSAFE.sub(lambda found: "\ufffd" if found[0] >= "\ud800" else f"\\u{ord(found[0]):04x}", text)


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if np.isfinite(value).all() else _plain(value.tolist())
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    return list(map(_plain, value))
