"""Config files: Python files that define `get_config()`, as those of ml_collections do."""

import os
import runpy
from typing import Any

from mirjax.types.errors import InvalidArgumentError


def read_config_file(name: str) -> Any:
    """Runs a config file, and returns what its `get_config` gives. A name `FILE:TEXT` passes it the text."""
    path, _, argument = (name, "", "") if os.path.exists(name) else name.partition(":")
    if not os.path.isfile(path := os.path.expanduser(path)):
        raise InvalidArgumentError(f"there is no config file {path}; give a Python file such as configs/laptop.py")
    arguments = [argument] if argument else []
    try:
        names = runpy.run_path(path)
        settings = names["get_config"](*arguments) if "get_config" in names else None
    except Exception as error:  # The file is the user's program, and may raise anything.
        raise InvalidArgumentError(f"the config file {path} raised {type(error).__name__}: {error}") from error
    if settings is None:
        raise InvalidArgumentError(f"the config file {path} must define get_config(), and return the settings from it")
    return settings
