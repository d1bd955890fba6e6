"""Python files whose `get_config()` gives settings."""

import os
import runpy
from typing import Any

from mirjax.types.errors import InvalidArgumentError


def read_config_file(name: str) -> Any:
    """As in ml_collections, `FILE:TEXT` passes the text to `get_config`."""
    path, _, argument = (name, "", "") if os.path.exists(name) else name.partition(":")
    if not os.path.isfile(path := os.path.expanduser(path)):
        raise InvalidArgumentError(f"there is no config file {path}; give a Python file such as configs/laptop.py")
    try:
        names = runpy.run_path(path)
        settings = names["get_config"](*[argument] * bool(argument)) if "get_config" in names else None
    except Exception as error:  # The file is the user's own program.
        raise InvalidArgumentError(f"the config file {path} raised {type(error).__name__}: {error}") from error
    if settings is None:
        raise InvalidArgumentError(f"the config file {path} must define get_config(), and return the settings from it")
    return settings
