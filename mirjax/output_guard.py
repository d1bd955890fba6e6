"""The checks that every output passes before anything is written, so that no file of the user's is lost."""

import os
import re
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

from mirjax.errors import InvalidArgumentError

# `Path` folds the two slashes of an address into one.
_ADDRESS = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def local_path(name: str, path: object) -> Path:
    """The absolute path. `name` is the argument or flag that gave it."""
    text = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise InvalidArgumentError(f"{name} must be a path on this machine, but is {path!r:.80}")
    if _ADDRESS.match(text):
        raise InvalidArgumentError(
            f"{name} must be a path on this machine, but is the address {text:.80}; mount it, or copy to it afterwards"
        )
    return Path(text).expanduser().absolute()


def output_file(
    name: str,
    path: object,
    *,
    replaces: Callable[[Path], bool],
    inputs: Iterable[str | os.PathLike[str] | int] = (),
    advice: str = "remove it, or name another",
) -> Path:
    """The path of a file that may be written.

    Args:
        replaces: Says whether a file that is there, and is not empty, may be written over.
        inputs: Paths or descriptors that the same command reads. The output is never one of those.
        advice: Ends the refusal of a file that `replaces` does not accept.
    """
    file = local_path(name, path)
    if (found := _stat(file)) is None:
        return file
    if stat.S_ISDIR(found.st_mode):
        raise InvalidArgumentError(f"{name} must be a file, but {path} is a folder; name a file in it")
    if not stat.S_ISREG(found.st_mode):
        return file  # A pipe or a terminal holds nothing to lose.
    if any(source is not None and os.path.samestat(source, found) for source in map(_stat, inputs)):
        raise InvalidArgumentError(f"{name} is {path}, which is also an input; name another file")
    if found.st_size and not replaces(file):
        raise InvalidArgumentError(f"{path} exists; {advice}")
    return file


def output_folder(name: str, path: object, *, reuses: Callable[[Path], bool] = lambda folder: False) -> Path:
    """The path of a folder that may be filled: a new one, an empty one, or one that `reuses` knows as its own."""
    folder = local_path(name, path)
    if (found := _stat(folder)) is None:
        return folder
    if not stat.S_ISDIR(found.st_mode):
        raise InvalidArgumentError(f"{name} must be a folder, but {path} is a file; give a new or empty folder")
    if (held := min(os.listdir(folder), default=None)) and not reuses(folder):
        raise InvalidArgumentError(f"{path} exists and holds {held}; give a new or empty folder")
    return folder


def _stat(path: str | os.PathLike[str] | int) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None
