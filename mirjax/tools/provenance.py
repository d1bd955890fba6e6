"""What a stored result depended on, so that a sweep or `--resume` reuses it only while that is unchanged.

Files, checkpoints and engines are hashed by their contents, so a copy has the digest of its original.
"""

import contextlib
import functools
import hashlib
import json
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from mirjax.checkpoints import Source
from mirjax.checkpoints.adapter_config import ADAPTER_CONFIG
from mirjax.checkpoints.fingerprint import FINGERPRINT_BYTES, TENSOR_BYTES
from mirjax.checkpoints.source import MANIFEST
from mirjax.config import CONFIG_FIELDS, Trait, fields_with
from mirjax.fingerprint import describe, digest, opaque_contents
from mirjax.llm import LLM
from mirjax.types.errors import MirjaxError

# The manifest of converted weights has their checksums, and so stands for them.
WEIGHT_FILES = ("*.safetensors", "*.index.json", "pytorch_model*.bin", "adapter_*", MANIFEST)
MODEL_CONFIGS = ("config.json", ADAPTER_CONFIG)
# Native code reads these, without Python's `open`.
_NATIVE_SUFFIXES = (".safetensors", ".parquet", ".arrow", ".feather", ".h5", ".hdf5", ".tfrecord", ".array_record")
# Keys of a JSON file that only record who saved it.
_NOTES = ("transformers_version", "_name_or_path", "name_or_path", "__version__")
_MOST_PARSED_BYTES = 1 << 20
# Timestamps are coarse: a file this young may change again and keep them, so its digest is not cached.
_SETTLED_NS = 3 * 10**9


class Dependencies(NamedTuple):
    """The `settings` of a result as strict JSON, and a digest for each of its `inputs` that exists."""

    settings: Any
    inputs: dict[str, str]


def dependencies(settings: Any, inputs: Mapping[str, Any]) -> Dependencies:
    """Describes everything that a run of a sweep, or a row of a batch, depends on.

    Args:
        settings: Any value. Code in it is fingerprinted with the helpers, globals and flags that it reads.
        inputs: By name, each an `LLM`, a checkpoint's `Source` or a file's path.
    """
    digests = {name: _input_digest(given) for name, given in inputs.items()}
    return Dependencies(describe(settings), {name: found for name, found in digests.items() if found})


def file_digest(path: Any) -> str | None:
    """The digest of a file's bytes, or None if `path` names no file that can be read."""
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(path := os.path.expanduser(path)):
        return None
    try:
        found = os.stat(path)
        read = _read_digest if time.time_ns() - found.st_ctime_ns > _SETTLED_NS else _read_digest.__wrapped__
        return read(os.path.abspath(path), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    except OSError:
        return None


def path_digest(path: str, is_output: Callable[[str], bool]) -> str | None:
    """The digest of a file or a folder, or None if it is absent.

    A folder's covers the checkpoint and the natively read files in it. With a final slash, it covers the folder's
    listing instead, without the files for which `is_output` is true.
    """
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
    """The files that native code reads, such as Parquet, in the folder and in partitions such as `year=2024`."""
    files = []
    for path in sorted(folder.glob("*")):
        if "=" in path.name and path.is_dir():
            files += native_files(path)
        elif path.suffix in _NATIVE_SUFFIXES:
            files.append(path)
    return files


def checkpoint_digest(source: Source) -> str:
    """The digest of a checkpoint's weights and configs, and of an adapter's base. On the hub, the commit is enough."""
    base = None if source.base is None else checkpoint_digest(source.base)
    if source.commit is not None:
        return digest([source.commit, base])
    files = sorted({path for pattern in WEIGHT_FILES for path in source.folder.glob(pattern)})
    with ThreadPoolExecutor(8) as pool:
        weights = [[path.name, found] for path, found in zip(files, pool.map(file_digest, files), strict=True)]
    return digest([weights, _settings_digests(source), base])


def engine_digest(llm: LLM) -> str:
    """The digest of an engine's current weights in their dtype, its adapters, and its checkpoints' settings."""
    checkpoints, fingerprint = llm._shell.parts.checkpoints, llm._shell.core.replicas.fingerprint
    # Skip the second half of each model's fingerprint. It hashes the parsed config, to which a release may add fields.
    end = len(checkpoints) * FINGERPRINT_BYTES
    tensors = [fingerprint[start:][:TENSOR_BYTES].hex() for start in range(0, end, FINGERPRINT_BYTES)]
    parts: list[Any] = [tensors, fingerprint[end:].hex(), [_settings_digests(model.source) for model in checkpoints]]
    if loras := llm.loras:
        parts.append(loras)
    return digest(parts)


def classifier_digests(llm: LLM) -> list[str]:
    """The digest of the engine's classifier head, if it has one. `engine_digest` leaves that out."""
    classifier = llm._core.runner.parts[0].weights.classifier
    return [classifier.digest] if classifier else []


@opaque_contents.register
def _engine_contents(llm: LLM, describe: Callable[[Any], Any]) -> list[Any]:
    """An engine that a user's code reads counts by its weights and config, and not by its requests or its KV cache."""
    fields = llm.config.to_dict()
    for name in fields_with(Trait.ADDED):
        if fields[name] == CONFIG_FIELDS[name].default:
            del fields[name]
    return [engine_digest(llm), {name: describe(value) for name, value in fields.items()}, *classifier_digests(llm)]


def _input_digest(given: Any) -> str | None:
    if isinstance(given, LLM):
        return engine_digest(given)
    return checkpoint_digest(given) if isinstance(given, Source) else file_digest(given)


def _settings_digests(source: Source) -> dict[str, str | None]:
    return {name: _settings_digest(path) for name, path in source.fetch_settings().items()}


def _settings_digest(path: Path) -> str | None:
    """A JSON file is hashed by its parsed values, so that saving it again changes nothing."""
    if path.suffix == ".json" and path.stat().st_size <= _MOST_PARSED_BYTES:
        with contextlib.suppress(ValueError, RecursionError):
            values = json.loads(path.read_bytes())
            if isinstance(values, dict):
                return digest({key: value for key, value in values.items() if key not in _NOTES})
    return file_digest(path)


@functools.lru_cache(maxsize=4096)
def _read_digest(path: str, *identity: int) -> str:
    """`identity` only keys the cache: it has the file's inode, size and timestamps."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
