"""The tensors of a single or sharded safetensors checkpoint, read one at a time."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
import safetensors

from mirjax.checkpoints.catalogue import Catalogue, Entry
from mirjax.checkpoints.source import Source
from mirjax.errors import CheckpointError
from mirjax.models.decoder import stored_name

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_COMPARED_ROWS = 4096


class Stored(Catalogue):
    """Tensors in files, of which any box can be read alone. A format may have `recorded` their checksums."""

    recorded: Mapping[str, list[int]] = MappingProxyType({})

    def verify(self, checksums: Mapping[str, np.ndarray]) -> None:
        """Takes the checksums of tensors in the dtypes that they are stored in."""
        for name, found in checksums.items():
            if name in self.recorded and found.tolist() != self.recorded[name]:
                entry = self.entries[name]
                raise CheckpointError(f"{entry.name} in {entry.path} is damaged, as its checksum shows; copy it again")

    def read(self, name: str, box: tuple[slice, ...]) -> np.ndarray:
        """`box` has a start and a stop for each of the first axes."""
        entry = self.entries[name]
        if entry.part is None:
            return self._read(entry, box)
        expert, first = entry.part
        return self._read(entry, (expert, slice(first + box[0].start, first + box[0].stop), *box[1:]))

    @abc.abstractmethod
    def _read(self, entry: Entry, index: tuple[int | slice, ...]) -> np.ndarray: ...

    def _equal(self, first: str, second: str) -> bool:
        # A head of its own shows in the first strip. Only a copy is read to the end, since any row might differ.
        rows = self.entries[first].shape[0]
        strips = ((slice(row, min(row + _COMPARED_ROWS, rows)),) for row in range(0, rows, _COMPARED_ROWS))
        return all(np.array_equal(self.read(first, strip), self.read(second, strip)) for strip in strips)


class Tensors(Stored):
    """Reads every header at once, so that damage shows before any weight is loaded. An index decides alone.

    `rename` gives the name that the model knows a stored tensor by.
    """

    def __init__(self, source: Source, rename: Callable[[str], str] = stored_name) -> None:
        self.source, self.name, self.entries = source, source.name, {}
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
                    self.entries[rename(name)] = Entry(name, path, tuple(header.get_shape()), header.get_dtype())

    def _read(self, entry: Entry, index: tuple[int | slice, ...]) -> np.ndarray:
        if index == tuple(slice(0, size) for size in entry.shape):
            with _opened(entry.path) as shard:
                return shard.get_tensor(entry.name)
        # Without a memory map, safetensors reads the whole tensor for each slice.
        with _opened(entry.path, "mmap") as shard:
            return shard.get_slice(entry.name)[index]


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
def _opened(path: Path | str, backend: Literal["pread", "mmap"] = "pread") -> Iterator[Any]:
    try:
        # While it is open, a memory map keeps what was read resident beside the weights.
        with safetensors.safe_open(path, framework="numpy", backend=backend) as shard:
            yield shard
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is damaged or cut off ({error}); delete it and download it again") from error
