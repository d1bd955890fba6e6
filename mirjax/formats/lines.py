"""Reads a file or a pipe line by line, and never holds a line that exceeds a length limit."""

import codecs
import io
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import webencodings

from mirjax.types.errors import InvalidArgumentError

FilePath = str | os.PathLike[str]

COMMENTS = ("#", "//", "```")
MOST_CHARS = 4_000_000
# Stands for bytes that cannot be decoded. No decoder gives a lone surrogate for valid ones.
UNDECODED = "\udcff"

_CHUNK = 1 << 16
_CONTROL_IN_FIRST_LINE = re.compile(r"\s*+[^\r\n]*?([\0-\x08])")
codecs.register_error("mirjax.mark", lambda error: (UNDECODED, error.end))


class Line(NamedTuple):
    """A line, numbered from 1. One that is `too_long` keeps no text, only its count of double `quotes`."""

    number: int
    text: str
    quotes: int = 0
    too_long: bool = False

    @property
    def blank(self) -> bool:
        return not (self.too_long or self.text.strip())


class Text(NamedTuple):
    """An opened file. `start` is the first chunk of its text. Only a `pipe` can block its reader."""

    lines: Iterator[Line]
    start: str
    pipe: bool


def open_text(path: FilePath | None, encoding: str = "utf-8", most_chars: int = MOST_CHARS) -> Text:
    """Opens a file, or with None stdin. A byte-order mark overrules `encoding`."""
    name = "stdin" if path is None else path
    try:
        # A thread that waited inside stdin's own buffer would hold its lock, and Python would abort at exit.
        stdin = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer) if path is None else None
        file = stdin or io.FileIO(os.path.expanduser(path or ""))
        pipe, texts = not file.seekable(), decode(_chunks(file), encoding)
        start = next(texts, "")
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {name}: {error.strerror}; check the path") from None
    except UnicodeError as error:
        raise InvalidArgumentError(f"cannot read {name} as {encoding}: {error}; give one such as utf-16-le") from None
    if control := _CONTROL_IN_FIRST_LINE.match(start):
        raise InvalidArgumentError(
            f"{name} is not text, as its first line holds {control[1]!r}. If it is compressed with gzip, a workbook, "
            "or UTF-16 with no byte-order mark, save it as UTF-8 text first"
        )
    return Text(_lines(itertools.chain([start], texts), most_chars), start, pipe)


def decode(chunks: Iterable[bytes], encoding: str = "utf-8") -> Iterator[str]:
    """Turns bytes into text, with `UNDECODED` for those that are not valid. `encoding` is one of Python's names."""
    try:
        "".encode(encoding)
    except LookupError:
        raise InvalidArgumentError(f"there is no encoding {encoding!r}; give one such as utf-8 or cp1252") from None
    return webencodings.iter_decode(chunks, webencodings.Encoding(encoding, codecs.lookup(encoding)), "mirjax.mark")[0]


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        yield from iter(lambda: file.read(_CHUNK), b"")


def _lines(texts: Iterable[str], most_chars: int) -> Iterator[Line]:
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    number, text, chars, quotes = 1, "", 0, 0
    for chunk in itertools.chain(texts, ["\n"]):
        for index, piece in enumerate(line_ends.decode(chunk).split("\n")):
            if index > 0:
                # Files that were joined have a byte-order mark at each joint.
                yield Line(number, text.lstrip("\ufeff"), quotes, chars > most_chars)
                number, text, chars, quotes = number + 1, "", 0, 0
            chars, quotes = chars + len(piece), quotes + piece.count('"')
            text = text + piece if chars <= most_chars else ""
