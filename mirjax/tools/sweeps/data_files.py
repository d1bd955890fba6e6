"""Tracks the data files and folders that each run of a sweep reads, through Python's audit events."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from mirjax.fingerprint import is_library_path
from mirjax.tools.provenance import MODEL_CONFIGS, native_files, path_digest
from mirjax.tools.sweeps.store import Store
from mirjax.tools.sweeps.study import Run
from mirjax_kernels.files import cache_home

_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share")
_CODE = (".py", ".pyc", ".so")
_FILE_NAME = re.compile(r"\S*\w\.[A-Za-z]\w{0,11}")
_watching: list["OpenedFiles"] = []


class OpenedFiles:
    """Records the paths that any thread opens or lists inside `watching()`, as the code spelt them.

    Args:
        named: Paths that the code may hand to a native reader, which raises no audit event.
    """

    def __init__(self, named: Iterable[str] = ()) -> None:
        self.read: set[str] = set()
        self.written: set[str] = set()
        self.listed: set[str] = set()
        # Paths that may be either read or written, with their stamps from before the run.
        self.undecided = {path: _stamp(path) for path in named}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _install_hook()
        _watching.append(self)
        try:
            yield
        finally:
            _watching.remove(self)

    def inputs(self) -> set[str]:
        """The paths that were read, looked for or named, and the folders that were listed, with a final slash.

        Source code, caches, and the files of the system and of libraries are left out.
        """
        paths = {path for path in self.read | self.undecided.keys() if _is_data(path)}
        # A checkpoint's weights are read outside Python, which sees only its config.
        models = {str(Path(path).parent) for path in paths if Path(path).name in MODEL_CONFIGS}
        listed = {os.path.join(path, "") for path in self.listed.copy() if _is_data(path)}
        return {str(Path(path)) for path in paths} | models | listed

    def changed(self) -> set[str]:
        """The undecided paths that changed during the run, and so are outputs."""
        changed = {path for path, before in self.undecided.copy().items() if _stamp(path) != before}
        return changed - self.read


class DataFiles:
    """Decides which data files each run of a sweep depends on.

    A run depends on the files that it read, and on those that earlier runs read, since a cache may have kept them.
    That excludes files that the sweep writes, and files that only the configs of other runs name.
    """

    def __init__(self, store: Store, runs: Sequence[Run]) -> None:
        self._store, self._named = store, {path for run in runs for path in _paths_in(run)}
        records = filter(None, (store.read_run(run.id) for run in runs))
        self._read = {path for record in records for path in record.get("opened", {})}
        self._written: set[str] = set()

    def digests(self, run: Run, opened: OpenedFiles) -> dict[str, str | None]:
        """The digest of each file that the run depends on, by path, for its record. An absent path has None."""
        read, foreign = opened.inputs(), self._named - _paths_in(run)
        self._written |= set(map(os.path.abspath, opened.written.copy()))
        written = self._written | set(map(os.path.abspath, opened.changed()))
        paths = read | {path for path in self._read if not _is_under(path, foreign)}
        # The run's id covers these already.
        in_id = {_absolute(_value_at(run.stored["config"], field)) for field in run.stored["files"]}
        logs = {path for path in paths if os.path.abspath(path) in written or self._store.holds(path)}
        self._read |= read - logs
        inputs = (path for path in sorted(paths - logs) if not _is_under(path, in_id))
        return {path: path_digest(path, self._store.holds) for path in inputs}


def possible_paths(strings: Iterable[str]) -> set[str]:
    """The strings that name a file or a folder, or look like the name of a file that is not there yet."""
    words = (text for text in strings if 0 < len(text) < 1024 and text.isprintable() and text.strip("./~"))
    paths = map(os.path.expanduser, words)
    return {path for path in paths if (_FILE_NAME.fullmatch(path) or os.path.exists(path)) and _is_data(path)}


@functools.cache
def _install_hook() -> None:
    """Installs the audit hook, once for the process, as it cannot be removed."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.listdir", "os.scandir") or not _watching or isinstance(arguments[0], int):
        return
    path = os.fsdecode(arguments[0] or ".")
    for opened in _watching.copy():
        if event != "open":
            # An import lists the folders on `sys.path`.
            if "importlib" not in str(sys._getframe(1).f_globals.get("__name__")):
                opened.listed.add(path)
        elif arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            opened.written.add(path)
        elif not arguments[2] & os.O_RDWR:
            opened.read.add(path)
        elif not os.path.isdir(path):
            opened.undecided.setdefault(path, _stamp(path))


def _stamp(path: str) -> list[tuple[int, ...]]:
    """The inode, size and time of a file, or of each natively read file in a folder. A write changes them."""
    stamps: list[tuple[int, ...]] = []
    for file in native_files(Path(path)) if os.path.isdir(path) else [Path(path)]:
        with contextlib.suppress(OSError, ValueError):
            found = file.stat()
            stamps.append((found.st_ino, found.st_size, found.st_mtime_ns))
    return stamps


def _is_data(given: str) -> bool:
    path = Path(given).absolute()
    ignored = (*_SYSTEM, cache_home().parent, jax.config.values["jax_compilation_cache_dir"] or cache_home())
    if path.suffix in _CODE or is_library_path(path) or any(map(path.is_relative_to, ignored)):
        return False
    return not path.parent.name.endswith((".egg-info", ".dist-info"))


def _paths_in(run: Run) -> set[Path]:
    texts = (value for value in run.fields.values() if isinstance(value, str))
    return {_absolute(text) for text in texts if text in run.paths or os.path.exists(os.path.expanduser(text))}


def _value_at(config: Any, name: str) -> Any:
    """The value of a field, whose name has a dot if it is inside another."""
    for key in name.split("."):
        config = config[key]
    return config


def _is_under(path: str, places: set[Path]) -> bool:
    file = _absolute(path)
    return not places.isdisjoint([file, *file.parents])


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
