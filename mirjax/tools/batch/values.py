"""Converts a CSV cell or a JSON value to its field's type. `SamplingParams` and `Prompt` check the ranges later."""

import ast
import contextlib
import dataclasses
import json
import unicodedata
import warnings
from collections.abc import Callable
from typing import Any

from mirjax.formats.spellings import plain_name, real_number, whole_number
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.params import SamplingParams
from mirjax.types.prompt import Prompt

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXTS = ("prompt", "text_pair", "continuation", "system", "context_key", "regex", "grammar")
# In a cell these may be one plain string, and `json_schema` takes JSON text as it is.
_STRING_OR_LIST = ("stop", "images")


def value_of(name: str, value: Any, *, in_cell: bool) -> Any:
    """The value of the field `name`. With `in_cell`, `value` is the text of a CSV cell."""
    if name in _TEXTS:
        if not isinstance(value, str):
            raise _wrong(name, value, "text in double quotes")
        return value
    if name in _SCALARS:
        return _SCALARS[name](name, value)
    if in_cell:
        value = _structure(name, value)
    return _STRUCTURES[name](name, value) if name in _STRUCTURES else value


def _wrong(name: str, value: Any, wanted: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is {value!r:.60}; write {wanted}")


def _integer(name: str, value: Any) -> int:
    if (number := whole_number(value)) is None:
        raise _wrong(name, value, "a whole number in digits alone")
    return number


def _number(name: str, value: Any) -> float:
    if (number := real_number(value)) is None:
        raise _wrong(name, value, "a number such as 0.5")
    return number


def _truth(name: str, value: Any) -> bool:
    if (truth := _TRUTHS.get(str(value).strip().lower().removesuffix(".0"))) is None:
        raise _wrong(name, value, "true or false")
    return truth


def _name(name: str, value: Any) -> str:
    """A name may be a number, such as a training step, which a JSON writer leaves without quotes."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise _wrong(name, value, "an adapter's name")
    return str(value).strip()


def _structure(name: str, cell: str) -> Any:
    """Parses a cell as JSON, or as a Python literal, which is how pandas writes a list or a dict."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):
                value = parse(cell.strip())
            if name not in _STRING_OR_LIST or (isinstance(value, list) and all(type(item) is str for item in value)):
                return value
    if name in (*_STRING_OR_LIST, "json_schema"):
        return cell
    raise _wrong(name, cell, "it as JSON")


def _integers(name: str, value: Any) -> list[int]:
    values = value if isinstance(value, list | tuple) else [value]
    return [item if type(item) is int else _integer(f"an item of {name}", item) for item in values]


def _by_integer(name: str, value: Any) -> dict[int, Any]:
    """A dict with integer keys. JSON has only strings for keys, and for `-inf`."""
    if not isinstance(value, dict):
        raise _wrong(name, value, "an object whose keys are whole numbers")
    return {
        _integer(f"a key of {name}", key): _number(f"a value of {name}", item) if isinstance(item, str) else item
        for key, item in value.items()
    }


def _paths(name: str, value: Any) -> list[str]:
    paths = value if isinstance(value, list) else [value]
    if not all(isinstance(path, str) for path in paths):
        raise _wrong(name, value, "a file's path, or a list of them")
    return paths


def _messages(name: str, value: Any) -> list[dict[str, Any]]:
    """Chat messages with their roles normalised, since a template would pass `User` on as an unknown role."""
    messages = value if isinstance(value, list) else []
    if not messages or not all(
        isinstance(message, dict) and isinstance(message.get("role"), str) for message in messages
    ):
        raise _wrong(name, value, 'a list of messages such as {"role": "user", "content": "Hi"}')
    roles = (plain_name(unicodedata.normalize("NFKC", message["role"])) for message in messages)
    return [
        message | {"role": role} if role in _ROLES else message for message, role in zip(messages, roles, strict=True)
    ]


_BY_TYPE: dict[Any, Callable[[str, Any], Any]] = {
    **dict.fromkeys([int, int | None], _integer),
    **dict.fromkeys([float, float | None], _number),
    bool: _truth,
    str: lambda name, value: str(value).strip().lower(),
}
_SCALARS = {
    field.name: _BY_TYPE[field.type]
    for field in (*dataclasses.fields(SamplingParams), *dataclasses.fields(Prompt))
    if field.type in _BY_TYPE
} | {"continue_final_message": _truth, "parallel_tool_calls": _truth, "lora": _name}
_STRUCTURES: dict[str, Callable[[str, Any], Any]] = {
    "messages": _messages,
    "token_ids": _integers,
    "stop_token_ids": _integers,
    "allowed_token_ids": _integers,
    "logit_bias": _by_integer,
    "steering": _by_integer,
    "images": _paths,
}
