"""A file or a pipe line by line, with no line held that is past a limit."""

import codecs
import io
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mirjax.errors import InvalidArgumentError

FilePath = str | os.PathLike[str]

COMMENTS = ("#", "//", "```")
MOST_CHARS = 4_000_000

_CHUNK = 1 << 16
_NOT_TEXT = {
    rb"\x1f\x8b": "is compressed with gzip; unpack it first",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0|PAR1\x15": "is a workbook or an archive; save it as text first",
}
# No decoder gives a lone surrogate for valid bytes.
UNDECODED = "\udcff"
codecs.register_error("mirjax.mark", lambda error: (UNDECODED, error.end))


class Line(NamedTuple):
    """`number` is as an editor shows it. One that is `too_long` keeps no text, only its count of double `quotes`."""

    number: int
    text: str
    quotes: int = 0
    too_long: bool = False

    @property
    def blank(self) -> bool:
        return not (self.too_long or self.text.strip())


class Text(NamedTuple):
    """The first `ready` of the lines had arrived when it was opened. Only a `pipe` can keep its reader waiting."""

    lines: Iterator[Line]
    ready: int
    pipe: bool


def open_text(path: FilePath | None, encoding: str = "utf-8", most_chars: int = MOST_CHARS) -> Text:
    """None is stdin. A byte-order mark overrules `encoding`, and bytes that fit neither become `UNDECODED`."""
    try:
        "".encode(encoding)
    except LookupError:
        raise InvalidArgumentError(f"there is no encoding {encoding!r}; give one such as utf-8 or cp1252") from None
    try:
        # A thread that waited inside stdin's own buffer would hold its lock, and Python would abort at exit.
        stdin = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer) if path is None else None
        file = io.BufferedReader(stdin or io.FileIO(Path(path or "").expanduser()), _CHUNK)  # type: ignore[type-var]
        start = file.peek()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path or 'stdin'}: {error.strerror}; check the path") from None
    for magic, what in _NOT_TEXT.items():
        if re.match(magic, start):
            file.close()
            raise InvalidArgumentError(f"{path or 'stdin'} {what}")
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif start.startswith(codecs.BOM_UTF8):
        encoding = "utf-8"
    lines = _lines(io.TextIOWrapper(file, encoding, "mirjax.mark"), most_chars)
    return Text(lines, start.count(b"\n") or start.count(b"\r") - 1, not file.seekable())


def _lines(file: io.TextIOWrapper, most_chars: int) -> Iterator[Line]:
    with file:
        number = 0
        while text := file.readline(most_chars + 1):
            number, quotes = number + 1, text.count('"')
            if len(text) <= most_chars or text.endswith("\n"):
                # Files that were joined have a byte-order mark at each joint.
                yield Line(number, text.removesuffix("\n").lstrip("\ufeff"), quotes)
                continue
            while text and not text.endswith("\n"):
                text = file.readline(_CHUNK)
                quotes += text.count('"')
            yield Line(number, "", quotes, too_long=True)
