"""Finds a table's header under any title, and never takes a row for it."""

from collections.abc import Set

from mirjax.formats.lines import COMMENTS, Line
from mirjax.formats.spellings import real_number
from mirjax.formats.tables import Header, possible_headers


def find_header(lines: list[Line], content: Set[str], known: Set[str]) -> Header | None:
    """The first line that names a column of `content`. If that is all it holds, it may be a title over the header."""
    able = [header for header in possible_headers(lines) if not content.isdisjoint(header.plain_names)]
    if not able:
        return None
    rivals = [header for header in able if header.number == able[0].number]
    if len(able[0].names) == 1:
        below = next((line.number for line in lines if line.number > able[0].number and not line.blank), None)
        rivals += [header for header in able if header.number == below and not header.spaced]
    return max(rivals, key=lambda header: len(known & set(header.plain_names)))


def rival_above(header: Header, lines: list[Line], known: Set[str]) -> int | None:
    """The number of an earlier line that may be no title, since `header` would fit under it as a row."""
    readings = list(possible_headers(lines))
    above = [line for line in readings if line.number < header.number and any(line.plain_names)]
    if not above or (above[-1].number < header.number - 1 and known >= set(header.plain_names)):
        return None
    width = min(len(line.names) for line in readings if line.number == header.number)
    has_number = any(real_number(name) is not None for name in header.names)
    for line in above:
        is_comment = line.names[0].startswith(COMMENTS) and line.names[0] != "#"
        is_phrase = sum(map(bool, line.names)) < min(len(header.names), 2) or (line.spaced and not header.spaced)
        if not (is_comment or is_phrase) and (len(line.names) >= width or has_number):
            return line.number
    return None
