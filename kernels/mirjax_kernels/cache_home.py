"""Where mirjax keeps what it makes for this user's machine."""

import os
from pathlib import Path


def cache_home() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "mirjax")
