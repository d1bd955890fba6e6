"""Notes the data files and folders that code reads as it runs, through Python's audit events."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from mirjax.tools.provenance.code import is_library_path
from mirjax.tools.provenance.digests import MODEL_CONFIGS, native_files
from mirjax_kernels.files import cache_home

_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share")
_CODE = (".py", ".pyc", ".so")
_FILE_NAME = re.compile(r"\S*\w\.[A-Za-z]\w{0,11}")
_watching: list["OpenedFiles"] = []


class OpenedFiles:
    """The paths that any thread has used while it was watching, as the code spelt them.

    Args:
        named: Paths that the code may hand to a native reader, which raises no event.
    """

    def __init__(self, named: Iterable[str] = ()) -> None:
        self.read: set[str] = set()
        self.written: set[str] = set()
        self.listed: set[str] = set()
        # Those that may be either read or written, as they were before.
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
        """Those that were read, sought or named, and with a final slash the folders that were listed.

        It leaves out code, caches and the files of the system and of libraries.
        """
        paths = {path for path in self.read | self.undecided.keys() if _is_data(path)}
        # A checkpoint's weights are read outside Python, which sees only its config.
        models = {str(Path(path).parent) for path in paths if Path(path).name in MODEL_CONFIGS}
        listed = {os.path.join(path, "") for path in self.listed.copy() if _is_data(path)}
        return {str(Path(path)) for path in paths} | models | listed

    def changed(self) -> set[str]:
        """Those that may have been inputs, but have proved to be outputs."""
        changed = {path for path, before in self.undecided.copy().items() if _stamp(path) != before}
        return changed - self.read


def possible_paths(strings: Iterable[str]) -> set[str]:
    """The strings that name a file or a folder, or look like the name of a file that is not there yet."""
    words = (text for text in strings if 0 < len(text) < 1024 and text.isprintable() and text.strip("./~"))
    paths = map(os.path.expanduser, words)
    return {path for path in paths if (_FILE_NAME.fullmatch(path) or os.path.exists(path)) and _is_data(path)}


@functools.cache
def _install_hook() -> None:
    """A hook cannot be removed, so there is one for the process."""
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
    """What a write would change, of a file or of the native files in a folder."""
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
