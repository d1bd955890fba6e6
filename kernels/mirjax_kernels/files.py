"""The location of mirjax's cache folder, and atomic file writes."""

import contextlib
import os
import uuid
from pathlib import Path


def cache_home() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "mirjax")


def write_whole(path: Path, contents: bytes) -> None:
    """Writes atomically: the file has all of the new contents or all of the old, even after a kill or a power loss."""
    # The name is random, since processes on two hosts may have the same process id.
    partial = path.parent / f".{path.name}.{uuid.uuid4().hex[:12]}.partial"
    try:
        with partial.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
