"""Flattens a sweep's records into one row for each run, and formats rows as CSV, JSON Lines and text."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mirjax.fingerprint import TYPE, digest
from mirjax.tools.sweeps.store import FORMAT_VERSION

Row = dict[str, Any]
_LONGEST_LABEL = 60
_BUILT_IN_COLUMNS = ("run_id", "status", "error", "target", "ran_on", "wall_s", "mirjax", "jax", "format_version")
# A spreadsheet that splits at semicolons or tabs ignores our quotes, so a cell may start after those or a line end.
_BREAKS = r"\t\n\v\f\r\x85\u2028\u2029"
_FORMULA = re.compile(rf'^(?=[\t\r])|(?:^|(?<=[;{_BREAKS}]))(?=(?:"|[^\S{_BREAKS}])*[=+\-@])')


class Table(NamedTuple):
    """A sweep's rows, which all have every column. `swept` names the fields that differ between runs."""

    rows: list[Row]
    swept: list[str]
    metrics: list[str]


def cell(described: Any) -> Any:
    """A value as a table's cell: a number or a string as it is, and anything else as a short, distinct label."""
    if not isinstance(described, list | dict):
        return described
    text = _text(described)
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 12]}... #{digest(described)[:6]}"


def flatten(described: Mapping[str, Any], prefix: str = "", keep_lists: bool = False) -> Iterator[tuple[str, Any]]:
    """The leaves of nested dicts as cells, by dotted name."""
    for name, value in described.items():
        if isinstance(value, dict) and TYPE not in value:
            yield from flatten(value, f"{prefix}{name}.", keep_lists)
        else:
            yield prefix + name, value if keep_lists and isinstance(value, list) else cell(value)


def table_of(index: Mapping[str, Any], records: Sequence[Mapping[str, Any] | None]) -> Table:
    """Builds the table. A field or a metric whose name is taken gets the prefix `config.` or `metrics.`."""
    given = _keys(run["fields"] for run in index["runs"])
    fields = {name: f"config.{name}" if name in _BUILT_IN_COLUMNS else name for name in given}
    measured = [dict(flatten(record["metrics"], keep_lists=True)) if record else {} for record in records]
    metrics = {name: f"metrics.{name}" if name in (*_BUILT_IN_COLUMNS, *fields) else name for name in _keys(measured)}
    rows = []
    for run, stored, values in zip(index["runs"], records, measured, strict=True):
        record = stored or {"status": "pending", "error": None, "device": {}, "versions": {}, "wall_s": None}
        row = {"run_id": run["id"], "status": record["status"]}
        row |= {fields[name]: run["fields"].get(name) for name in index["swept"]}
        row |= {column: values.get(name) for name, column in metrics.items()}
        row |= {column: run["fields"].get(name) for name, column in fields.items()}
        row |= {"error": record["error"], "target": index["target"], "ran_on": record["device"].get("kind")}
        row |= {"wall_s": record["wall_s"], **{name: record["versions"].get(name) for name in ("mirjax", "jax")}}
        rows.append(row | {"format_version": index.get("format_version", FORMAT_VERSION)})
    return Table(rows, [fields[name] for name in index["swept"]], list(metrics.values()))


def as_csv(rows: Sequence[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_escape_formula, map(cell, line)) for line in (rows[0], *(row.values() for row in rows)))
    return text.getvalue().encode("utf-8", "backslashreplace")


def as_json_lines(rows: Sequence[Row]) -> bytes:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode()


def shown(value: Any) -> str:
    """A value for display: about four digits, on one line, with control characters escaped."""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
    text = "" if value is None else str(cell(value))
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _text(described: Any) -> str:
    if isinstance(described, list):
        return f"[{', '.join(map(_text, described))}]"
    if not isinstance(described, dict):
        return repr(described)
    if described.get(TYPE) == "float":
        return described["value"]
    shown = ", ".join(f"{name}={_text(part)}" for name, part in described.items() if name not in (TYPE, "hash"))
    mark = f" #{described['hash'][:4]}" if TYPE in described and "hash" in described else ""
    return (f"{described.get(TYPE, '')}({shown})" if shown else described.get(TYPE, "{}")) + mark


def _escape_formula(value: Any) -> Any:
    """Escapes a cell that a spreadsheet would run as a formula, with an apostrophe."""
    return _FORMULA.sub("'", value) if isinstance(value, str) else value


def _keys(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for mapping in mappings for name in mapping))
