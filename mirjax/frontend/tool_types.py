"""The types of a tool's arguments, by which transformers reads an argument that a model wrote as text."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

# References may go round in a circle, so an argument's type is sought in no more schemas than this.
_MOST_SCHEMAS = 64


def with_plain_types(tool: Any) -> Any:
    """The tool's name and the types of its arguments, with no `$ref` or `allOf`, which transformers does not follow."""
    from referencing import Registry, jsonschema

    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    parameters = function.get("parameters") if isinstance(function, Mapping) else None
    if function is None or not isinstance(parameters, Mapping) or not isinstance(parameters.get("properties"), Mapping):
        return tool
    # The registry has only this schema, so nothing is fetched.
    resolver = Registry().with_resource("", jsonschema.DRAFT202012.create_resource(parameters)).resolver()
    properties = {}
    for name, schema in parameters["properties"].items():
        parts = itertools.islice(_parts(schema, resolver), _MOST_SCHEMAS)
        properties[name] = {"anyOf": [{key: part.get(key) for key in ("type", "nullable")} for part in parts]}
    return {"name": function.get("name"), "parameters": {"properties": properties}}


def _parts(schema: Any, resolver: Any) -> Iterator[Mapping[str, Any]]:
    """A schema, and those that it refers to or combines."""
    from referencing.exceptions import Unresolvable

    pending = collections.deque([schema])
    while pending:
        if not isinstance(part := pending.popleft(), Mapping):
            continue
        yield part
        if "$ref" in part:
            with contextlib.suppress(Unresolvable, AttributeError, TypeError, ValueError):  # The argument stays text.
                pending.append(resolver.lookup(part["$ref"]).contents)
        for key in ("anyOf", "oneOf", "allOf"):
            if isinstance(part.get(key), list):
                pending += part[key][:_MOST_SCHEMAS]
