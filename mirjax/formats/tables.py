"""Reads CSV and similar tables. It finds the header below any title lines, and a broken record affects no other."""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mirjax.formats.lines import UNDECODED, Line
from mirjax.formats.spellings import plain_name

MOST_TITLE_LINES = 20
# In a table of one column, a comma is part of the text.
NO_DELIMITER = "\x1f"

_DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=([^" ])"?', re.IGNORECASE)
_OPEN_QUOTE = 'a quote is not closed where its cell ends; close it, and write a quote inside a cell as ""'


class Header(NamedTuple):
    """A table's header line. `spaced` says that a space follows each delimiter, and is not part of a cell."""

    number: int
    delimiter: str
    names: list[str]
    spaced: bool

    @property
    def plain_names(self) -> list[str]:
        return list(map(plain_name, self.names))


class Record(NamedTuple):
    """A row: the line that it starts on, and either a cell for each column or an error."""

    number: int
    cells: list[str]
    error: str | None = None

    @property
    def decoded(self) -> bool:
        return not any(UNDECODED in cell for cell in self.cells)


def possible_headers(lines: Iterable[Line]) -> Iterator[Header]:
    """Each line where a header could be, under each delimiter that it has. Excel's `sep=` line names the only one."""
    delimiters = _DELIMITERS
    for line in itertools.islice((line for line in lines if not line.blank), MOST_TITLE_LINES + 1):
        if declared := _SEP_LINE.match(line.text):
            delimiters = declared[1]
            continue
        for delimiter in [mark for mark in delimiters if mark in line.text] or [NO_DELIMITER]:
            try:
                names = _trimmed(next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True)))
            except csv.Error:
                continue
            spaced = line.text.count(delimiter + " ") >= max(len(names) - 1, 1)
            yield Header(line.number, delimiter, [name.strip() for name in names], spaced)


def read_records(
    lines: Iterator[Line], header: Header, most_chars: int, advice: str = "; shorten it"
) -> Iterator[Record]:
    """Yields the records, without empty rows or repeated headers.

    `advice` ends the error for a record that is too long.
    """
    csv.field_size_limit(max(csv.field_size_limit(), min(most_chars, 2**31 - 1)))
    width, names = len(header.names), header.plain_names
    # After a stray quote, the lines that it swallowed are read again.
    again = collections.deque[Line]()

    def take() -> Line | None:
        return again.popleft() if again else next(lines, None)

    for first in iter(take, None):
        taken: list[Line] = []
        texts = _up_to(most_chars, itertools.chain([first], iter(take, None)), taken)
        try:
            whole = next(csv.reader(texts, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True))
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            yield Record(first.number, [], _OPEN_QUOTE)
            continue
        except OverflowError:
            if _look_like_rows(taken[1:], header):
                again.extendleft(reversed(taken[1:]))
                yield Record(first.number, [], f"{too_long(most_chars)}, or {_OPEN_QUOTE}")
            else:
                span = _skip_quoted(taken, iter(take, None))
                yield Record(first.number, [], f"{too_long(most_chars)}{span}{advice}")
            continue
        cells = _trimmed(whole)
        if len(cells) > width:
            again.extendleft(reversed(taken[1:]))
            too_many = f"it has {len(cells)} cells, but the header has {width}"
            fix = f"put a cell that holds {header.delimiter!r} in double quotes"
            yield Record(first.number, [], _OPEN_QUOTE if taken[1:] else f"{too_many}; {fix}")
        elif cells not in ([], ["```"]) and not (width > 1 and [plain_name(cell[:200]) for cell in cells] == names):
            yield Record(first.number, (whole + [""] * width)[:width])


def too_long(most_chars: int) -> str:
    return f"it is longer than {most_chars:,} characters"


def _up_to(most_chars: int, lines: Iterator[Line], taken: list[Line]) -> Iterator[str]:
    """Feeds `csv` the lines of one record, and notes them in `taken`."""
    chars = -1
    for line in lines:
        taken.append(line)
        chars += len(line.text) + 1
        if line.too_long or chars > most_chars:
            raise OverflowError
        yield line.text + "\n"


def _look_like_rows(lines: list[Line], header: Header) -> bool:
    """Tells the rows after a quote that never closes from the lines of one huge cell."""
    shaped = [line.text.count(header.delimiter) == len(header.names) - 1 for line in lines if line.text.strip()]
    return bool(shaped) and sum(shaped) >= 0.9 * len(shaped)


def _skip_quoted(taken: list[Line], rest: Iterator[Line]) -> str:
    """Reads on to the record's closing quote, and says where that is."""
    quotes, last = sum(line.quotes for line in taken), taken[-1]
    while quotes % 2 and (line := next(rest, None)):
        quotes, last = quotes + line.quotes, line
    return "" if last is taken[0] else f", as its quotes run to line {last.number}"


def _trimmed(cells: list[str]) -> list[str]:
    """The cells, without the empty ones that a spreadsheet leaves at the end."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return cells[:count]
