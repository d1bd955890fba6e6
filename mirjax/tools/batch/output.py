"""Writes a batch's results as JSON Lines in input order. The file is always a prefix of the run, and so can resume."""

import contextlib
import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

from mirjax.formats.json_lines import json_line
from mirjax.output_guard import output_file
from mirjax.tools.batch.rows import Records, Row, Rows, digest_of
from mirjax.tools.provenance import dependencies
from mirjax.types.errors import InvalidArgumentError

VERSION = 2

_START = b'{"batch_format": '
_KEYS = {"batch_format", "settings_digest", "row_digest", "prompt_index", "n", "error"}
_HOW = "give --resume to continue it, or --overwrite"
_START_OVER = "name another --output, or give --overwrite"


class Output:
    """A batch's output file, or stdout if `path` is None. An existing file is not changed until `begin` accepts it.

    Args:
        inputs: The paths and file descriptors that the command reads. The output may not be one of them.

    Attributes:
        began_in_format_1: Whether the file that it resumes starts in format 1.
        rows: The number of rows written, counting those from before a resumption.
        failed: The number of rows with an error.
        held_bytes: The size of the finished rows that wait for an earlier one.
    """

    def __init__(
        self, path: str | None, *, resume: bool = False, overwrite: bool = False, inputs: Iterable[str | int] = ()
    ) -> None:
        self.rows = self.failed = self.held_bytes = 0
        self._path, self._resume = path, resume
        # By the version of the format, the digests that a record may have.
        self._settings, self._accepted = "", dict[int, Collection[str]]()
        self._held: dict[int, bytes] = {}
        file = None
        if path is not None:
            file = output_file("--output", path, replaces=lambda file: resume or overwrite, inputs=inputs, advice=_HOW)
        self._stored = file is not None and (os.path.isfile(file) or not os.path.exists(file))
        if resume and not self._stored:
            raise InvalidArgumentError("--resume continues a file; name it with --output")
        if path is not None and (kind := os.path.splitext(path)[1].lower()) in (".csv", ".tsv", ".npy", ".xlsx"):
            raise InvalidArgumentError(f"the output of --input is JSON Lines, not {kind}; name a .jsonl file")
        self._file = sys.stdout.buffer if file is None else _open(file, path, "a+b" if self._stored else "ab")
        try:
            if self._stored:
                _lock(self._file, path)
                # Another run may have written it between the check and the lock.
                if self._file.seek(0, os.SEEK_END) and not (resume or overwrite):
                    raise InvalidArgumentError(f"{path} exists; {_HOW}")
        except InvalidArgumentError:
            self._file.close()
            raise
        self.began_in_format_1 = False
        if resume:
            self._file.seek(0)
            first = self._file.readline()
            self.began_in_format_1 = first.startswith(_START + b"1,") and first.endswith(b"\n")

    def begin(self, rows: Rows, settings: str, format_1_settings: Collection[str] = ()) -> Iterator[Row]:
        """Checks any rows in the file, truncates it after the last complete one, and returns the rest to run."""
        self._settings, self._accepted = settings, {1: format_1_settings, VERSION: [settings]}
        end, partial = self._skip_done(rows) if self._resume else (0, None)
        if self._stored:
            self._file.truncate(end)
        return _after(partial, rows.iterator)

    def put(self, row: Row, records: Records) -> None:
        """Takes a finished row's records, and writes them as soon as every earlier row is written."""
        marks = {"batch_format": VERSION, "id": row.id, "line": row.line}
        digests = [{"row_digest": _row_digest(row, record), "settings_digest": self._settings} for record in records]
        lines = (marks | record | {"n": len(records)} | found for record, found in zip(records, digests, strict=True))
        data = "".join(json_line(line) + "\n" for line in lines).encode()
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
        """Returns the offset at which the complete rows end, and any row that has only some of its samples."""
        end, row, errors = self._file.seek(0), None, []
        for number, line in enumerate(iter(self._file.readline, b""), start=1):
            # A machine that lost power may leave zeros where the last bytes were to go.
            if not line.endswith(b"\n") and _START.startswith(line.rstrip(b"\0")[: len(_START)]):
                break
            record = self._record(number, line)
            if (row := row or next(rows.iterator, None)) is None:
                raise self._foreign(f"has more rows than {rows.name}; give the input that it was made from, or")
            if record["prompt_index"] != row.index:
                raise self._foreign(f"has lost or gained rows before line {number};")
            if record["row_digest"] != (row.digest if record["batch_format"] == 1 else _row_digest(row, record)):
                differs = f"its line {number} does not answer line {row.line} of {rows.name}, or its images"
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
        if isinstance(record, dict) and (version := record.get("batch_format", VERSION)) not in (1, VERSION):
            raise self._foreign(f"is in format {version!r:.20}, but this release reads up to {VERSION};")
        if not isinstance(record, dict) or not record.keys() >= _KEYS:
            raise self._foreign(f"is not the output of a batch, or is damaged at line {number};")
        if record["settings_digest"] not in list(self._accepted[record["batch_format"]]):
            what = (
                "another command, model, adapter, tokenizer, chat template, generation config, dtype, seed, "
                "context length, logits processor, hook, site, image, sampling flag, or arithmetic of a deterministic "
                "engine"
            )
            raise self._foreign(f"was made with other settings ({what}); repeat those, or")
        return record

    def _foreign(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"cannot resume: {self._path} {problem} {_START_OVER}")


def _row_digest(row: Row, record: dict[str, Any]) -> str:
    """A hash of the row and of the image files that it names. A failed row's images do not count."""
    paths = list(row.fields.get("images", ()))
    for message in row.fields.get("messages", ()):
        parts = message.get("content")
        if not isinstance(parts, list):
            continue
        for part in parts:
            if isinstance(part, dict):
                places = (value for key, value in part.items() if key not in ("type", "text"))
                paths += [place.get("url") if isinstance(place, dict) else place for place in places]
    images = {} if record["error"] else dependencies(None, {str(at): path for at, path in enumerate(paths)}).inputs
    return digest_of([row.digest, images]) if images else row.digest


def _after(first: Row | None, rest: Iterator[Row]) -> Iterator[Row]:
    if first is not None:
        yield first
    yield from rest


def _open(file: Path, path: str | None, mode: str) -> Any:
    try:
        return open(file, mode)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path}: {error.strerror}; check the path") from None


def _lock(file: BinaryIO, path: str | None) -> None:
    """Locks the file where the system can, since a requeued job may start while the first still runs."""
    with contextlib.suppress(ImportError, OSError):
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidArgumentError(f"another run is writing {path}; wait for it, or stop it") from None
