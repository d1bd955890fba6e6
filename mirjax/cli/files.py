"""A command's input and output: stdin, JSON Lines on stdout, and the files that it reads and writes."""

import glob
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from absl import flags
from huggingface_hub import constants as hub_constants

from mirjax.cli.lora_flags import read_loras
from mirjax.formats import json_lines
from mirjax.formats.lines import decode
from mirjax.output_guard import descriptors
from mirjax.types.errors import InvalidArgumentError

_INPUT_FLAGS = ("input", "config", "trace", "fit", "image", "json_schema", "grammar", "model", "config.speculation")
_MODEL_FILES = ("*config.json", "token*", "*.jinja", "*.safetensors*", "adapter_model.*")


def stdin_text() -> str:
    """Reads all of stdin. A byte that cannot be decoded is kept, and the engine refuses that text as invalid."""
    return "".join(decode([sys.stdin.buffer.read()]))


def stdin_lines(flag: str) -> list[str]:
    """Reads the lines of stdin. Blank lines count, so that results keep their line numbers."""
    text = "" if sys.stdin.isatty() else stdin_text()
    if not text:
        raise InvalidArgumentError(f"there is no text; give {flag}=TEXT, or pipe in a line for each")
    return [line.removesuffix("\r") for line in text.removesuffix("\n").split("\n")]


def text_or_file(name: str, value: str) -> str:
    """The text of a flag that may name a file. Every schema and template has a brace, and every grammar a colon."""
    if not os.path.isfile(value) and ("{" in value or ":" in value):
        return value
    try:
        return Path(value).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"--{name} takes its text or a file, which cannot be read: {error}") from error


def json_line(**fields: Any) -> str:
    """One line of JSON. It is ASCII, which stdout accepts under any locale."""
    return json_lines.json_line(fields, only_ascii=True)


def input_files(values: flags.FlagValues) -> list[str | int]:
    """What a command reads, and so must not overwrite: stdin, files that flags name, and models and adapters."""
    files: list[str | int] = [*descriptors(sys.stdin)]
    for name in _INPUT_FLAGS:
        given = values[name].value if name in values else None
        for path in [given] if isinstance(given, str) else given or []:
            # A config file's name may be followed by `:TEXT`.
            files += [path, path.partition(":")[0]]
            if name in ("model", "config.speculation"):
                files += _model_files(path)
    for location in read_loras(values).locations.values():
        files += _model_files(location)
    return files


def _model_files(location: str) -> list[str]:
    """The files of a model or an adapter, in its folder or in the hub's cache."""
    cached = os.path.join(hub_constants.HF_HUB_CACHE, f"models--{location.replace('/', '--')}", "snapshots")
    folders = glob.escape(os.path.expanduser(location)), os.path.join(glob.escape(cached), "*")
    patterns = (os.path.join(folder, pattern) for folder in folders for pattern in _MODEL_FILES)
    return [file for pattern in patterns for file in glob.glob(pattern)]


def require_writable(files: Mapping[str, Path]) -> None:
    """Raises if two flags name one output, or if an output's folder is missing. Call it before a long run."""
    taken: dict[Path, str] = {}
    for flag, file in files.items():
        if not file.parent.is_dir():
            raise InvalidArgumentError(f"cannot write {file}: there is no folder {file.parent}; check the path")
        if (first := taken.setdefault(file.resolve(), flag)) != flag:
            raise InvalidArgumentError(f"{first} and {flag} both name {file}; give each a file of its own")
