"""Reads Azure's CSV traces: a timestamp and two lengths. They have no content, so prompts share no prefix."""

from collections.abc import Iterator

from mirjax.formats.lines import MOST_CHARS, FilePath, Line
from mirjax.formats.spellings import plain_name
from mirjax.formats.tables import Header, possible_headers, read_records
from mirjax.simulation.lines import Lines, at_line, require_decoded
from mirjax.simulation.traces.fields import output_count, token_count
from mirjax.simulation.traces.times import seconds_from_first
from mirjax.simulation.workload import TraceRequest
from mirjax.types.errors import InvalidArgumentError

_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")


def read_azure(path: FilePath, lines: Lines) -> list[TraceRequest]:
    rest = (Line(number, text, text.count('"')) for number, text in lines)
    header = _find_header(path, rest)
    columns = [header.plain_names.index(plain_name(name)) for name in _COLUMNS]
    times, lengths = [], []
    for record in read_records(rest, header._replace(spaced=True), MOST_CHARS):
        with at_line(path, record.number):
            if record.error:
                raise InvalidArgumentError(record.error)
            cells = list(map(require_decoded, record.cells))
            time, prompt, output = (cells[column].strip() for column in columns)
            times.append((record.number, time))
            lengths.append((token_count(_COLUMNS[1], prompt), output_count(_COLUMNS[2], output)))
    return [TraceRequest(time, *pair) for time, pair in zip(seconds_from_first(path, times), lengths, strict=True)]


def _find_header(path: FilePath, lines: Iterator[Line]) -> Header:
    tried = []
    for header in possible_headers(lines):
        wrong = [name for name in _COLUMNS if header.plain_names.count(plain_name(name)) != 1]
        if not wrong:
            return header
        tried.append((len(wrong), header.number, wrong))
    _, number, wrong = min(tried, default=(0, 1, list(_COLUMNS)))
    with at_line(path, number):
        raise InvalidArgumentError(
            f"it is neither a JSON object nor a header with one column each for {', '.join(wrong)}; "
            f"give a Mooncake trace, or a CSV file with the columns {', '.join(_COLUMNS)}"
        )
