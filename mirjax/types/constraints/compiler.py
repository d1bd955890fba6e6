"""Stores a constraint as text, and turns that into a grammar that llguidance has checked."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from mirjax.types.constraints import lark, limits
from mirjax.types.constraints.json_schema import enforceable
from mirjax.types.constraints.limits import LimitError, on_large_stack
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.values import plain

KINDS = ("json_schema", "regex", "grammar", "choices")
Source = str | tuple[str, ...]

# With free whitespace, a model could pad forever. The separators are regular expressions.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Otherwise llguidance allows only one tokenization of fixed text, which the model may not have or prefer.
_ANY_SPELLING = '%llguidance {"no_forcing": true}'
_LLGUIDANCE_LIMIT = re.compile("too (deeply nested|large|big)|number of nested|recursion limit|stack level exceeded")
_LONGEST_REASON = 240
_TOO_DEEP = '{"items": ' * (limits.MAX_NESTING + 1)


def checked(kind: str, value: Any) -> Source:
    """The value in an immutable form: a schema as JSON text, and choices as a tuple.

    A value that exceeds a limit is accepted here. `grammar_of` refuses it when its request is read.
    """
    if kind == "json_schema":
        source: Source = _schema_text(value)
    elif kind == "choices":
        source = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else ()
        if not source or not all(isinstance(choice, str) and choice for choice in source):
            raise _wrong(kind, "a list of strings that are not empty", value)
    elif isinstance(value, str) and value:
        source = value
    else:
        raise _wrong(kind, "a string that is not empty", value)
    _compiled(kind, source)
    return source


def grammar_of(kind: str, source: Source) -> str:
    """The grammar in llguidance's own format. It needs no tokenizer."""
    grammar, excess = _compiled(kind, source)
    if excess:
        raise refusal(kind, excess)
    return grammar


def refusal(kind: str, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{kind} cannot be enforced: {brief(reason)}")


def brief(reason: str) -> str:
    """Shortens an error to one line, without llguidance's listings of the source and of its own state."""
    lines = re.split("<state>|<non-verbose/>", reason)[0].splitlines()
    text = " ".join(line.strip() for line in lines if not re.match(r"\s+(\d+ \||\^+$)|    ", line)).strip()
    half = _LONGEST_REASON // 2
    return text if len(text) <= _LONGEST_REASON else f"{text[:half]} ... {text[-half:]}"


def _wrong(kind: str, wanted: str, value: Any) -> InvalidArgumentError:
    return InvalidArgumentError(f"{kind} must be {wanted}, but is {value!r:.80}")


@functools.lru_cache(maxsize=64)
def _compiled(kind: str, source: Source) -> tuple[str, str]:
    """Returns (grammar, ""), or ("", the limit that it exceeds). It raises for any other fault."""
    try:
        limits.check_size(len(source) if isinstance(source, str) else sum(map(len, source)))
        "".join(source).encode()
        return on_large_stack(lambda: _validated(kind, _as_lark(kind, source))), ""
    except LimitError as error:
        return "", str(error)
    except Exception as error:  # The GBNF reader raises plain `Exception`.
        raise refusal(kind, str(error)) from None


def _as_lark(kind: str, source: Source) -> str:
    if not isinstance(source, str):
        return lark.from_choices(source)
    if kind == "regex":
        return lark.from_regex(source)
    if kind == "grammar":
        return lark.from_grammar(source)
    limits.json_end(source)
    return f"start: %json {enforceable(json.loads(source), JSON_STYLE)}"


def _validated(kind: str, text: str) -> str:
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_lark(f"{text}\n{_ANY_SPELLING}")
    _, problems = LLMatcher.validate_grammar_with_warnings(grammar)
    if not problems:
        return grammar
    if problems[0].startswith("no tokenizer"):
        raise ValueError("it names a token; write text alone")
    # A line and a column mean something only in the caller's own grammar.
    problem = brief(problems[0] if kind == "grammar" else re.sub(r"^at \d+\(\d+\): ", "", problems[0]))
    if _LLGUIDANCE_LIMIT.search(problem):
        raise LimitError(f"it is over a limit of llguidance's, so make it smaller or flatter: {problem}")
    raise ValueError(problem)


def _schema_text(value: Any) -> str:
    schema = value
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        try:
            schema = value.model_json_schema()
        except RecursionError:
            return _TOO_DEEP
        except Exception as error:  # The model's own code runs here.
            raise refusal("json_schema", str(error)) from error
    try:
        text = on_large_stack(lambda: _dumped(schema))
    except (TypeError, ValueError) as error:
        raise _wrong("json_schema", f"valid JSON ({error})", value) from None
    if text is None:
        raise _wrong("json_schema", "a dict, a JSON object as text, or a pydantic model class", value)
    return text


def _dumped(schema: Any) -> str | None:
    """The schema as JSON text, or None if it is no object."""
    if isinstance(schema, str):
        try:
            limits.check_size(len(schema))
            limits.json_end(schema)
        except LimitError:
            return schema
        schema = json.loads(schema)
    if not isinstance(schema, Mapping):
        return None
    return _stand_in(schema) or json.dumps(schema, ensure_ascii=False, default=_as_json)


def _stand_in(schema: Mapping[str, Any]) -> str | None:
    """For a schema that is too deep or too large to serialise, a stand-in text that exceeds the same limit."""
    values: list[Any] = [schema]
    size = 0
    for _ in range(limits.MAX_NESTING + 1):
        size += sum(len(value) for value in values if isinstance(value, str))
        containers = [value for value in values if isinstance(value, dict | list | tuple | Mapping)]
        if not containers:
            break
        size += 3 * sum(map(len, containers))  # An item takes a character and a separator, at the least.
        if size > limits.MAX_CHARACTERS:
            break
        values = []
        for container in containers:
            values += container.values() if isinstance(container, dict | Mapping) else container
    else:
        return _TOO_DEEP
    return " " * (limits.MAX_CHARACTERS + 1) if size > limits.MAX_CHARACTERS else None


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if (converted := plain(value)) is value:
        raise TypeError(f"JSON has no {type(value).__name__}")
    return converted
