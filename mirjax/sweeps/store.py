"""A sweep's folder. Every file appears whole or not at all, so kills and other shards need no lock."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from mirjax.errors import InvalidArgumentError
from mirjax_kernels.files import write_whole

FORMAT_VERSION = 1
logger = logging.getLogger("mirjax")
_RUN_KEYS = {"id", "status", "metrics", "error", "device", "versions", "wall_s"}
_INDEX_KEYS = {"target", "swept", "plot_x", "plot_metrics", "runs"}


class Store:
    """`sweep.json` lists the latest sweep's runs, and `runs/ID.json` is the record of each that has ended.

    `runs/ID.started` counts the starts of a run that have left no record.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self._damaged: set[Path] = set()

    def write_index(self, index: dict[str, Any]) -> None:
        self._read(self.folder / "sweep.json", _INDEX_KEYS)  # So that a later release's folder is left as it is.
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
        """None if it has not ended."""
        return self._read(self.folder / "runs" / f"{name}.json", _RUN_KEYS)

    def write(self, name: str, contents: bytes) -> None:
        write_whole(self.folder / name, contents)

    def _read(self, path: Path, keys: set[str]) -> dict[str, Any] | None:
        try:
            fields = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError:
            fields = None
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InvalidArgumentError(
                f"{path} has format {version}, but this mirjax reads up to {FORMAT_VERSION}; upgrade it"
            )
        if isinstance(version, int) and keys <= fields.keys():
            return fields
        if path not in self._damaged:
            self._damaged.add(path)
            logger.warning("%s is damaged, so it counts as absent", path)
        return None


def _encode(fields: dict[str, Any]) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1, allow_nan=False).encode() + b"\n"
