"""Rewrites a JSON schema into one that llguidance enforces exactly, or refuses it.

The result has only keywords that constrain, and every `$ref` in it names an entry of one flat `$defs`. So llguidance
passes over nothing, looks nothing up, and follows the references in the order in which their depth is checked here.
"""

import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from mirjax.types.constraints import limits
from mirjax.types.constraints.json_numbers import is_exact, safe_number
from mirjax.types.constraints.json_patterns import NEEDS_U, needs_u, safe_pattern

logger = logging.getLogger("mirjax")

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_BRANCHES = ("allOf", "anyOf", "oneOf")
_APPLICATORS = ("const", "enum", "$ref", *_BRANCHES)
_SUBSCHEMAS = ("prefixItems", "items", "properties", "patternProperties", "additionalProperties")
_BOUNDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)
_SPELLINGS = {key.lower(): key for key in (*_BOUNDS, *_BRANCHES, *_SUBSCHEMAS)}
# The standard's constraints that llguidance lacks: the type that each applies to, and values that allow anything.
_Keywords = dict[str, tuple[str | None, tuple[Any, ...]]]
_ANYTHING: tuple[Any, ...] = (True, {})
_UNSUPPORTED: _Keywords = {
    "not": (None, (False,)),
    "if": (None, ()),
    "$dynamicRef": (None, ()),
    "$recursiveRef": (None, ()),
    "uniqueItems": ("array", (False,)),
    "contains": ("array", ()),
    "unevaluatedItems": ("array", _ANYTHING),
    "unevaluatedProperties": ("object", _ANYTHING),
    "propertyNames": ("object", (*_ANYTHING, {"type": "string"})),
    "dependencies": ("object", ({},)),
    "dependentRequired": ("object", ({},)),
    "dependentSchemas": ("object", ({},)),
}
_UNSUPPORTED_IN_DRAFT_3: _Keywords = {"extends": (None, ({}, [])), "disallow": (None, ([],)), "divisibleBy": (None, ())}

# llguidance's formats allow the year 0, 29 February in any year and a leap second in any minute. These rule them out.
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_DATE = f"(({_YEAR})-((0[13-9]|1[0-2])-[0-9]{{2}}|02-([01][0-9]|2[0-8]))|({_LEAP_YEAR})-02-29)"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5]"
_FORMATS = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}[Tt]{_TIME}"}
_FORMATS |= dict.fromkeys(("duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"), "")

_SHORT_ESCAPES = 'nrbtf\\"'
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_SMALL_ENUM = 8


def enforceable(schema: dict[str, Any], options: Mapping[str, Any]) -> str:
    """The rewritten schema as JSON text, with these `options` of llguidance's."""
    rewriter = _Rewriter(schema)
    result = rewriter.run()
    # Without \u, a string has one spelling, so an extra key cannot spell a named one and replace its value.
    escapes = _SHORT_ESCAPES + "u" if rewriter.needs_u else _SHORT_ESCAPES
    try:
        return json.dumps(result | {"x-guidance": {**options, "json_allowed_escapes": escapes}}, allow_nan=False)
    except ValueError:
        raise ValueError("a bound or a constant is not finite, and JSON has no such number; take it out") from None


@dataclasses.dataclass
class _Definition:
    """The root, or the target of a `$ref`.

    Attributes:
        depth: How many schemas down the first `$ref` to it is.
        references: The definitions that it names, each with how many schemas down in it that is.
        merged: Those that llguidance copies into it, to intersect them with other keywords.
        size: How many schemas it has.
    """

    name: str
    path: str
    source: Any
    resolver: Any
    depth: int = 0
    references: list[tuple[str, int]] = dataclasses.field(default_factory=list)
    merged: list[str] = dataclasses.field(default_factory=list)
    size: int = 0


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a schema is. `merged` says that llguidance intersects it with the keywords around it."""

    definition: _Definition
    path: str
    resolver: Any
    level: int = 1
    merged: bool = False

    def inside(self, step: str, *, merged: bool = False) -> "_Place":
        return _Place(self.definition, f"{self.path}/{step}", self.resolver, self.level + 1, merged)


class _Rewriter:
    """Visits only what the root refers to, so an unused definition may hold anything."""

    def __init__(self, root: dict[str, Any]) -> None:
        from referencing import Registry, jsonschema

        dialect = str(root.get("$schema", "")).replace(
            "https://json-schema.org/draft-", "http://json-schema.org/draft-"
        )
        self._draft = jsonschema.specification_with(dialect, default=jsonschema.DRAFT202012)
        self._has_prefix_items = self._draft is jsonschema.DRAFT202012
        self._unsupported = _UNSUPPORTED | (_UNSUPPORTED_IN_DRAFT_3 if self._draft is jsonschema.DRAFT3 else {})
        registry = Registry().with_resource("", self._draft.create_resource(root))
        # A malformed part matters only to a `$ref` that needs an `$id` or an anchor, and fails there.
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            registry = registry.crawl()
        self._definitions = [_Definition("", "#", root, self._within(root, registry.resolver()))]
        self._by_source: dict[int, _Definition] = {}
        self._objects: list[tuple[dict[str, Any], str]] = []
        self.needs_u = self._pattern_names_u = False

    def run(self) -> dict[str, Any]:
        rewritten = {}
        for definition in self._definitions:  # It grows as references are met.
            place = _Place(definition, definition.path, definition.resolver)
            rewritten[definition.name] = self._keywords(definition.source, place)
        self._check_limits()
        # Without \u, a pattern only allows fewer strings.
        self.needs_u |= self._pattern_names_u and all(_can_have_one_spelling(schema) for schema, _ in self._objects)
        if self.needs_u:
            for schema, path in self._objects:
                _give_keys_one_spelling(schema, path)
        return rewritten.pop("") | {"$defs": rewritten}

    def _check_limits(self) -> None:
        definitions = {definition.name: definition for definition in self._definitions}
        sizes: dict[str, int] = {}
        copied = 0
        for name in limits.check_chains({name: entry.references for name, entry in definitions.items()}, [""]):
            merged = sum(sizes.get(target, 0) for target in definitions[name].merged)
            sizes[name], copied = definitions[name].size + merged, copied + merged
            limits.check_count(copied, limits.MAX_COPIES, "schemas to copy for keywords beside a $ref")

    def _within(self, schema: Any, resolver: Any) -> Any:
        """The resolver for references inside the schema, whose `$id` may give them another base."""
        try:
            return resolver.in_subresource(self._draft.create_resource(schema))
        except (AttributeError, TypeError, ValueError):  # An `id` that is no URI is a note like any other.
            return resolver

    def _schema(self, schema: Any, place: _Place) -> Any:
        if (resolver := self._within(schema, place.resolver)) is not place.resolver:
            place = dataclasses.replace(place, resolver=resolver)
        return self._keywords(schema, place)

    def _keywords(self, schema: Any, place: _Place) -> Any:
        place.definition.size += 1
        if isinstance(schema, bool):
            return schema
        _require(schema, dict, "the schema", place)
        types = self._types(schema, place)
        self._refuse_unsupported(schema, types, place)
        _warn_of_misspellings(schema, place.path)
        # Properties are written in the order in which llguidance meets them, so these keep their side of `properties`.
        keys = list(schema)
        split = keys.index("properties") if "properties" in schema else 0
        before, after = ([key for key in part if key in _APPLICATORS] for part in (keys[:split], keys[split:]))
        result = {key: self._applicator(key, schema[key], place, merged=True) for key in before}
        result |= self._typed(schema, types, place)
        # llguidance tells the branches of a `oneOf` apart only once a keyword beside them has made it copy them in.
        if "type" in schema or _has_indirect_branch(schema.get("oneOf")):
            result["type"] = types
        merged = place.merged or len(result) + len(after) > 1
        result |= {key: self._applicator(key, schema[key], place, merged=merged) for key in after}
        if isinstance(result.get("$ref"), dict):
            result.setdefault("allOf", []).append(result.pop("$ref"))
        if pattern := _FORMATS.get(result.get("format", "")):
            result.setdefault("allOf", []).append({"pattern": pattern})
        if "properties" in result or "patternProperties" in result:
            self._objects.append((result, place.path))
        return result

    def _types(self, schema: dict[str, Any], place: _Place) -> list[str]:
        given = schema.get("type", [name for name in _TYPES if name != "integer"])
        names = given if isinstance(given, list) else [given]
        for name in names:
            if name not in _TYPES:
                raise ValueError(f"the type at {place.path} is {name!r:.40}; use one of {', '.join(_TYPES)}")
        return [name for name in _TYPES if name in names]

    def _refuse_unsupported(self, schema: dict[str, Any], types: list[str], place: _Place) -> None:
        for key in schema:
            if key not in self._unsupported or (key == "if" and "then" not in schema and "else" not in schema):
                continue
            applies_to, harmless = self._unsupported[key]
            if (applies_to is None or applies_to in types) and schema[key] not in harmless:
                raise ValueError(
                    f"the keyword {key!r} at {place.path} is not supported; take it out, and check the output for it"
                )

    def _typed(self, schema: dict[str, Any], types: list[str], place: _Place) -> dict[str, Any]:
        """The keywords that apply to one of these types. They stay together, or llguidance would read each alone."""
        result: dict[str, Any] = {}
        if "integer" in types or "number" in types:
            result |= safe_number(schema)
        if "string" in types:
            result |= _only(schema, "minLength", "maxLength")
            if "pattern" in schema:
                result["pattern"] = self._pattern(schema["pattern"], place)
            if isinstance(schema.get("format"), str) and schema["format"] in _FORMATS:
                result["format"] = schema["format"]
        if "array" in types:
            result |= self._array(schema, place)
        if "object" in types:
            result |= self._object(schema, place)
        return result

    def _array(self, schema: dict[str, Any], place: _Place) -> dict[str, Any]:
        result = _only(schema, "minItems", "maxItems")
        first, rest = "prefixItems", "items"
        if isinstance(schema.get("items"), list) and "prefixItems" not in schema:
            first, rest = "items", "additionalItems"
        if first in schema:
            items = _require(schema[first], list, first, place)
            # Before 2020, `items` covers the first items too.
            if first == "prefixItems" and rest in schema and not self._has_prefix_items:
                items = [{"allOf": [item, schema[rest]]} for item in items]
            result["prefixItems"] = self._schemas(items, place, first)
        if rest in schema:
            result["items"] = self._schema(schema[rest], place.inside(rest))
        return result

    def _object(self, schema: dict[str, Any], place: _Place) -> dict[str, Any]:
        result = _only(schema, "minProperties", "maxProperties")
        for key in ("properties", "patternProperties"):
            if key in schema:
                named = _require(schema[key], dict, key, place)
                result[key] = {name: self._schema(named[name], place.inside(f"{key}/{name}")) for name in named}
        if patterns := result.get("patternProperties"):
            result["patternProperties"] = {self._pattern(key, place, for_keys=True): patterns[key] for key in patterns}
            if len(result["patternProperties"]) < len(patterns):
                raise ValueError(f"two patternProperties at {place.path} match the same keys; join them with allOf")
        if (key := "additionalProperties") in schema:
            result[key] = self._schema(schema[key], place.inside(key))

        # In draft 3, `required` is a flag on the property.
        given = schema.get("required", False)
        required = [] if isinstance(given, bool) else list(_require(given, list, "required", place))
        for name, value in schema.get("properties", {}).items():
            if isinstance(value, dict) and value.get("required") is True:
                required.append(name)
        keys = {*result.get("properties", ()), *map(str, required)}
        limits.check_count(len(keys), limits.MAX_KEYS, "keys in one object")
        if required:
            result["required"] = required
        least = result.get("minProperties")
        if _is_open(result) and isinstance(least, int) and least > max(1, len(set(map(str, required)))):
            raise ValueError(
                f"minProperties at {place.path} could be met by repeating a key; name the keys in required"
            )
        return result

    def _applicator(self, key: str, value: Any, place: _Place, *, merged: bool) -> Any:
        if key == "$ref":
            return self._reference(value, place, merged)
        if key in _BRANCHES:
            branches = _require(value, list, key, place)
            return self._schemas(branches, place, key, merged=merged or (key == "allOf" and len(branches) > 1))
        self._constant(value, place)
        return value

    def _schemas(self, schemas: list[Any], place: _Place, key: str, *, merged: bool = False) -> list[Any]:
        return [self._schema(item, place.inside(f"{key}/{index}", merged=merged)) for index, item in enumerate(schemas)]

    def _reference(self, reference: Any, place: _Place, merged: bool) -> Any:
        """The new reference, or the rewritten target itself if that is a tag: a `oneOf` is told apart by those."""
        from referencing.exceptions import Unresolvable

        _require(reference, str, "$ref", place)
        try:
            target = place.resolver.lookup(reference)
        except (Unresolvable, AttributeError, TypeError, ValueError):
            raise ValueError(
                f"the $ref {reference!r:.60} at {place.path} names nothing in the schema, and nothing is fetched; "
                "put its target in $defs"
            ) from None
        if _is_tag(target.contents):
            return self._keywords(target.contents, _Place(place.definition, reference, target.resolver))
        if (definition := self._by_source.get(id(target.contents))) is None:
            # llguidance's errors give this name.
            name = re.sub("[^A-Za-z0-9]", "_", reference.rpartition("/")[2][:40]) + f".{len(self._definitions)}"
            depth = place.definition.depth + place.level
            limits.check_depth(depth)
            definition = _Definition(name, reference, target.contents, target.resolver, depth)
            self._by_source[id(target.contents)] = definition
            self._definitions.append(definition)
        place.definition.references.append((definition.name, place.level))
        if merged:
            place.definition.merged.append(definition.name)
        return f"#/$defs/{definition.name}"

    def _constant(self, value: Any, place: _Place) -> None:
        place.definition.size += 1
        if isinstance(value, str):
            self.needs_u |= bool(NEEDS_U.search(value))
        elif isinstance(value, dict):
            limits.check_count(len(value), limits.MAX_KEYS, "keys in one object")
            self._constant(list(value.values()), place)
        elif isinstance(value, list):
            for item in value:
                self._constant(item, place)
        elif isinstance(value, int | float) and not is_exact(value):
            raise ValueError(f"the number {value!r:.40} at {place.path} would be rounded; make it a string")

    def _pattern(self, pattern: Any, place: _Place, *, for_keys: bool = False) -> str:
        self._pattern_names_u |= needs_u(_require(pattern, str, "the pattern", place))
        return safe_pattern(pattern, for_keys=for_keys)


def _warn_of_misspellings(schema: dict[str, Any], path: str) -> None:
    for key in schema:
        meant = _SPELLINGS.get(key.lower().replace("_", ""), key)
        if meant not in schema:
            logger.warning("the schema's keyword %r at %s constrains nothing; did you mean %r?", key, path, meant)


def _give_keys_one_spelling(schema: dict[str, Any], path: str) -> None:
    r"""Makes an object's extra keys match a pattern, under which \u spells control characters alone."""
    if not _can_have_one_spelling(schema):
        raise ValueError(
            f"a control character needs \\u escapes, with which an extra key at {path} could escape its schema; "
            "allow only the named keys there"
        )
    if schema.get("additionalProperties") is not False:
        schema.setdefault("allOf", []).append({"patternProperties": {"": True}, "additionalProperties": False})


def _can_have_one_spelling(schema: dict[str, Any]) -> bool:
    if not _is_open(schema):
        return True
    has_unmatched_keys = schema.get("additionalProperties") is not False and "patternProperties" in schema
    return not has_unmatched_keys and not any(map(_CONTROL.search, schema.get("properties", ())))


def _is_open(schema: dict[str, Any]) -> bool:
    """Whether an object may have keys that `properties` does not name."""
    return schema.get("additionalProperties") is not False or "patternProperties" in schema


def _is_tag(schema: Any) -> bool:
    """Whether the schema is a small enum of strings, with no subschemas to visit."""
    if not isinstance(schema, dict) or schema.get("type", "string") != "string":
        return False
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list) or len(values) > _SMALL_ENUM:
        return False
    return not schema.keys() & {"$ref", *_BRANCHES, *_SUBSCHEMAS} and all(isinstance(value, str) for value in values)


def _has_indirect_branch(branches: Any) -> bool:
    if not isinstance(branches, list) or len(branches) < 2:
        return False
    return any(isinstance(branch, dict) and branch.keys() & {"$ref", *_BRANCHES} for branch in branches)


def _only(schema: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: schema[key] for key in keys if key in schema}


def _require(value: Any, kind: type, name: str, place: _Place) -> Any:
    if not isinstance(value, kind):
        wanted = {"dict": "an object", "list": "a list", "str": "a string"}[kind.__name__]
        raise ValueError(f"{name} at {place.path} must be {wanted}, but is {value!r:.40}")
    return value
