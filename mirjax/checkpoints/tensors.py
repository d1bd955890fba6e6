"""The tensors of a single or sharded safetensors checkpoint, read one at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import safetensors

from mirjax.checkpoints.source import Source
from mirjax.errors import CheckpointError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F32", "BF16", "F16", "F64")


class Entry(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


class Tensors:
    """Reads every header at once, so that damage shows before any weight is loaded. An index decides alone."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.entries: dict[str, Entry] = {}
        for file, names in _shards(source).items():
            if (path := source.fetch(file)) is None:
                fix = "download it again" + ("" if names else ", or convert weights in another format to safetensors")
                raise CheckpointError(f"{source.name} lacks its weights file {file}; {fix}")
            with _opened(path) as shard:
                present = set(shard.keys())
                for name in present if names is None else names:
                    if name not in present:
                        raise CheckpointError(f"{_INDEX} puts {name} in {path}, which lacks it; download both again")
                    header = shard.get_slice(name)
                    self.entries[name] = Entry(path, tuple(header.get_shape()), header.get_dtype())

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if (entry := self.entries.get(name)) is None:
            raise CheckpointError(
                f"{self.source.name} lacks the tensor {name}; check that config.json belongs to these weights"
            )
        if entry.shape != shape:
            raise CheckpointError(
                f"the tensor {name} in {entry.path} has shape {entry.shape}, but config.json implies {shape}; "
                "check that they belong together"
            )
        if entry.dtype not in _FLOATS:
            raise CheckpointError(
                f"the tensor {name} is {entry.dtype}, which is not supported; use weights in {', '.join(_FLOATS)}"
            )

    def has_own_head(self) -> bool:
        """Whether a head is stored that differs from the embedding, which then counts even if the config ties it."""
        head, embedding = "lm_head.weight", "model.embed_tokens.weight"
        return self.entries.keys() >= {head, embedding} and not np.array_equal(self.read(head), self.read(embedding))

    def read(self, name: str) -> np.ndarray:
        with _opened(self.entries[name].path) as shard:
            return shard.get_tensor(name)


def _shards(source: Source) -> dict[str, list[str] | None]:
    """Each file, and the tensors to take from it; None is all."""
    if source.fetch(_INDEX) is None:
        return {_SINGLE: None}
    files = source.read_json(_INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise CheckpointError(f"{_INDEX} of {source.name} has no weight_map of names to files; download it again")
    shards: dict[str, Any] = {}
    for name, file in files.items():
        if PurePath(file).is_absolute() or ".." in PurePath(file).parts:
            raise CheckpointError(f"{_INDEX} of {source.name} names {file}, outside the checkpoint; repair it")
        shards.setdefault(file, []).append(name)
    return shards


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        # A memory map would keep the whole file resident beside the weights.
        with safetensors.safe_open(path, framework="numpy", backend="pread") as shard:
            yield shard
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is damaged or cut off ({error}); delete it and download it again") from error
