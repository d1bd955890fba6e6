"""Values as strict JSON that is the same in every process, and differs when they do. A run is named by its hash."""

import dataclasses
import dis
import enum
import functools
import hashlib
import json
import math
import os
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mirjax.errors import InvalidArgumentError

TYPE = "__type__"
_LONGEST_LABEL = 60


def digest(described: Any) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True, allow_nan=False).encode()).hexdigest()[:16]


def describe(value: Any, within: tuple[int, ...] = (), loose: bool = False) -> Any:
    """What JSON lacks is an object that names its type. `within` are the ids of the values that hold this one.

    `loose` is for a setting that comes with code. It may hold a log or an engine, so a plain object is only its type.
    """
    if id(value) in within:
        return {TYPE: "cycle"}
    inner = functools.partial(describe, within=(*within, id(value)), loose=loose)
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {TYPE: "float", "value": str(value)}
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        return list(map(inner, value))
    if isinstance(value, set | frozenset):
        return {TYPE: "set", "items": sorted(map(inner, value), key=digest)}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: inner(each) for key, each in value.items()}
        return {TYPE: "dict", "items": sorted(map(inner, value.items()), key=digest)}
    if isinstance(value, np.ndarray | jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        contents = digest(inner(array.tolist())) if array.dtype == object else _hash(array.tobytes())
        return {TYPE: "array", "shape": list(array.shape), "dtype": str(array.dtype), "hash": contents}
    if isinstance(value, bytes):
        return {TYPE: "bytes", "hash": _hash(value)}
    if isinstance(value, complex | np.dtype | types.EllipsisType | slice):
        return {TYPE: type(value).__name__, "value": str(value)}
    if isinstance(value, types.ModuleType | types.BuiltinFunctionType | np.ufunc):
        return {TYPE: value.__name__}
    if isinstance(value, types.CodeType):
        return [_hash(value.co_code), inner(value.co_consts), inner(value.co_names)]
    if isinstance(value, functools.partial):
        return {TYPE: "partial", "function": inner(value.func), "args": inner(value.args)} | inner(value.keywords)
    if isinstance(value, types.MethodType):
        return {TYPE: value.__name__, "hash": digest(inner([value.__func__, value.__self__]))}
    if isinstance(value, types.FunctionType):
        held = [each for each in _captured(value) if not loose or _is_constant(each) or callable(each)]
        return {TYPE: value.__name__, "hash": digest(inner([*_program(value, inner), held]))}
    if isinstance(value, type):
        return {TYPE: value.__name__} | _methods(value, inner)
    if callable(value) and hasattr(value, "__wrapped__"):
        return inner(value.__wrapped__)
    if loose and not dataclasses.is_dataclass(value):
        return {TYPE: type(value).__name__}
    return inner(type(value)) | inner(_attributes(value, inner))


def describe_target(target: Any) -> Any:
    """A function may hold a data set or a log, which is no setting. So of what it holds, only constants count."""
    if isinstance(target, str):
        return target
    if isinstance(target, functools.partial):
        given = [*enumerate(target.args), *sorted(target.keywords.items())]
        settings = [each for each in given if _is_setting(each[1])]
        return describe_target(target.func) | {"given": describe(settings, loose=True)}
    if isinstance(target, types.FunctionType):
        held = [each for each in _captured(target) if _is_constant(each)]
        wrapped = describe_target(target.__wrapped__) if hasattr(target, "__wrapped__") else None
        return {TYPE: target.__name__, "hash": digest([describe([*_program(target, describe), held]), wrapped])}
    if isinstance(target, types.MethodType):
        held = [each for each in sorted(getattr(target.__self__, "__dict__", {}).items()) if _is_constant(each)]
        return describe_target(target.__func__) | {"given": describe(held)}
    return describe_target(target.__wrapped__) if hasattr(target, "__wrapped__") else describe(target)


def describe_files(path: Any) -> str | None:
    """A file by its bytes. A folder of weights is too large for that, so it goes by its files' sizes and times."""
    if not isinstance(path, str | os.PathLike) or not os.path.exists(found := os.path.expanduser(path)):
        return None
    if os.path.isfile(found):
        with open(found, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    files = sorted(each for each in Path(found).iterdir() if each.is_file())
    return digest([[each.name, each.stat().st_size, each.stat().st_mtime_ns] for each in files])


def cell(described: Any) -> Any:
    """For a table: a number or a string as it is, and anything else as a short text that tells it from others."""
    if not isinstance(described, list | dict):
        return described
    text = _text(described)
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 12]}... #{digest(described)[:6]}"


def _text(described: Any) -> str:
    if isinstance(described, list):
        return f"[{', '.join(map(_text, described))}]"
    if not isinstance(described, dict):
        return repr(described)
    if described.get(TYPE) == "float":
        return described["value"]
    shown = ", ".join(f"{name}={_text(each)}" for name, each in described.items() if name not in (TYPE, "hash"))
    mark = f" #{described['hash'][:4]}" if TYPE in described and "hash" in described else ""
    return (f"{described.get(TYPE, '')}({shown})" if shown else described.get(TYPE, "{}")) + mark


def _hash(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]


def _program(function: types.FunctionType, inner: Any) -> list[Any]:
    """Its code, which has no comments or line numbers, its defaults, and the constants that it reads."""
    names = sorted(name for name in set(_names(function.__code__)) if not name.startswith("__"))
    read = {name: function.__globals__[name] for name in names if name in function.__globals__}
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    constants = {name: each for name, each in read.items() if _is_constant(each)}
    return [function.__code__, inner(list(filter(_is_setting, defaults)), loose=True), constants]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for each in code.co_consts:
        yield from _names(each) if isinstance(each, types.CodeType) else ()


def _captured(function: types.FunctionType) -> Iterator[Any]:
    for each in function.__closure__ or ():
        try:
            yield each.cell_contents
        except ValueError:  # The variable has no value yet.
            continue


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    return isinstance(value, str | bytes | int | float | np.generic | os.PathLike | None)


def _is_setting(value: Any) -> bool:
    """Whether it counts as an argument of a partial, a default or an attribute of a class."""
    data = isinstance(value, list | tuple | range | set | frozenset | Mapping | enum.Enum | np.ndarray | jax.Array)
    return data or _is_constant(value) or dataclasses.is_dataclass(value) or callable(value)


def _methods(kind: type, inner: Any) -> dict[str, str]:
    """The code and settings of a user's class. Those of mirjax's own go with its version."""
    members = [
        [name, inner(member) if isinstance(member, types.FunctionType) else inner(member, loose=True)]
        for base in kind.__mro__
        if base.__module__.partition(".")[0] not in ("mirjax", "builtins", "abc", "typing", "numpy", "jax")
        for name, declared in vars(base).items()
        if (name == "__call__" or not name.startswith("__")) and _is_setting(member := _unwrapped(declared))
    ]
    return {"hash": digest(members)} if members else {}


def _unwrapped(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    return member.func if isinstance(member, functools.cached_property) else getattr(member, "__func__", member)


def _attributes(value: Any, inner: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        # A field at its default is left out, so that a release which adds one keeps the names of old runs.
        pairs = ((field, getattr(value, field.name, None)) for field in dataclasses.fields(value))
        return {
            field.name: own
            for field, own in pairs
            if not (type(own) is type(field.default) and inner(own) == inner(field.default))
        }
    if not hasattr(value, "__dict__") or isinstance(value, Iterator):
        raise InvalidArgumentError(
            f"{value!r:.80} cannot be stored, so a later sweep could not tell whether it had changed; use numbers, "
            "strings, lists, dicts, arrays, dataclasses, functions or plain objects"
        )
    return vars(value)
