"""A column of dates and times, in ISO 8601 or as a spreadsheet rewrites it."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

from mirjax.simulation.lines import FilePath, at_line
from mirjax.types.errors import InvalidArgumentError

_EXAMPLE = "2023-11-16 18:15:46.68"
_DATE_AND_TIME = re.compile(
    r"(\d{1,4})[-/.](\d\d?)[-/.](\d{1,4}),?[ T]+(\d\d?)(:\d\d(?::\d\d(?:[.,]\d+)?)?) ?([AP]M)? ?(?:Z|UTC|([-+][\d:]+))?"
)
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_NAMED_MONTH = re.compile(rf"^(?:(\d\d?)[- ])?({'|'.join(_MONTHS)})[A-Z]*[- ](?(1)|(\d\d?),? )(\d{{4}})")


def seconds_from_first(path: FilePath, times: Sequence[tuple[int, str]]) -> list[float]:
    """Converts `(line number, time)` pairs to seconds from the first. One day-month order applies to all of them."""
    readings = [[_parse(text, day_first) for _, text in times] for day_first in (True, False)]
    whole = [moments for reading in readings if len(moments := list(filter(None, reading))) == len(times)]
    if not whole:
        # Report the error under the order that parses the most lines.
        number, text = times[max(reading.index(None) for reading in readings)]
        with at_line(path, number):
            raise InvalidArgumentError(f"TIMESTAMP is {text!r:.60}, which is no date and time; write it as {_EXAMPLE}")
    seconds = [[(moment - moments[0]).total_seconds() for moment in moments] for moments in whole]
    for (number, text), first, second in zip(times, seconds[0], seconds[-1], strict=True):
        if first != second:
            with at_line(path, number):
                raise InvalidArgumentError(
                    f"TIMESTAMP is {text!r}, which may start with the day or the month; write it as {_EXAMPLE}"
                )
    return seconds[0]


def _year_first(date: re.Match[str]) -> str:
    return f"{date[4]}-{_MONTHS.index(date[2]) + 1}-{date[1] or date[3]}"


def _parse(text: str, day_first: bool) -> datetime | None:
    """A time with no zone is in UTC."""
    if not (match := _DATE_AND_TIME.fullmatch(_NAMED_MONTH.sub(_year_first, text.upper()))):
        return None
    first, second, third, hour, rest, meridiem, zone = match.groups("")
    if len(first) == 4:
        year, month, day = first, second, third
    else:
        year, month, day = (third, second, first) if day_first else (third, first, second)
    hours = int(hour)
    if meridiem:
        hours = hours % 12 + (12 if meridiem == "PM" else 0)
    if len(year) == 2:
        year = f"20{year}"
    try:
        moment = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{hours:02}{rest}{zone}")
    except ValueError:
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
