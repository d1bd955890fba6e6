"""Checks what a request's output is constrained to, and writes it as a grammar for llguidance."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from mirjax.errors import InvalidArgumentError

KINDS = ("json_schema", "regex", "grammar", "choices")
Source = str | tuple[str, ...]

# llguidance passes over a keyword that it does not know, so each must be in one of these.
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf"}
_BOUNDS = {
    *("type", "enum", "const", "required", "pattern", "format", "$ref"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
_NOTES = {
    *("$id", "$anchor", "$comment", "title", "description", "default", "example", "examples"),
    *("deprecated", "readOnly", "writeOnly", "discriminator"),
}
_JSON_STYLE = {
    # With free whitespace, a model could pad forever. The separators are regular expressions.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    # With \u, an extra key could spell a named one and replace its value.
    "json_allowed_escapes": 'nrbtf\\"',
}
# Otherwise llguidance allows only one tokenization of fixed text, which the model may not have or prefer.
_ANY_SPELLING = '%llguidance {"no_forcing": true}'
_LONGEST_REASON = 240


def checked(kind: str, value: Any) -> Source:
    """The value in an immutable form: a schema as JSON text, and choices as a tuple."""
    if kind == "json_schema":
        source: Source = _schema_text(value)
    elif kind == "choices":
        source = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else ()
        if not source or not all(isinstance(each, str) and each for each in source):
            raise _wrong(kind, "a list of strings that are not empty", value)
    elif isinstance(value, str) and value:
        source = value
    else:
        raise _wrong(kind, "a string that is not empty", value)
    grammar_of(kind, source)
    return source


@functools.lru_cache(maxsize=256)
def grammar_of(kind: str, source: Source) -> str:
    """Needs no tokenizer."""
    from llguidance import LLMatcher

    try:
        "".join(source).encode()
        grammar = LLMatcher.grammar_from_lark(f"{_as_lark(kind, source)}\n{_ANY_SPELLING}")
        _, problems = LLMatcher.validate_grammar_with_warnings(grammar)
    except Exception as error:  # The GBNF reader raises plain `Exception`.
        raise refusal(kind, str(error)) from None
    for problem in problems:
        if problem.startswith("no tokenizer"):
            raise refusal(kind, "it names a token; write text alone")
        # A line and a column mean something only in the caller's own grammar.
        raise refusal(kind, problem if kind == "grammar" else re.sub(r"^at \d+\(\d+\): ", "", problem))
    return grammar


def refusal(kind: str, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{kind} cannot be enforced: {brief(reason)}")


def brief(reason: str) -> str:
    """One line, without llguidance's listings of the source and of its own state."""
    lines = re.split("<state>|<non-verbose/>", reason)[0].splitlines()
    line = " ".join(each.strip() for each in lines if not re.match(r"\s+(\d+ \||\^+$)|    ", each)).strip()
    half = _LONGEST_REASON // 2
    return line if len(line) <= _LONGEST_REASON else f"{line[:half]} ... {line[-half:]}"


def _wrong(kind: str, wanted: str, value: Any) -> InvalidArgumentError:
    return InvalidArgumentError(f"{kind} must be {wanted}, but is {value!r:.80}")


def _schema_text(value: Any) -> str:
    schema = value
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        try:
            schema = value.model_json_schema()
        except Exception as error:  # The model's own code runs here.
            raise refusal("json_schema", str(error)) from error
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(schema, Mapping):
            return json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise _wrong("json_schema", f"valid JSON ({error})", value) from None
    raise _wrong("json_schema", "a dict, a JSON object as text, or a pydantic model class", value)


def _as_lark(kind: str, source: Source) -> str:
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if not isinstance(source, str):
        # As one terminal, thousands of choices stay within the parser's limits.
        quoted = (json.dumps(each, ensure_ascii=False).replace("\x7f", r"\u007f") for each in source)
        return f"start: CHOICE\nCHOICE: {' | '.join(quoted)}"
    if kind == "regex":
        return f"start: /{regex_to_lark(source, '')}/"
    if kind == "grammar":
        return gbnf_to_lark(source) if re.search(r"(?m)^[ \t]*[\w-]+\s*::=", source) else source
    schema = json.loads(source)
    _vet(schema, "#")
    return f"start: %json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"


def _vet(schema: Any, path: str) -> None:
    """Refuses what would not be enforced, and takes out `$schema`, under which newer keywords would be passed over."""
    if isinstance(schema, list):
        for index, each in enumerate(schema):
            _vet(each, f"{path}/{index}")
    if not isinstance(schema, dict):
        return
    schema.pop("$schema", None)
    for key, value in schema.items():
        if key in _SCHEMAS:
            _vet(value, f"{path}/{key}")
        elif key in _NAMED_SCHEMAS:
            for name, each in value.items() if isinstance(value, dict) else ():
                _vet(each, f"{path}/{key}/{name}")
        # `x-guidance` holds llguidance's own options, some of which turn checks off.
        elif key == "x-guidance" or not (key in _BOUNDS or key in _NOTES or key.startswith("x-")):
            raise ValueError(f"the keyword {key!r} at {path} is not supported; take it out")
    if not str(schema.get("$ref", "#")).startswith("#"):
        raise ValueError(f"the $ref at {path} is outside the schema, and nothing is fetched; put its target in $defs")
    least, required = schema.get("minProperties"), schema.get("required")
    is_open = schema.get("additionalProperties") is not False or "patternProperties" in schema
    if is_open and isinstance(least, int) and least > max(1, len(required) if isinstance(required, list) else 0):
        raise ValueError(f"minProperties at {path} could be met by repeating a key; name the keys in required")
