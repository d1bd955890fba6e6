"""Describes values and code as strict JSON that is the same in every process, and differs when they do."""

import copyreg
import dataclasses
import enum
import functools
import io
import logging
import math
import os
import sys
import types
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import flags

from mirjax.llm import LLM
from mirjax.tools.provenance import code
from mirjax.tools.provenance.digests import bytes_digest, digest, engine_digest
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.values import as_array, is_tensor

logger = logging.getLogger("mirjax")

TYPE = "__type__"
# What `dataclasses`, `abc` and `enum` add to a class. Its fields and members count without them.
_GENERATED = ("__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__", "_abc_impl", "_value2member_map_")


def describe(value: Any) -> Any:
    """What JSON lacks becomes an object that names its type. It raises for a value whose state cannot be seen."""
    describer = _Describer()
    return describer.finish(describer.describe(value, strict=True))


class Reached(NamedTuple):
    """A value as `described`, the `strings` in it and in all that its code reads, and if that `reads_environ`."""

    described: Any
    strings: set[str]
    reads_environ: bool


def describe_program(function: Any) -> Any:
    """Describes a function, or an object with methods. Its package is the user's, even if it is installed."""
    return reach(function).described


def reach(value: Any) -> Reached:
    """Walks a value as code would read it, so the order of a dict counts and nothing is refused."""
    inner = value
    while isinstance(inner, functools.partial):
        inner = inner.func
    describer = _Describer(str(getattr(inner, "__module__", None)).partition(".")[0])
    name = getattr(inner, "__name__", type(inner).__name__)
    described = {TYPE: name, "hash": digest(describer.finish(describer.describe(value)))}
    return Reached(described, describer.strings, describer.reads_environ)


class _Describer:
    """Walks one value, and all that its code reaches, and visits each object once.

    `strict` is for what a user gave as a setting. What code holds or reads may be a lock or a file, which has only a
    type to show, and so is never refused.
    """

    def __init__(self, package: str | None = None) -> None:
        self._package = None if package == "mirjax" else package
        # By id. Each entry keeps its object alive, so that no other takes the id.
        self._seen: dict[tuple[int, bool], tuple[Any, Any]] = {}
        self._within: set[int] = set()
        self._words: set[str] = set()
        self.strings: set[str] = set()

    @property
    def reads_environ(self) -> bool:
        return not self._words.isdisjoint(("environ", "getenv"))

    def describe(self, value: Any, strict: bool = False) -> Any:
        if isinstance(value, str):
            self.strings.add(value)
        if type(value) in (str, int, bool, type(None)) or (type(value) is float and math.isfinite(value)):
            return value
        if id(value) in self._within:
            return {TYPE: "cycle"}
        if (id(value), strict) not in self._seen:
            self._within.add(id(value))
            try:
                described = self._data(value, strict)
            except Exception as error:  # The user's objects run code of their own as they are read.
                if strict:
                    raise
                kind = type(value).__name__
                logger.warning("cannot tell if a %s has changed (%.80r), so it counts as changed", kind, error)
                described = uuid.uuid4().hex
            finally:
                self._within.discard(id(value))
            self._seen[id(value), strict] = value, described
        return self._seen[id(value), strict][1]

    def finish(self, described: Any) -> Any:
        """Adds the environment variables that the user's code names, if it reads any."""
        if not self.reads_environ:
            return described
        named = {name: value for name, value in os.environ.items() if name in self._words or name in self.strings}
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
        """None if it is not code."""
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
        """Its code, which has no comments or line numbers, its defaults, and all that it reads."""
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        captured = code.closure_reads(function)
        if not self._is_users(str(function.__globals__.get("__name__"))):
            # A library's globals go with its release. What a decorator or a factory was given is in the closure.
            return self.describe([function.__qualname__, str(function.__module__), captured])
        reads = code.global_reads(function) | code.imported_reads(function, self._is_users)
        reads = {name: value for name, value in reads.items() if not self._is_library_module(value)}
        self._words |= code.names_in(function.__code__)
        return [
            self.describe(function.__code__),
            self.describe(defaults),
            self._by_name(reads),
            self.describe(captured),
        ]

    def _class(self, kind: type, *, constructed: bool) -> dict[str, Any]:
        """The code and attributes of a user's class. What `__init__` did shows in an object that is `constructed`."""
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
        if isinstance(value, LLM):
            return {TYPE: "LLM", "hash": digest([engine_digest(value), self._by_name(value.config.to_dict())])}
        if isinstance(value, flags.FlagHolder):
            return self.describe(value._flagvalues[value.name].value)
        if isinstance(value, flags.FlagValues):
            by_module = value.flags_by_module_dict().items()
            defined = [flag for module, listed in by_module if not code.is_library(module) for flag in listed]
            return self._by_name({flag.name: flag.value for flag in defined})
        # Its methods may name their class, as `super()` does.
        new = id(type(value)) not in self._within
        self._within.add(id(type(value)))
        try:
            kind = self._class(type(value), constructed=True) if new else {TYPE: type(value).__name__}
        finally:
            self._within.difference_update([id(type(value))] if new else [])
        state = None if strict and isinstance(value, Iterator) else self._state(value, strict)
        if state is None and strict:
            raise InvalidArgumentError(
                f"{value!r:.80} cannot be stored, so a later run could not tell whether it had changed; use numbers, "
                "strings, lists, dicts, arrays, dataclasses, functions or plain objects"
            )
        if strict or dataclasses.is_dataclass(value):
            return kind | (state or {})
        return {TYPE: kind[TYPE], "hash": digest([kind, state])}

    def _state(self, value: Any, strict: bool) -> dict[str, Any] | None:
        """Its attributes, or else what pickle would save of it. None if it shows neither."""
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
        """Variables or attributes, whose order says nothing."""
        return {str(name): self.describe(value, strict) for name, value in variables.items()}

    def _is_users(self, module: str) -> bool:
        return module.partition(".")[0] == self._package or not code.is_library(module)

    def _is_library_module(self, value: Any) -> bool:
        return isinstance(value, types.ModuleType) and not self._is_users(value.__name__)


def _has_state(method: Any) -> bool:
    """Whether its object counts. That of `log.append` does not, nor a library's hidden one, as in `random.choice`."""
    owner = getattr(method, "__self__", None)
    if isinstance(owner, types.ModuleType | None) or code.is_log(owner, method.__name__):
        return False
    module = type(owner).__module__
    return not (code.is_library(module) and getattr(sys.modules.get(module), method.__name__, None) is method)


def _unwrapped(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member
