"""Writes a checkpoint's folder atomically, and never over a user's files."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from mirjax.checkpoints.adapter_config import ADAPTER_CONFIG
from mirjax.checkpoints.source import INDEX, MANIFEST
from mirjax.output_guard import output_folder
from mirjax.types.errors import InvalidArgumentError


def require_writable(output: str | os.PathLike[str]) -> None:
    """Raises unless the output is an empty folder that may be filled, or a new one that may be made."""
    folder = output_folder("output", output).resolve()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InvalidArgumentError(f"output cannot be {output}, since {nearest} is not a folder; give another path")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InvalidArgumentError(f"output cannot be {output}, since {nearest} is not writable; give another path")


@contextlib.contextmanager
def whole_or_nothing(folder: Path) -> Iterator[Path]:
    """Yields a hidden scratch folder, whose files become the output once they are all synced to disk.

    An existing output folder is filled and not replaced, since it may be a mount point or a working directory.
    """
    exists = folder.is_dir()
    scratch = (folder if exists else folder.parent) / f".{folder.name:.40}.{uuid.uuid4().hex[:8]}.partial"
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        raise InvalidArgumentError(f"output {folder} cannot be written ({error.strerror}); give another") from error
    try:
        yield scratch
        for path in filter(Path.is_file, scratch.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        if exists:
            _move_up(scratch)
        else:
            scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _move_up(scratch: Path) -> None:
    """Moves the files to the parent folder. The index of weights goes last, so nothing loads until all are there."""
    folder = scratch.parent
    if other := min(set(os.listdir(folder)) - {scratch.name}, default=None):
        raise InvalidArgumentError(f"{other} appeared in {folder} while it was written; give a new or empty folder")
    names = sorted(os.listdir(scratch), key=lambda name: name in (INDEX, MANIFEST, ADAPTER_CONFIG))
    try:
        for name in names:
            (scratch / name).rename(folder / name)
    except BaseException:
        for name in set(names) - set(os.listdir(scratch)):
            (folder / name).rename(scratch / name)
        raise
