"""Serialises the engine's values as JSON followed by raw bytes. Loading builds only listed types, so no code runs.

A type is stored under its tag in a table, and its fields by name. So a class can be renamed or moved, and a value that
was stored before a field with a default was added still opens. Any other change needs a new tag, and a migration for
the old one.
"""

import dataclasses
import enum
import functools
import json
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from rpds import HashTrieMap, List

from mirjax.frontend.inputs import SourceTokens
from mirjax.frontend.patches import Colours, Patches, Tiled, Whole
from mirjax.frontend.pictures import Picture
from mirjax.kv_cache.block_table import Windows
from mirjax.persistent import PageMap, SortedMap
from mirjax.runtime.output import Output, Readout
from mirjax.types.encoding import Encoding
from mirjax.types.errors import ErrorCode
from mirjax.types.hooks import Capture, FrozenArray, HookCall, Patch, Site
from mirjax.types.lora import Lora, LoraTensors
from mirjax.types.params import SamplingParams
from mirjax.types.request import Outcome, Reading, Request, Role, Steering

# Every type that a request can hold, or that passes between two engines. No tag may ever change its meaning.
REQUEST_TAGS: dict[str, type] = {
    "Request": Request,
    "Role": Role,
    "Steering": Steering,
    "Site": Site,
    "Capture": Capture,
    "Patch": Patch,
    "HookCall": HookCall,
    "FrozenArray": FrozenArray,
    "Lora": Lora,
    "LoraTensors": LoraTensors,
    "Reading": Reading,
    "SamplingParams": SamplingParams,
    "Outcome": Outcome,
    "ErrorCode": ErrorCode,
    "Output": Output,
    "Readout": Readout,
    "Windows/2": Windows,
    "Encoding": Encoding,
    "SourceTokens": SourceTokens,
    "Patches": Patches,
    "Picture": Picture,
    "Whole": Whole,
    "Tiled": Tiled,
    "Colours": Colours,
}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "List": List}
_MAPS: dict[str, Any] = {
    "dict": dict,
    "HashTrieMap": lambda items: HashTrieMap(dict(items)),
    "SortedMap": SortedMap.of,
    "PageMap": PageMap.of,
}


class Codec:
    """Serialises the types in `tags`, as well as scalars, bytes, NumPy arrays and the engine's containers.

    Args:
        migrations: For each tag that is no longer written, a function from its stored fields to today's value.
        skipped: Tags whose values are neither stored nor read. They come back as None.
    """

    def __init__(
        self, tags: Mapping[str, type], migrations: Mapping[str, Callable[..., Any]] = {}, skipped: Collection[str] = ()
    ) -> None:
        self._types, self._tags = tags, {kind: tag for tag, kind in tags.items()}
        self._migrations, self._skipped = migrations, skipped

    @property
    def schema(self) -> dict[str, list[str]]:
        """Each tag's fields, or its members."""
        return {tag: _names(kind) for tag, kind in self._types.items()}

    def dumps(self, value: Any) -> bytes:
        data, places = bytearray(), dict[bytes, list[int]]()

        def store(part: bytes) -> list[int]:
            """Returns the offset and size of the bytes. Repeats, such as an image that tiles share, are stored once."""
            if part not in places:
                places[part] = [len(data), len(part)]
                data.extend(part)
            return places[part]

        def tree(value: Any) -> Any:
            kind = type(value)
            if (tag := self._tags.get(kind)) is not None:
                if tag in self._skipped:
                    return {tag: None}
                if isinstance(value, enum.Enum):
                    return {tag: value.value}
                return {tag: {name: tree(getattr(value, name)) for name in _names(kind)}}
            if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
                return value
            if kind is list:
                return list(map(tree, value))
            if kind is float:
                return {"float": repr(value)}
            if kind is bytes:
                return {"bytes": store(value)}
            if isinstance(value, np.generic):
                return tree(value.item())
            if kind is np.ndarray:
                return {"array": [value.dtype.name, value.shape, store(value.tobytes())]}
            if kind.__name__ in _SEQUENCES:
                return {kind.__name__: list(map(tree, value))}
            if kind.__name__ in _MAPS:
                return {kind.__name__: [[tree(key), tree(item)] for key, item in value.items()]}
            raise TypeError(f"a {kind.__name__} cannot be stored")

        return json.dumps(tree(value), separators=(",", ":")).encode() + b"\n" + data

    def loads(self, stored: bytes) -> Any:
        """The inverse of `dumps`. Arrays come back read-only. Raises `ValueError` for bytes that are not valid."""
        text, _, data = stored.partition(b"\n")

        @functools.cache
        def fetch(start: int, size: int) -> bytes:
            if not 0 <= start <= start + size <= len(data):
                raise ValueError("it is cut off")
            return data[start : start + size]

        def value(tree: Any) -> Any:
            if not isinstance(tree, dict):
                return list(map(value, tree)) if isinstance(tree, list) else tree
            ((name, body),) = tree.items()
            if name == "float":
                return float(body)
            if name == "bytes":
                return fetch(*body)
            if name == "array":
                return np.frombuffer(fetch(*body[2]), jnp.dtype(body[0])).reshape(body[1])
            if name in _SEQUENCES or name in _MAPS:
                return (_SEQUENCES | _MAPS)[name](value(body))
            if name in self._skipped:
                return None
            build = self._migrations.get(name) or self._types[name]
            if isinstance(build, enum.EnumType):
                return build(body)
            return build(**{field: value(stored) for field, stored in body.items()})

        try:
            return value(json.loads(text))
        except (KeyError, TypeError, IndexError, AttributeError, RecursionError) as error:
            raise ValueError(f"{type(error).__name__}: {error}") from error


def _names(kind: Any) -> list[str]:
    if issubclass(kind, enum.Enum):
        return [member.value for member in kind]
    return list(getattr(kind, "_fields", None) or (field.name for field in dataclasses.fields(kind)))
