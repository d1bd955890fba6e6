"""Where mirjax keeps what it makes for this user's machine, and how it writes a file that others may be reading."""

import contextlib
import os
import uuid
from pathlib import Path


def cache_home() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "mirjax")


def write_whole(path: Path, contents: bytes) -> None:
    """The file has all of the new contents, or else all of the old, even after a kill or a loss of power."""
    # Processes on two hosts may have one id.
    draft = path.parent / f".{path.name}.{uuid.uuid4().hex[:12]}.partial"
    try:
        with draft.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
