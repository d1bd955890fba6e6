"""Azure's CSV: a date and time, and two lengths. It says nothing of text, so its prompts share nothing."""

import csv
import itertools

from mirjax.errors import InvalidArgumentError
from mirjax.simulation.lines import FilePath, Lines, at_line
from mirjax.simulation.traces.fields import output_count, plain_name, token_count
from mirjax.simulation.traces.times import seconds_from_first
from mirjax.simulation.workload import TraceRequest

_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_PLAIN_COLUMNS = tuple(map(plain_name, _COLUMNS))
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20


def read_azure(path: FilePath, lines: Lines) -> list[TraceRequest]:
    delimiter, header = _find_header(path, lines)
    columns = [header.index(name) for name in _PLAIN_COLUMNS]
    times, lengths = [], []
    for number, line in lines:
        with at_line(path, number):
            cells = _split(line, delimiter)
            # Files that were joined repeat the header.
            if not any(cells) or (_PLAIN_COLUMNS[0] in line.lower() and list(map(plain_name, cells)) == header):
                continue
            if len(cells) > len(header):
                raise InvalidArgumentError(
                    f"it has {len(cells)} cells, but the header has {len(header)}; correct or remove the line"
                )
            time, prompt, output = (cells[column] if column < len(cells) else "" for column in columns)
            times.append((number, time))
            lengths.append((token_count(_COLUMNS[1], prompt), output_count(_COLUMNS[2], output)))
    return [TraceRequest(time, *pair) for time, pair in zip(seconds_from_first(path, times), lengths, strict=True)]


def _find_header(path: FilePath, lines: Lines) -> tuple[str, list[str]]:
    """Reads past any title to the header, and returns its delimiter and its plain names."""
    tried = []
    for number, line in itertools.islice(lines, _MOST_TITLE_LINES + 1):
        with at_line(path, number):
            for delimiter in _DELIMITERS:
                header = list(map(plain_name, _split(line, delimiter)))
                wrong = [name for name in _COLUMNS if header.count(plain_name(name)) != 1]
                if not wrong:
                    return delimiter, header
                tried.append((len(wrong), number, wrong))
    _, number, wrong = min(tried)
    with at_line(path, number):
        raise InvalidArgumentError(
            f"it is neither a JSON object nor a header with one column each for {', '.join(wrong)}; "
            f"give a Mooncake trace, or a CSV file with the columns {', '.join(_COLUMNS)}"
        )


def _split(line: str, delimiter: str) -> list[str]:
    """The cells, without the empty ones that a spreadsheet leaves at the end."""
    try:
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise InvalidArgumentError(f"it is not CSV ({error}); correct or remove the line") from None
    while cells and not cells[-1]:
        cells.pop()
    return cells
