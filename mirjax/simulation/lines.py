"""The lines of a trace, and errors that name the line."""

import contextlib
from collections.abc import Iterator

from mirjax.errors import InvalidArgumentError
from mirjax.formats.lines import COMMENTS, MOST_CHARS, FilePath, open_text
from mirjax.formats.tables import too_long

Lines = Iterator[tuple[int, str]]


def read_lines(path: FilePath) -> Lines:
    """The lines that are neither blank nor comments, each with its number as an editor shows it.

    Every field that is read is ASCII, so text in a legacy encoding beside them does no harm.
    """
    for line in open_text(path).lines:
        if line.too_long:
            with at_line(path, line.number):
                raise InvalidArgumentError(f"{too_long(MOST_CHARS)}; write one request on each line")
        if not line.blank and not line.text.lstrip().startswith(COMMENTS):
            yield line.number, line.text.rstrip()


@contextlib.contextmanager
def at_line(path: FilePath, number: int) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}, line {number}: {error}") from None
