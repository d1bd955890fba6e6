"""A sweep's folder on disk. Every file is written atomically, so shards need no lock and a kill corrupts nothing."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from mirjax.output_guard import local_path, output_file, output_folder, starts_with
from mirjax.types.errors import InvalidArgumentError
from mirjax_kernels.files import write_whole

FORMAT_VERSION = 2
logger = logging.getLogger("mirjax")
_RUN_KEYS = {"id", "status", "metrics", "error", "device", "versions", "wall_s"}
_INDEX_KEYS = {"target", "swept", "plot_x", "plot_metrics", "runs"}
_RUN_FILE = re.compile(r"r[0-9a-f]{16}\.(json|started)")
# How each file that a sweep replaces starts, if a sweep wrote it.
_STARTS = {
    "sweep.json": rb'\{\s*"format_version": \d+,\s*"target": ',
    "results.csv": rb'(\xef\xbb\xbf)?"?run_id"?[,;]"?status\b',
    "results.jsonl": rb'\{"run_id": "r[0-9a-f]{16}", "status": ',
    "results.png": rb"\x89PNG.*Matplotlib",
}


class Store:
    """Reads and writes a sweep's folder.

    `sweep.json` lists the latest sweep's runs, and `runs/ID.json` is the record of a finished run. `runs/ID.started`
    counts the starts of a run that have left no record.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = local_path("output", folder)
        self._damaged: set[Path] = set()

    def require_writable(self) -> None:
        """Refuses a folder in which a file that a sweep writes is the user's, or a later release's."""
        output_folder("output", self.folder, reuses=lambda folder: True)
        output_folder("runs in output", self.folder / "runs", reuses=lambda folder: True)
        index = self.folder / "sweep.json"
        if index.is_file():
            _require_known_version(index, _parsed(index))
        advice = "a sweep would replace it, so move it or give another folder as output"
        for name in _STARTS:
            output_file(f"{name} in output", self.folder / name, replaces=_is_a_sweeps, advice=advice)

    def holds(self, path: str) -> bool:
        """Whether the path is one of the files that a sweep writes here."""
        file = Path(path).absolute()
        if file.parent == self.folder:
            return file.name in _STARTS
        return file.parent == self.folder / "runs" and _RUN_FILE.fullmatch(file.name) is not None

    def write_index(self, index: dict[str, Any]) -> None:
        try:
            (self.folder / "runs").mkdir(parents=True, exist_ok=True)
            self.write("sweep.json", _encode(index))
        except OSError as error:
            raise InvalidArgumentError(f"cannot write in {self.folder}: {error.strerror}; check the path") from None

    def read_index(self) -> dict[str, Any]:
        if (index := self._read(self.folder / "sweep.json", _INDEX_KEYS)) is None:
            raise InvalidArgumentError(f"{self.folder} holds no sweep; give the output folder of one, or a config")
        return index

    def write_run(self, record: dict[str, Any]) -> None:
        self.write(f"runs/{record['id']}.json", _encode(record))
        (self.folder / "runs" / f"{record['id']}.started").unlink(missing_ok=True)

    def write_start(self, name: str) -> None:
        self.write(f"runs/{name}.started", _encode({"starts": self.read_starts(name) + 1}))

    def read_starts(self, name: str) -> int:
        mark = self._read(self.folder / "runs" / f"{name}.started", {"starts"})
        return mark["starts"] if mark else 0

    def read_run(self, name: str) -> dict[str, Any] | None:
        """A run's record, or None if it has not finished."""
        return self._read(self.folder / "runs" / f"{name}.json", _RUN_KEYS)

    def write(self, name: str, contents: bytes) -> None:
        write_whole(self.folder / name, contents)

    def _read(self, path: Path, keys: set[str]) -> dict[str, Any] | None:
        try:
            fields = _parsed(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        _require_known_version(path, fields)
        if isinstance(fields.get("format_version"), int) and keys <= fields.keys():
            return fields
        if path not in self._damaged:
            self._damaged.add(path)
            logger.warning("%s is damaged, so it counts as absent", path)
        return None


def _is_a_sweeps(file: Path) -> bool:
    """Whether a sweep wrote the file. A user's results may look alike, so `sweep.json` must be beside it."""
    return all(
        path.is_file() and starts_with(_STARTS[path.name])(path) for path in (file, file.with_name("sweep.json"))
    )


def _parsed(path: Path) -> dict[str, Any]:
    """The JSON object in the file, or an empty dict if it holds none."""
    try:
        fields = json.loads(path.read_bytes())
    except ValueError:
        return {}
    return fields if isinstance(fields, dict) else {}


def _require_known_version(path: Path, fields: dict[str, Any]) -> None:
    if isinstance(version := fields.get("format_version"), int) and version > FORMAT_VERSION:
        raise InvalidArgumentError(
            f"{path} has format {version}, but this mirjax reads up to {FORMAT_VERSION}; upgrade it"
        )


def _encode(fields: dict[str, Any]) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1, allow_nan=False).encode() + b"\n"
