"""JSON Lines in the order of the input. The file is its own journal: whatever it holds is a run's first rows."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO, Self

from mirjax.batch.job import Records
from mirjax.batch.rows import Row, Rows
from mirjax.errors import InvalidArgumentError
from mirjax.formats.json_lines import json_line

VERSION = 1

_START = b'{"batch_format": '
_KEYS = {"batch_format", "settings_digest", "row_digest", "prompt_index", "n", "error"}
_START_OVER = "name another --output, or give --overwrite"


class Output:
    """With no path, it is stdout. A file that exists is not changed until `begin` has accepted it.

    Attributes:
        rows, failed: The rows that it has, and those of them with an error.
        held_bytes: Of the rows that have ended, and wait for an earlier one.
    """

    def __init__(self, path: str | None, *, resume: bool = False, overwrite: bool = False) -> None:
        self.rows = self.failed = self.held_bytes = 0
        self._path, self._resume, self._settings = path, resume, ""
        self._held: dict[int, bytes] = {}
        self._stored = path is not None and (os.path.isfile(path) or not os.path.exists(path))
        if resume and not self._stored:
            raise InvalidArgumentError("--resume continues a file; name it with --output")
        if path is not None and (kind := os.path.splitext(path)[1].lower()) in (".csv", ".tsv", ".npy", ".xlsx"):
            raise InvalidArgumentError(f"the output of --input is JSON Lines, not {kind}; name a .jsonl file")
        self._file = sys.stdout.buffer if path is None else _open(path, "a+b" if self._stored else "ab")
        try:
            if self._stored:
                _lock(self._file, path)
                if self._file.seek(0, os.SEEK_END) and not (resume or overwrite):
                    raise InvalidArgumentError(f"{path} exists; give --resume to continue it, or --overwrite")
        except InvalidArgumentError:
            self._file.close()
            raise

    def begin(self, rows: Rows, settings: str) -> Iterator[Row]:
        """Gives the rows that are left to do, and cuts the file after the last that is whole."""
        self._settings = settings
        end, partial = self._skip_done(rows) if self._resume else (0, None)
        if self._stored:
            self._file.truncate(end)
        return _after(partial, rows.each)

    def put(self, row: Row, records: Records) -> None:
        """Writes all the row's samples at once, as soon as every earlier row is written."""
        marks = {"batch_format": VERSION, "id": row.id, "line": row.line}
        digests = {"n": len(records), "row_digest": row.digest, "settings_digest": self._settings}
        data = "".join(json_line(marks | record | digests) + "\n" for record in records).encode()
        self.failed += any(record["error"] for record in records)
        self._held[row.index] = data
        self.held_bytes += len(data)
        while self.rows in self._held:
            data = self._held.pop(self.rows)
            self._file.write(data)
            self.rows, self.held_bytes = self.rows + 1, self.held_bytes - len(data)
        self._file.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._path is not None:
            self._file.close()

    def _skip_done(self, rows: Rows) -> tuple[int, Row | None]:
        """Returns where the whole rows end, and any row of which only some samples follow."""
        end, row, errors = self._file.seek(0), None, []
        for number, line in enumerate(iter(self._file.readline, b""), start=1):
            # A machine that lost power may leave zeros where the last bytes were to go.
            if not line.endswith(b"\n") and _START.startswith(line.rstrip(b"\0")[: len(_START)]):
                break
            record = self._record(number, line)
            if (row := row or next(rows.each, None)) is None:
                raise self._foreign(f"has more rows than {rows.name}; give the input that it was made from, or")
            if record["prompt_index"] != row.index:
                raise self._foreign(f"has lost or gained rows before line {number};")
            if record["row_digest"] != row.digest:
                differs = f"its line {number} does not answer line {row.line} of {rows.name}"
                raise self._foreign(f"was made from another input, as {differs}; give that input, or")
            errors.append(record["error"])
            if len(errors) == record["n"]:
                self.rows, self.failed = self.rows + 1, self.failed + any(errors)
                end, row, errors = self._file.tell(), None, []
        return end, row

    def _record(self, number: int, line: bytes) -> dict[str, Any]:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and (version := record.get("batch_format", VERSION)) != VERSION:
            raise self._foreign(f"is in format {version!r:.20}, but this release writes {VERSION};")
        if not isinstance(record, dict) or not record.keys() >= _KEYS:
            raise self._foreign(f"is not the output of a batch, or is damaged at line {number};")
        if record["settings_digest"] != self._settings:
            what = "another command, model, dtype, seed, context length or sampling flags"
            raise self._foreign(f"was made with other settings ({what}); repeat those, or")
        return record

    def _foreign(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"cannot resume: {self._path} {problem} {_START_OVER}")


def _after(first: Row | None, rest: Iterator[Row]) -> Iterator[Row]:
    if first is not None:
        yield first
    yield from rest


def _open(path: str, mode: str) -> Any:
    try:
        return open(path, mode)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path}: {error.strerror}; check the path") from None


def _lock(file: BinaryIO, path: str | None) -> None:
    """A job that is queued again may start while the first still runs. Not every system or mount has locks."""
    with contextlib.suppress(ImportError, OSError):
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidArgumentError(f"another run is writing {path}; wait for it, or stop it") from None
