"""Streams the rows of a text, JSON Lines or CSV file. A bad row becomes a `Row` with an error, and stops nothing."""

import difflib
import itertools
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mirjax.formats.json_lines import json_object
from mirjax.formats.lines import COMMENTS, MOST_CHARS, UNDECODED, FilePath, Line, open_text
from mirjax.formats.spellings import plain_name
from mirjax.formats.tables import MOST_TITLE_LINES, read_records, too_long
from mirjax.tools.batch.headers import find_header, rival_above
from mirjax.tools.batch.rows import Columns, Row, Rows, digest_of
from mirjax.tools.batch.values import value_of
from mirjax.types.errors import InvalidArgumentError

logger = logging.getLogger("mirjax")

FORMATS = ("text", "jsonl", "csv")
_EXTENSIONS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_OBJECT = re.compile(r'\s*\{\s*("|$)')
_ARRAY = re.compile(r"\s*\[\s*(\{|$)")
_MOST_WARNINGS = 20
_RAISE_LIMIT = "; shorten it, or raise --max_row_chars"


class _Entry(NamedTuple):
    """A row's names and values as the file spells them. `decoded` is false if it has bytes that are invalid text."""

    line: int
    items: list[tuple[str, Any]]
    error: str | None = None
    decoded: bool = True


def read_rows(
    path: FilePath | None,
    columns: Columns,
    form: str | None = None,
    encoding: str = "utf-8",
    most_chars: int = MOST_CHARS,
) -> Rows:
    """Opens a file of rows, or stdin if `path` is None.

    It reads as far as the first row, and raises `InvalidArgumentError` if the file as a whole is unusable.
    """
    name, reader = "stdin" if path is None else str(path), _Reader(columns, encoding, most_chars)
    if path is None and sys.stdin.isatty():
        raise InvalidArgumentError("stdin is a terminal; pipe the rows in, or give --input=FILE")
    text = open_text(path, encoding, most_chars)
    # The first line, and the following ones that can be read without waiting on a pipe.
    head = list(itertools.islice((line for line in text.lines if not line.blank), 1))
    ready = text.start.count("\n") or text.start.count("\r") - 1
    head += itertools.islice(text.lines, min(max(ready - head[0].number, 0), MOST_TITLE_LINES) if head else 0)
    extension = Path(name).suffix.lower()
    form = form or _EXTENSIONS.get(extension) or reader.sniff(head, extension)
    entries = reader.table(head, text.lines) if form == "csv" else reader.lines(head, text.lines, form == "jsonl")
    try:
        first = next(entries, None) if head else None
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{name}: {error}") from None
    if first is None:
        raise InvalidArgumentError(f"{name} holds no rows; give at least one")
    numbered = enumerate(itertools.chain([first], entries))
    rows = (reader.row(index, entry, in_cells=form == "csv") for index, entry in numbered)
    return Rows(name, rows, text.pipe, text.start)


class _Reader:
    """Parses lines into entries, and entries into rows with a command's columns."""

    def __init__(self, columns: Columns, encoding: str, most_chars: int) -> None:
        self._content, self._encoding, self._most_chars = columns.content, encoding, most_chars
        self._known = {plain_name(name): name for name in ("id", *columns.content, *columns.options)}
        self._content_names, self._names = {*map(plain_name, columns.content), "text"}, {*self._known, "text"}
        self._warned: set[str] = set()

    def sniff(self, head: list[Line], extension: str) -> str:
        """Guesses the format from the first lines. A `.txt` file is plain text, unless it is a table with tabs."""
        if header := find_header(head, self._content_names, self._names):
            names = self._names.intersection(header.plain_names)
            if header.number == head[0].number:
                is_table = names != {"text"}
            else:
                # A line of text may name columns by chance, but the next would not have its cells.
                after = [line.text for line in head if line.number > header.number and not line.blank][:1]
                is_table = len(names) > 1 and all(header.delimiter in text for text in after)
            if is_table:
                return "csv" if extension != ".txt" or header.delimiter == "\t" else "text"
        texts = [line.text for line in head if line.text.strip() and not line.text.lstrip().startswith(COMMENTS)]
        objects = [bool(_OBJECT.match(text) or _ARRAY.match(text)) for text in texts]
        is_json = objects and (objects[0] or 2 * sum(objects) >= len(objects))
        return "jsonl" if is_json and extension != ".txt" else "text"

    def lines(self, head: list[Line], rest: Iterator[Line], as_json: bool) -> Iterator[_Entry]:
        """The entries of a text or JSON Lines file."""
        if as_json and _ARRAY.match(head[0].text) and not (head[1:] and head[0].text.rstrip().endswith("]")):
            raise InvalidArgumentError("it is one JSON array; write an object on each line, as `jq -c '.[]'` does")
        for line in itertools.chain(head, rest):
            if line.too_long:
                yield _Entry(line.number, [], f"{too_long(self._most_chars)}{_RAISE_LIMIT}")
            elif not line.blank and not (as_json and line.text.lstrip().startswith(COMMENTS)):
                try:
                    fields = json_object(line.text) if as_json else {self._content[0]: line.text.rstrip()}
                    entry = _Entry(line.number, list(fields.items()), None, UNDECODED not in line.text)
                except InvalidArgumentError as error:
                    entry = _Entry(line.number, [], str(error))
                yield entry

    def table(self, head: list[Line], rest: Iterator[Line]) -> Iterator[_Entry]:
        """The entries of a CSV file, below its header."""
        missing = f"no header names a column {' or '.join(self._content)}"
        while (header := find_header(head, self._content_names, self._names)) is None:
            line = next((line for line in rest if not line.blank), None)
            if line is None or sum(not line.blank for line in head) > MOST_TITLE_LINES:
                raise InvalidArgumentError(f"{missing}; add one, or give --input_format=text if each line is a text")
            head = [*head, line]
        if above := rival_above(header, head, self._content_names, self._names):
            raise InvalidArgumentError(
                f"{missing}: line {header.number} has such a name, but could be a row under line {above}; "
                f"name the column in line {above}, or if that is a title, remove it"
            )
        if title := [line.number for line in head if line.number < header.number and not line.blank]:
            logger.info("lines %d to %d are passed over as a title", title[0], title[-1])
        names = header.plain_names
        if twice := next((name for name in self._known if names.count(name) > 1), None):
            raise InvalidArgumentError(f"line {header.number} has two columns {self._known[twice]}; keep one")
        lines = itertools.chain((line for line in head if line.number > header.number), rest)
        for record in read_records(lines, header, self._most_chars, _RAISE_LIMIT):
            items = [(name, _given(name, cell)) for name, cell in zip(header.names, record.cells, strict=False) if name]
            yield _Entry(record.number, items, record.error, record.decoded)

    def row(self, index: int, entry: _Entry, *, in_cells: bool) -> Row:
        """Converts and checks an entry's values. `in_cells` means that they are strings from a CSV file."""
        given, error = self._named(entry)
        name = given.pop("id", None)
        name = name.strip() if in_cells and name else name
        if isinstance(name, list | dict):
            name, error = None, "id is a list or an object; write a string or a number"
        label = None if name is None else str(name)  # A table has no numbers.
        error, fields, digest = entry.error or error, {}, digest_of([label])
        if not error and (entry.decoded or (in_cells and self._fields_decoded(entry))):
            try:
                fields = {key: value_of(key, value, in_cell=in_cells) for key, value in given.items()}
                if fields.get("lora") == "":  # As blank as an empty cell.
                    del fields["lora"]
                self._require_content(fields)
                digest = digest_of([label, sorted(fields.items())])
            except InvalidArgumentError as problem:
                error = str(problem)
            except RecursionError:
                error = "its values are nested too deeply; flatten them"
        if not entry.decoded and not entry.error:
            error = (
                f"it is not valid {self._encoding}; save the file as UTF-8, or give --input_encoding, such as cp1252"
            )
        return Row(index, entry.line, name, {} if error else fields, digest, error)

    def _fields_decoded(self, entry: _Entry) -> bool:
        """Whether every known column is valid text.

        A bad byte in another column fails the row but keeps its digest, since output in format 1 has answered such
        rows.
        """
        return not any(UNDECODED in cell for name, cell in entry.items if cell and plain_name(name) in self._names)

    def _named(self, entry: _Entry) -> tuple[dict[str, Any], str | None]:
        """The entry's values by field name, and any error. Nulls are dropped, and `text` may stand for the content."""
        items = [(key, plain_name(key), value) for key, value in entry.items if value is not None]
        known = self._known
        if not any(known.get(plain_name(key)) in self._content for key, _ in entry.items):
            known = known | {"text": self._content[0]}
        given, error = {}, None
        for key, plain, value in items:
            if plain not in known:
                self._warn(entry.line, key)
                continue
            if known[plain] in given:
                error = f"it gives {known[plain]} twice; keep one"
            given[known[plain]] = value
        return given, error

    def _require_content(self, fields: dict[str, Any]) -> None:
        given = [name for name in self._content if name in fields]
        if not given:
            raise InvalidArgumentError(f"it has no {' or '.join(self._content)}; give one, or remove the row")
        if len(given) > 1:
            raise InvalidArgumentError(f"it has both {given[0]} and {given[1]}; keep one")

    def _warn(self, line: int, key: str) -> None:
        if key not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(key)
            nearest = difflib.get_close_matches(key[:80].lower(), self._known.values(), n=1, cutoff=0.7)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            logger.warning("line %d: %.60r is not a known field, and is passed over%s", line, key, hint)


def _given(name: str, cell: str) -> str | None:
    """The cell, or None if it is blank. Whitespace is kept where it has meaning: in `stop` and `continuation`."""
    return cell if cell.strip() or (cell and plain_name(name) in ("stop", "continuation")) else None
