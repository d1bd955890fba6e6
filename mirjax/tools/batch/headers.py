"""Finds the header row of a CSV file, which may follow a title or comments, without mistaking a data row for it."""

import re
from collections.abc import Set

from mirjax.formats.lines import COMMENTS, Line
from mirjax.formats.spellings import plain_name, real_number
from mirjax.formats.tables import NO_DELIMITER, Header, possible_headers

# A column of this name may stand in for the prompt's. It is also a common value of a cell.
TEXT = "text"

_REMARK = re.compile(r"#\S*\s|//|```")
_YEAR = re.compile(r"\b(19|20)\d\d\b")
_OPEN_CELL = re.compile(r'(^|[,;\t|] *)"([^"]|"")*\Z', re.MULTILINE)


def find_header(lines: list[Line], content: Set[str], known: Set[str]) -> Header | None:
    """The first line that names a `content` column, or the next line if that names more `known` columns."""
    able = [header for header in possible_headers(lines) if not content.isdisjoint(header.plain_names)]
    if not able:
        return None
    first = able[0].number
    last = next((line.number for line in _below(able[0], lines) if not line.text.startswith(COMMENTS)), able[-1].number)
    rivals = [header for header in able if header.number == first]
    rivals += [header for header in able if first < header.number <= last and not _is_sentence(header, lines)]
    return max(rivals, key=lambda header: (not _is_comment(header, known), len(known & set(header.plain_names))))


def rival_above(header: Header, lines: list[Line], content: Set[str], known: Set[str]) -> int | None:
    """The number of an earlier line that could be the real header, with `header` as one of its rows; or None."""
    above = {line.number: line for line in lines if line.number < header.number and not line.blank}
    text = "\n".join(line.text for line in above.values())
    if text.count('"') % 2 and _OPEN_CELL.search(text):
        return min(above)
    readings = list(possible_headers(lines))
    titles = [line for line in readings if line.number in above and any(line.plain_names)]
    if not titles or _is_certain(header, content, known, apart=titles[-1].number < header.number - 1):
        return None
    if _is_sentence(header, lines):
        return titles[0].number
    rows = [row for row in readings if row.number == header.number]
    only_text = known & set(header.plain_names) == {TEXT}
    for title in titles:
        for row in rows:
            comparable = row.delimiter in (title.delimiter, NO_DELIMITER) and not _is_comment(title, known)
            if comparable and _could_head(title, above[title.number].text, row, only_text=only_text):
                return title.number
    return None


def _is_certain(header: Header, content: Set[str], known: Set[str], *, apart: bool) -> bool:
    """Whether the column names alone prove a header. Fewer suffice if a blank line sets it `apart` from the title."""
    all_known, fields = known >= set(header.plain_names), (known - {TEXT}) & set(header.plain_names)
    if apart:
        return all_known or bool(fields)
    return not content.isdisjoint(fields) and (all_known or len(fields) > 1)


def _could_head(title: Header, text: str, row: Header, *, only_text: bool) -> bool:
    """Whether `title` could be the header of `row`, having a cell for each of the row's.

    A phrase or a date counts as a title, unless the row's only known name is `text`.
    """
    if len(title.names) == 1:
        return len(row.names) == 1
    numbered = real_number(row.names[0]) is not None
    if only_text or numbered or title.plain_names[0] == "id":
        # Its last columns may have no names. R, which quotes the names, leaves out that of the first.
        cells = text.count(title.delimiter) + 1
        return cells >= len(row.names) or numbered or (text.startswith('"') and cells + 1 == len(row.names))
    is_phrase = (title.spaced and not row.spaced) or _YEAR.search(text)
    return len(title.names) >= len(row.names) and not is_phrase


def _is_comment(line: Header, known: Set[str]) -> bool:
    """Whether the line is a comment. A header may start with `#` too, as in `# id, type` and `# of items,type`."""
    is_prose = _REMARK.match(line.names[0]) and (line.spaced or len(line.names) == 1)
    return bool(is_prose) and plain_name(line.names[0].lstrip("#/ ")) not in known


def _is_sentence(header: Header, lines: list[Line]) -> bool:
    """Whether the line's commas are prose in a one-column table, judging by the next line having none."""
    return header.spaced and any(header.delimiter not in line.text for line in _below(header, lines)[:1])


def _below(header: Header, lines: list[Line]) -> list[Line]:
    return [line for line in lines if line.number > header.number and not line.blank]
