"""The files that a command reads, and checks of those that it is to write."""

import glob
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from absl import flags

from mirjax.output_guard import descriptors
from mirjax.types.errors import InvalidArgumentError

_INPUT_FLAGS = ("input", "config", "trace", "fit", "image", "json_schema", "grammar", "model", "config.speculation")


def input_files(values: flags.FlagValues) -> list[str | int]:
    """Stdin, the files that the flags name, and those in a model's folder."""
    files: list[str | int] = [*descriptors(sys.stdin)]
    for name in _INPUT_FLAGS:
        given = values[name].value if name in values else None
        for path in [given] if isinstance(given, str) else given or []:
            # A config file's name may be followed by `:TEXT`.
            files += [path, path.partition(":")[0]]
            if name in ("model", "config.speculation"):
                folder = glob.escape(os.path.expanduser(path))
                for pattern in ("*config.json", "token*", "*.jinja", "*.safetensors*"):
                    files += glob.glob(os.path.join(folder, pattern))
    return files


def require_writable(files: Mapping[str, Path]) -> None:
    """Finds, before a long run, two flags that name one file and a file whose folder is missing."""
    taken: dict[Path, str] = {}
    for flag, file in files.items():
        if not file.parent.is_dir():
            raise InvalidArgumentError(f"cannot write {file}: there is no folder {file.parent}; check the path")
        if (first := taken.setdefault(file.resolve(), flag)) != flag:
            raise InvalidArgumentError(f"{first} and {flag} both name {file}; give each a file of its own")
