"""The data files and folders that each run of a sweep depended on."""

import os
from collections.abc import Sequence
from pathlib import Path

from mirjax.tools.provenance.digests import path_digest
from mirjax.tools.provenance.opened import OpenedFiles
from mirjax.tools.sweeps.runs import Run
from mirjax.tools.sweeps.store import Store


class DataFiles:
    """A run depends on the files that it read, and on those that earlier runs read, which a cache may have kept.

    A file that the sweep writes is a log and no input. One that only other runs' fields name is theirs.
    """

    def __init__(self, store: Store, runs: Sequence[Run]) -> None:
        self._store, self._named = store, {path for run in runs for path in _paths_in(run)}
        records = filter(None, (store.read_run(run.id) for run in runs))
        self._read = {path for record in records for path in record.get("opened", {})}
        self._written: set[str] = set()

    def digests(self, run: Run, opened: OpenedFiles) -> dict[str, str | None]:
        """For the run's record, by path. A path that was absent has None."""
        read, foreign = opened.inputs(), self._named - _paths_in(run)
        self._written |= set(map(os.path.abspath, opened.written.copy()))
        written = self._written | set(map(os.path.abspath, opened.changed()))
        paths = read | {path for path in self._read if not _is_under(path, foreign)}
        # These are in the run's name already.
        in_name = {_absolute(run.stored["config"][field]) for field in run.stored["files"]}
        logs = {path for path in paths if os.path.abspath(path) in written or self._store.holds(path)}
        self._read |= read - logs
        inputs = (path for path in sorted(paths - logs) if not _is_under(path, in_name))
        return {path: path_digest(path, self._store.holds) for path in inputs}


def _paths_in(run: Run) -> set[Path]:
    texts = (value for value in run.fields.values() if isinstance(value, str))
    return {_absolute(text) for text in texts if text in run.paths or os.path.exists(os.path.expanduser(text))}


def _is_under(path: str, places: set[Path]) -> bool:
    file = _absolute(path)
    return not places.isdisjoint([file, *file.parents])


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
