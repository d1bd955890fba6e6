"""Turns any Python value, code included, into strict JSON, and hashes that.

Stored sweeps and batch output are found by these hashes, so a change to the JSON needs a new format of both.
"""

import copyreg
import dataclasses
import enum
import functools
import hashlib
import io
import json
import logging
import math
import os
import sys
import types
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import flags

from mirjax.fingerprint import bytecode
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.values import as_array, is_tensor

logger = logging.getLogger("mirjax")

# The key under which a JSON object names the Python type that it stands for.
TYPE = "__type__"
# Members that `dataclasses`, `abc` and `enum` generate. They follow from the class's fields, and so are skipped.
_GENERATED = ("__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__", "_abc_impl", "_value2member_map_")


class CodeFingerprint(NamedTuple):
    """What `fingerprint_code` found.

    Attributes:
        name: The function's name, or the object's class name.
        hash: Covers the bytecode, the object's attributes, and every value that the code reads.
        strings: All strings among those values. Some may be the names of data files.
        reads_environ: Whether the code reads environment variables.
    """

    name: str
    hash: str
    strings: set[str]
    reads_environ: bool

    @property
    def label(self) -> str:
        """The name and the hash in one string, to compare and to show in errors."""
        return f"{self.name} #{self.hash}"

    def as_json(self) -> dict[str, str]:
        return {TYPE: self.name, "hash": self.hash}


def fingerprint_code(code: Any) -> CodeFingerprint:
    """Fingerprints a function, or an object with methods, together with everything that it reads.

    That takes in its helpers, globals, closure, absl flags and environment variables. Comments and line numbers do not
    count. Library code counts by name alone, except in the package that defines `code`. The hash covers bytecode, so it
    differs between minor versions of Python. This never raises: a value that cannot be read counts as changed.
    """
    inner = _without_partials(code)
    describer = _Describer(package=str(getattr(inner, "__module__", None)).partition(".")[0])
    described = describer.with_environ(describer.describe(code))
    name = getattr(inner, "__name__", type(inner).__name__)
    return CodeFingerprint(name, digest(described), describer.strings, describer.reads_environ)


def qualified_name(code: Any) -> str:
    """The module and name that define a function, or an object's class. Unlike a fingerprint, it survives an edit."""
    inner = _without_partials(code)
    definition = inner if hasattr(inner, "__qualname__") else type(inner)
    return f"{getattr(definition, '__module__', None)}.{definition.__qualname__}"


def describe(value: Any) -> Any:
    """A setting as strict JSON. A value that JSON lacks becomes an object with a `TYPE` key, and code becomes a hash.

    Raises:
        InvalidArgumentError: The value's state is hidden, as a generator's or an open file's is.
    """
    describer = _Describer()
    return describer.with_environ(describer.describe(value, strict=True))


def digest(described: Any) -> str:
    """A 64-bit hash of a JSON value, in hex. The order of keys does not count."""
    return bytes_digest(json.dumps(described, sort_keys=True, allow_nan=False).encode())


def bytes_digest(contents: Any) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]


@functools.singledispatch
def opaque_contents(value: object, describe: Callable[[Any], Any]) -> Any:
    """The JSON to hash in place of an object's attributes, or None to walk them.

    A higher layer registers here any type that must not be walked, such as `LLM`. `describe` converts a nested value.
    """
    return None


def _without_partials(code: Any) -> Any:
    while isinstance(code, functools.partial):
        code = code.func
    return code


class _Describer:
    """Walks one value and everything that its code reads, visiting each object once.

    `strict` is for a setting that the user gave: one with hidden state raises, and a dict's order does not count. It is
    off for the values that code reads. Those may be locks or files, which count by their type alone.
    """

    def __init__(self, package: str | None = None) -> None:
        self._package = None if package == "mirjax" else package
        # Results by the object's id. An entry also holds the object, so that its id is not reused.
        self._seen: dict[tuple[int, bool], tuple[Any, Any]] = {}
        self._ancestors: set[int] = set()
        self._names_in_code: set[str] = set()
        self.strings: set[str] = set()

    @property
    def reads_environ(self) -> bool:
        return not self._names_in_code.isdisjoint(("environ", "getenv"))

    def describe(self, value: Any, strict: bool = False) -> Any:
        if isinstance(value, str):
            self.strings.add(value)
        if type(value) in (str, int, bool, type(None)) or (type(value) is float and math.isfinite(value)):
            return value
        if id(value) in self._ancestors:
            return {TYPE: "cycle"}
        if (id(value), strict) not in self._seen:
            self._ancestors.add(id(value))
            try:
                described = self._data(value, strict)
            except Exception as error:  # Reading a user's object may run its properties or `__reduce__`.
                if strict:
                    raise
                kind = type(value).__name__
                logger.warning("cannot tell if a %s has changed (%.80r), so it counts as changed", kind, error)
                described = uuid.uuid4().hex
            finally:
                self._ancestors.discard(id(value))
            self._seen[id(value), strict] = value, described
        return self._seen[id(value), strict][1]

    def with_environ(self, described: Any) -> Any:
        """Adds the environment variables that the user's code names, if it reads any."""
        if not self.reads_environ:
            return described
        mentioned = self._names_in_code | self.strings
        named = {name: value for name, value in os.environ.items() if name in mentioned}
        if isinstance(described, dict):
            return described | {"__environ__": digest(named)}
        return [described, digest(named)]

    def _data(self, value: Any, strict: bool) -> Any:
        inner = functools.partial(self.describe, strict=strict)
        if isinstance(value, enum.Enum):
            name = f"{type(value).__name__}.{value.name}"
            return name if strict else [name, inner(value.value)]
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {TYPE: "float", "value": str(value)}
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, os.PathLike):
            return inner(os.fspath(value))
        if isinstance(value, list | tuple) or (strict and isinstance(value, range)):
            return list(map(inner, value))
        if isinstance(value, set | frozenset):
            return {TYPE: "set", "items": sorted(map(inner, value), key=digest)}
        if isinstance(value, Mapping) and value is not os.environ:
            # `digest` sorts keys, but code may go through a dict in its order.
            if all(isinstance(key, str) for key in value) and (strict or list(value) == sorted(value)):
                return {key: inner(item) for key, item in value.items()}
            items = [[inner(key), inner(item)] for key, item in value.items()]
            return {TYPE: "dict", "items": sorted(items, key=digest) if strict else items}
        if isinstance(value, np.ndarray | jax.Array) or is_tensor(value):
            return self._array(value, strict)
        if isinstance(value, bytes | bytearray):
            return {TYPE: "bytes", "hash": bytes_digest(value)}
        if isinstance(value, complex | np.dtype | types.EllipsisType | slice | range):
            return {TYPE: type(value).__name__, "value": str(value)}
        return self._code(value, strict) or self._object(value, strict)

    def _array(self, value: Any, strict: bool) -> Any:
        is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = as_array(jax.random.key_data(value) if is_key else value)
        if array.dtype.hasobject:
            contents = digest(self.describe(array.tolist(), strict))
        else:
            contents = bytes_digest(np.ravel(array).view(np.uint8))
        return {TYPE: "array", "shape": list(array.shape), "dtype": str(array.dtype), "hash": contents}

    def _code(self, value: Any, strict: bool) -> Any:
        """Describes a function, method, class or module. Returns None for any other value."""
        inner = functools.partial(self.describe, strict=strict)
        if isinstance(value, types.CodeType):
            return [bytes_digest(value.co_code), inner(value.co_consts), list(value.co_names)]
        if isinstance(value, functools.partial):
            return {TYPE: "partial", "function": inner(value.func), "args": inner(value.args)} | {
                name: inner(given) for name, given in value.keywords.items()
            }
        if isinstance(value, types.FunctionType):
            return {TYPE: value.__name__, "hash": digest(self._function(value))}
        if isinstance(value, types.MethodType | types.BuiltinFunctionType | np.ufunc):
            if not _has_state(value):
                return {TYPE: value.__name__}
            parts = [getattr(value, "__func__", None), getattr(value, "__self__", None)]
            return {TYPE: value.__name__, "hash": digest(self.describe(parts))}
        if isinstance(value, type):
            return self._class(value, constructed=False)
        if isinstance(value, types.ModuleType):
            if not self._is_users(value.__name__):
                return {TYPE: value.__name__}
            members = {name: member for name, member in vars(value).items() if not name.startswith("__")}
            return {TYPE: value.__name__, "hash": digest(self._by_name(members))}
        if callable(value) and hasattr(value, "__wrapped__") and not self._is_users(type(value).__module__):
            return inner(value.__wrapped__)
        return None

    def _function(self, function: types.FunctionType) -> list[Any]:
        """The parts of a function to hash: its bytecode, its defaults, and the variables that it reads."""
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        captured = bytecode.closure_reads(function)
        if not self._is_users(str(function.__globals__.get("__name__"))):
            # A library's function counts by name. Its closure holds what the user gave a decorator or a factory.
            return self.describe([function.__qualname__, str(function.__module__), captured])
        reads = bytecode.global_reads(function) | bytecode.imported_reads(function, self._is_users)
        reads = {name: value for name, value in reads.items() if not self._is_library_module(value)}
        self._names_in_code |= bytecode.names_in(function.__code__)
        return [
            self.describe(function.__code__),
            self.describe(defaults),
            self._by_name(reads),
            self.describe(captured),
        ]

    def _class(self, kind: type, *, constructed: bool) -> dict[str, Any]:
        """Describes the methods and class attributes that the user wrote.

        For the class of an object that is already `constructed`, `__init__` is skipped, since the object's attributes
        show its effect. It still counts if a method builds more instances.
        """
        methods = (member for member in map(_unwrapped, vars(kind).values()) if isinstance(member, types.FunctionType))
        makes_others = any(kind.__name__ in method.__code__.co_names for method in methods)
        skipped = (*_GENERATED, "__init__", "__post_init__") if constructed and not makes_others else _GENERATED
        members = []
        for base in filter(lambda base: self._is_users(base.__module__), kind.__mro__):
            for name, declared in list(vars(base).items()):
                member = _unwrapped(declared)
                if name not in skipped and (isinstance(member, types.FunctionType) or not name.startswith("__")):
                    members.append([name, self.describe(member)])
        return {TYPE: kind.__name__, "hash": digest(members)} if members else {TYPE: kind.__name__}

    def _object(self, value: Any, strict: bool) -> Any:
        if (contents := opaque_contents(value, self.describe)) is not None:
            return {TYPE: type(value).__name__, "hash": digest(contents)}
        if isinstance(value, flags.FlagHolder):
            return self.describe(value._flagvalues[value.name].value)
        if isinstance(value, flags.FlagValues):
            by_module = value.flags_by_module_dict().items()
            defined = [flag for module, listed in by_module if not bytecode.is_library(module) for flag in listed]
            return self._by_name({flag.name: flag.value for flag in defined})
        kind = self._class_of(value)
        state = None if strict and isinstance(value, Iterator) else self._state(value, strict)
        if state is None and strict:
            raise InvalidArgumentError(
                f"{value!r:.80} cannot be stored, so a later run could not tell whether it had changed; use numbers, "
                "strings, lists, dicts, arrays, dataclasses, functions or plain objects"
            )
        if strict or dataclasses.is_dataclass(value):
            return kind | (state or {})
        return {TYPE: kind[TYPE], "hash": digest([kind, state])}

    def _class_of(self, value: Any) -> dict[str, Any]:
        """Describes an object's class. Its methods may refer to the class, as `super()` does, which is a cycle."""
        kind = type(value)
        if id(kind) in self._ancestors:
            return {TYPE: kind.__name__}
        self._ancestors.add(id(kind))
        try:
            return self._class(kind, constructed=True)
        finally:
            self._ancestors.discard(id(kind))

    def _state(self, value: Any, strict: bool) -> dict[str, Any] | None:
        """An object's attributes, or else what pickle would save of it. None if it exposes neither."""
        inner = functools.partial(self.describe, strict=strict)
        if dataclasses.is_dataclass(value):
            # A field at its default is left out, so that a release which adds one keeps the digests of old results.
            pairs = ((field, getattr(value, field.name, None)) for field in dataclasses.fields(value))
            return {
                field.name: inner(given)
                for field, given in pairs
                if not (type(given) is type(field.default) and inner(given) == inner(field.default))
            }
        if isinstance(value, io.IOBase | logging.Logger) or value is os.environ:
            return None
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            return self._by_name(vars(value), strict) if self._is_users(type(value).__module__) else None
        if isinstance(reduced, str):
            return {"name": reduced}
        arguments, (state, items, entries) = reduced[1], (*reduced[2:], None, None, None)[:3]
        if len(arguments) == 1 and arguments[0] is type(value) and isinstance(state, dict | None) and items is entries:
            return self._by_name(state or {}, strict)
        return {"state": digest(self.describe([arguments, state, list(items or ()), list(entries or ())]))}

    def _by_name(self, variables: Mapping[str, Any], strict: bool = False) -> dict[str, Any]:
        """Describes variables or attributes, whose order does not count."""
        return {str(name): self.describe(value, strict) for name, value in variables.items()}

    def _is_users(self, module: str) -> bool:
        return module.partition(".")[0] == self._package or not bytecode.is_library(module)

    def _is_library_module(self, value: Any) -> bool:
        return isinstance(value, types.ModuleType) and not self._is_users(value.__name__)


def _has_state(method: Any) -> bool:
    """Whether a bound method's result depends on an object that should be hashed with it.

    It is false for `log.append`, which only writes, and for `random.choice`, whose generator is the library's.
    """
    owner = getattr(method, "__self__", None)
    if isinstance(owner, types.ModuleType | None) or bytecode.only_appends(owner, method.__name__):
        return False
    module = type(owner).__module__
    return not (bytecode.is_library(module) and getattr(sys.modules.get(module), method.__name__, None) is method)


def _unwrapped(member: Any) -> Any:
    """The function behind a property, a static method or a class method."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member
