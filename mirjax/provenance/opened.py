"""Notes the data files that code opens as it runs, through Python's audit events."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from mirjax.provenance.code import is_library_path
from mirjax.provenance.digests import WEIGHT_FILES
from mirjax_kernels.files import cache_home

_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share")
_CODE = (".py", ".pyc", ".so")
_watching: list["OpenedFiles"] = []


class OpenedFiles:
    """The paths that any thread has opened while it was watching, as the code spelt them."""

    def __init__(self) -> None:
        self.read: set[str] = set()
        self.written: set[str] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _install_hook()
        _watching.append(self)
        try:
            yield
        finally:
            _watching.remove(self)

    def inputs(self) -> set[str]:
        """Those that were read, but for code, caches and the files of the system and of libraries."""
        paths = {path for path in self.read.copy() if _is_data(Path(path).absolute())}
        # A checkpoint's weights are read outside Python, which sees only its config.
        folders = [Path(path).parent for path in paths if Path(path).name == "config.json"]
        return paths | {str(file) for folder in folders for pattern in WEIGHT_FILES for file in folder.glob(pattern)}


@functools.cache
def _install_hook() -> None:
    """A hook cannot be removed, so there is one for the process."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _watching and not isinstance(arguments[0], int):
        path, writes = os.fsdecode(arguments[0]), arguments[2] & (os.O_WRONLY | os.O_RDWR)
        for opened in _watching.copy():
            (opened.written if writes else opened.read).add(path)


def _is_data(path: Path) -> bool:
    ignored = (*_SYSTEM, cache_home().parent, jax.config.values["jax_compilation_cache_dir"] or cache_home())
    if path.suffix in _CODE or is_library_path(path) or any(map(path.is_relative_to, ignored)):
        return False
    return not path.parent.name.endswith((".egg-info", ".dist-info")) and os.path.isfile(path)
