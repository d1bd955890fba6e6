"""Digests of files, checkpoints and engines. A copy has the digest of its original."""

import contextlib
import functools
import hashlib
import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mirjax.checkpoints import Source
from mirjax.checkpoints.adapter_config import ADAPTER_CONFIG
from mirjax.checkpoints.fingerprint import FINGERPRINT_BYTES, TENSOR_BYTES
from mirjax.checkpoints.source import MANIFEST
from mirjax.llm import LLM
from mirjax.types.errors import MirjaxError

# The manifest of converted weights has their checksums, and so stands for them.
WEIGHT_FILES = ("*.safetensors", "*.index.json", "pytorch_model*.bin", "adapter_*", MANIFEST)
MODEL_CONFIGS = ("config.json", ADAPTER_CONFIG)
# Libraries read these without Python's `open`.
_NATIVE_SUFFIXES = (".safetensors", ".parquet", ".arrow", ".feather", ".h5", ".hdf5", ".tfrecord", ".array_record")
# Keys that only say who saved a file.
_NOTES = ("transformers_version", "_name_or_path", "name_or_path", "__version__")
_MOST_PARSED_BYTES = 1 << 20
# A file's times are coarse, so one that has just changed may change again and keep them.
_SETTLED_NS = 3 * 10**9


def digest(described: Any) -> str:
    return bytes_digest(json.dumps(described, sort_keys=True, allow_nan=False).encode())


def bytes_digest(contents: Any) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]


def file_digest(path: Any) -> str | None:
    """Of a file's bytes, or None if `path` names no file that can be read."""
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(path := os.path.expanduser(path)):
        return None
    try:
        found = os.stat(path)
        read = _read_digest if time.time_ns() - found.st_ctime_ns > _SETTLED_NS else _read_digest.__wrapped__
        return read(os.path.abspath(path), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    except OSError:
        return None


def path_digest(path: str, is_output: Callable[[str], bool]) -> str | None:
    """Of a file; of a folder's model and native files; or, after a final slash, of its names. None if it is absent."""
    if not os.path.isdir(path):
        return file_digest(path)
    if path.endswith(os.sep):
        return digest([file.name for file in sorted(Path(path).glob("*")) if not is_output(str(file))])
    files, model = [[str(file), file_digest(file)] for file in native_files(Path(path))], None
    if any(os.path.isfile(os.path.join(path, name)) for name in MODEL_CONFIGS):
        with contextlib.suppress(MirjaxError):  # Not every config.json is a model's.
            model = checkpoint_digest(Source(path, Path(path)))
    return digest([files, model])


def native_files(folder: Path) -> list[Path]:
    """Those in the folder and in its partitions, such as `year=2024`, that native code reads."""
    files = []
    for path in sorted(folder.glob("*")):
        if "=" in path.name and path.is_dir():
            files += native_files(path)
        elif path.suffix in _NATIVE_SUFFIXES:
            files.append(path)
    return files


def checkpoint_digest(source: Source) -> str:
    """Of its weights and settings, and of an adapter's base. A commit on the hub stands for all its files."""
    base = None if source.base is None else checkpoint_digest(source.base)
    if source.commit is not None:
        return digest([source.commit, base])
    files = sorted({path for pattern in WEIGHT_FILES for path in source.folder.glob(pattern)})
    with ThreadPoolExecutor(8) as pool:
        weights = [[path.name, found] for path, found in zip(files, pool.map(file_digest, files), strict=True)]
    return digest([weights, _settings_digests(source), base])


def engine_digest(llm: LLM) -> str:
    """Of the weights that it holds now, in their dtype, and of its checkpoints' settings and tokenizers."""
    checkpoints, fingerprint = llm._shell.parts.checkpoints, llm._shell.core.replicas.fingerprint
    # The second half of a model's fingerprint is of mirjax's own reading of config.json, which a release may extend.
    end = len(checkpoints) * FINGERPRINT_BYTES
    tensors = [fingerprint[start:][:TENSOR_BYTES].hex() for start in range(0, end, FINGERPRINT_BYTES)]
    return digest([tensors, fingerprint[end:].hex(), [_settings_digests(model.source) for model in checkpoints]])


def _settings_digests(source: Source) -> dict[str, str | None]:
    return {name: _settings_digest(path) for name, path in source.fetch_settings().items()}


def _settings_digest(path: Path) -> str | None:
    """A JSON file goes by its values, so that saving it again changes nothing."""
    if path.suffix == ".json" and path.stat().st_size <= _MOST_PARSED_BYTES:
        with contextlib.suppress(ValueError, RecursionError):
            values = json.loads(path.read_bytes())
            if isinstance(values, dict):
                return digest({key: value for key, value in values.items() if key not in _NOTES})
    return file_digest(path)


@functools.lru_cache(maxsize=4096)
def _read_digest(path: str, *identity: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
