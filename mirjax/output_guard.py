"""Checks output paths before anything is written, so that no file of the user's is overwritten by mistake."""

import os
import re
import stat
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from mirjax.types.errors import InvalidArgumentError

# Matches a URL by one slash, since `Path` collapses the two.
_ADDRESS = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def local_path(name: str, path: object) -> Path:
    """Returns the absolute path, and rejects URLs. `name` is the argument or flag, for error messages."""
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
    """Checks that a file is safe to write, and returns its path.

    Args:
        replaces: Returns whether an existing, non-empty file may be overwritten.
        inputs: Paths or descriptors that the same command reads. The output is never one of those.
        advice: The end of the error message for a file that `replaces` rejects.
    """
    file = local_path(name, path)
    if (found := _stat(file)) is None:
        return file
    if stat.S_ISDIR(found.st_mode):
        raise InvalidArgumentError(f"{name} must be a file, but {path} is a folder; name a file in it")
    if not stat.S_ISREG(found.st_mode):
        return file  # A pipe or a terminal holds nothing to lose.
    if _is_input(found, inputs):
        raise InvalidArgumentError(f"{name} is the input {path}, which would be lost; name another file")
    if found.st_size and not replaces(file):
        raise InvalidArgumentError(f"{path} exists; {advice}")
    return file


def require_stdout_apart(inputs: Iterable[str | os.PathLike[str] | int]) -> None:
    """Raises if stdout is redirected to a file that the command reads, as with `>> FILE`."""
    for found in map(_stat, descriptors(sys.stdout)):
        if found is not None and stat.S_ISREG(found.st_mode) and _is_input(found, inputs):
            raise InvalidArgumentError("stdout is a file that is also an input of this command; redirect it to another")


def descriptors(stream: IO[Any]) -> list[int]:
    """A list with the stream's file descriptor, or an empty list for an in-memory stream."""
    try:
        return [stream.fileno()]
    except (AttributeError, OSError, ValueError):
        return []


def starts_with(pattern: bytes) -> Callable[[Path], bool]:
    """A `replaces` check that recognises mirjax's earlier output by matching a regex against its first 4 KiB."""

    def matches(file: Path) -> bool:
        with file.open("rb") as opened:
            return re.match(pattern, opened.read(4096), re.DOTALL) is not None

    return matches


def write_file(file: Path, contents: bytes) -> None:
    """Writes to a path that `output_file` returned."""
    try:
        file.write_bytes(contents)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {file}: {error.strerror}; check the path") from None


def output_folder(name: str, path: object, *, reuses: Callable[[Path], bool] = lambda folder: False) -> Path:
    """Checks that a folder is new, empty, or accepted by `reuses`, and returns its path."""
    folder = local_path(name, path)
    if (found := _stat(folder)) is None:
        return folder
    if not stat.S_ISDIR(found.st_mode):
        raise InvalidArgumentError(f"{name} must be a folder, but {path} is a file; give a new or empty folder")
    if (entry := min(os.listdir(folder), default=None)) and not reuses(folder):
        raise InvalidArgumentError(f"{path} exists and holds {entry}; give a new or empty folder")
    return folder


def _is_input(output: os.stat_result, inputs: Iterable[str | os.PathLike[str] | int]) -> bool:
    return any(source is not None and os.path.samestat(source, output) for source in map(_stat, inputs))


def _stat(path: str | os.PathLike[str] | int) -> os.stat_result | None:
    try:
        return os.stat(path if isinstance(path, int) else os.path.expanduser(path))
    except (OSError, ValueError):
        return None
