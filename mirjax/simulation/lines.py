"""The lines of a trace, and errors that name the line."""

import contextlib
from collections.abc import Iterator

from mirjax.formats.lines import COMMENTS, MOST_CHARS, UNDECODED, FilePath, open_text
from mirjax.formats.tables import too_long
from mirjax.types.errors import InvalidArgumentError

Lines = Iterator[tuple[int, str]]


def read_lines(path: FilePath) -> Lines:
    """The lines that are neither blank nor comments, each with its number as an editor shows it."""
    for line in open_text(path).lines:
        if line.too_long:
            with at_line(path, line.number):
                raise InvalidArgumentError(f"{too_long(MOST_CHARS)}; write one request on each line")
        if not line.blank and not line.text.lstrip().startswith(COMMENTS):
            yield line.number, line.text.rstrip()


def require_decoded(text: str) -> str:
    if UNDECODED in text:
        raise InvalidArgumentError("it is not valid utf-8; save the file as UTF-8")
    return text


@contextlib.contextmanager
def at_line(path: FilePath, number: int) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}, line {number}: {error}") from None
