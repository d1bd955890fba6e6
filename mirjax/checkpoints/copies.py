"""The files that `convert` copies: the settings that mirjax reads, and those that only other libraries do."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from mirjax.checkpoints.source import PICKLE, SINGLE, Source

_WITH_AUTO_MAP = (
    *("config.json", "tokenizer_config.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)
_CLASS = re.compile(r"(?P<module>\w+)\.\w+")
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(\w+)\s+import", re.MULTILINE)


def files_to_copy(source: Source) -> dict[str, Path]:
    """Each file's local path, by its name in the checkpoint."""
    return source.fetch_settings() | _module_files(source) | _code_files(source)


def _module_files(source: Source) -> dict[str, Path]:
    """All files in the sentence-transformers modules' folders, except a pickle that has safetensors beside it."""
    holder = source.holder_of("modules.json")
    names = {name for folder in source.module_folders() for name in holder.files_under(str(folder))}
    names -= {str(PurePosixPath(name).with_name(PICKLE)) for name in names if PurePosixPath(name).name == SINGLE}
    return {name: path for name in sorted(names) if (path := holder.fetch(name))}


def _code_files(source: Source) -> dict[str, Path]:
    """The Python files of the custom classes that the configs name, and the files that those import. None is run."""
    found: dict[str, Path] = {}
    pending = [f"{match['module']}.py" for match in map(_CLASS.fullmatch, _class_names(source)) if match]
    while pending:
        name = pending.pop()
        if name not in found and (path := source.fetch(name)):
            found[name] = path
            pending += [f"{module.decode()}.py" for module in _RELATIVE_IMPORT.findall(path.read_bytes())]
    return found


def _class_names(source: Source) -> Iterator[str]:
    for file in _WITH_AUTO_MAP:
        settings = source.read_json(file)
        for section in (settings, *settings.values()):
            if isinstance(section, dict):
                yield from _strings(section.get("auto_map"))
    for module in source.read_json("modules.json", kind=list):
        if isinstance(module, dict):
            yield from _strings(module.get("type"))


def _strings(value: Any) -> Iterator[str]:
    """Every string in a nested value. A tokenizer's `auto_map` has lists of classes, or is one."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from _strings(item)
