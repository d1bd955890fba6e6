"""CSV and its kin: the header under any title, and records of which a broken one costs no other."""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mirjax.formats.lines import Line
from mirjax.formats.spellings import plain_name

MOST_TITLE_LINES = 20
# In a table of one column, a comma is part of the text.
NO_DELIMITER = "\x1f"

_DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=(.)"?', re.IGNORECASE)


class Header(NamedTuple):
    """`spaced` says that a space follows each delimiter, and so is no part of a cell."""

    number: int
    delimiter: str
    names: list[str]
    spaced: bool

    @property
    def plain_names(self) -> list[str]:
        return list(map(plain_name, self.names))


class Record(NamedTuple):
    """The line that it starts on, and either a cell for each column or what is wrong."""

    number: int
    cells: list[str]
    error: str | None = None


def possible_headers(lines: Iterable[Line]) -> Iterator[Header]:
    """Each line where a header could be, under each delimiter that it has. Excel's `sep=` line names the only one."""
    delimiters = _DELIMITERS
    for line in itertools.islice((line for line in lines if not line.blank), MOST_TITLE_LINES + 1):
        if (told := _SEP_LINE.match(line.text)) and told[1] not in '" ':
            delimiters = told[1]
            continue
        for delimiter in [each for each in delimiters if each in line.text] or [NO_DELIMITER]:
            try:
                names = next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            spaced = line.text.count(delimiter + " ") >= max(len(_trimmed(names)) - 1, 1)
            yield Header(line.number, delimiter, [name.strip() for name in _trimmed(names)], spaced)


def read_records(
    lines: Iterable[Line], header: Header, most_chars: int, advice: str = "; shorten it"
) -> Iterator[Record]:
    """Passes over empty rows, and the headers that joined files repeat. `advice` is for a record past the limit."""
    csv.field_size_limit(max(csv.field_size_limit(), min(most_chars, 2**31 - 1)))
    source, width, names = _Source(iter(lines), most_chars), len(header.names), header.plain_names
    while source.start_record():
        number = source.first.number
        try:
            reader = csv.reader(source, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
            whole = next(reader)
        except _TooLongError:
            yield Record(number, [], _past_the_limit(source, header, advice))
            continue
        except csv.Error:
            source.keep_first_line()
            yield Record(number, [], _OPEN_QUOTE)
            continue
        if len(cells := _trimmed(whole)) > width:
            spans_lines = source.keep_first_line()
            too_many = f"it has {len(cells)} cells, but the header has {width}"
            fix = f"put a cell that holds {header.delimiter!r} in double quotes"
            yield Record(number, [], _OPEN_QUOTE if spans_lines else f"{too_many}; {fix}")
        elif cells and cells != ["```"] and not (plain_name(cells[0][:99]) == names[0] and _is_header(cells, names)):
            yield Record(number, (whole + [""] * width)[:width])


def too_long(most_chars: int) -> str:
    return f"it is longer than {most_chars:,} characters"


_OPEN_QUOTE = 'a quote is not closed where its cell ends; close it, and write a quote inside a cell as ""'


class _TooLongError(Exception):
    pass


class _Source:
    """Feeds one record's lines to `csv`, and keeps them so that those after a stray quote can be read again."""

    def __init__(self, lines: Iterator[Line], most_chars: int) -> None:
        self.most_chars, self._lines = most_chars, lines
        self.taken: list[Line] = []
        self._returned: collections.deque[Line] = collections.deque()
        self._chars = 0

    def start_record(self) -> bool:
        self.taken, self._chars = [], -1
        if (line := self.take()) is None:
            return False
        self.first = line
        self._returned.appendleft(line)
        return True

    def take(self) -> Line | None:
        return self._returned.popleft() if self._returned else next(self._lines, None)

    def keep_first_line(self) -> bool:
        """Gives the others back, and says whether there were any."""
        self._returned.extendleft(reversed(self.taken[1:]))
        return len(self.taken) > 1

    def __iter__(self) -> Iterator[str]:
        while (line := self.take()) is not None:
            self.taken.append(line)
            self._chars += len(line.text) + 1
            if line.too_long or self._chars > self.most_chars:
                raise _TooLongError
            yield line.text + "\n"


def _past_the_limit(source: _Source, header: Header, advice: str) -> str:
    """One huge cell and a quote that never closes look alike, but for whether the lines inside have a row's shape."""
    inside = [line.text for line in source.taken[1:] if line.text.strip()]
    shaped = sum(text.count(header.delimiter) == len(header.names) - 1 for text in inside)
    if inside and shaped >= 0.9 * len(inside):
        source.keep_first_line()
        return f"{too_long(source.most_chars)}, or {_OPEN_QUOTE}"
    quotes, last = sum(line.quotes for line in source.taken), source.taken[-1]
    while quotes % 2 and (line := source.take()) is not None:
        quotes, last = quotes + line.quotes, line
    span = "" if last is source.first else f", as its quotes run to line {last.number}"
    return f"{too_long(source.most_chars)}{span}{advice}"


def _is_header(cells: list[str], names: list[str]) -> bool:
    return len(names) > 1 and list(map(plain_name, cells)) == names


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty ones that a spreadsheet leaves at the end."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return cells[:count]
