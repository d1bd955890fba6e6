"""The folder that `convert` writes: orbax checkpoints of a bounded size, and a manifest that lists their tensors."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mirjax.checkpoints.catalogue import Entry
from mirjax.checkpoints.names import Rename, model_name
from mirjax.checkpoints.source import MANIFEST, Source, is_inside
from mirjax.checkpoints.tensors import Stored
from mirjax.types.errors import CheckpointError
from mirjax.types.values import is_integer

SHARDS, VERSION = "orbax", 1
_FIX = "copy the folder again, or convert the model again"


def refuse_incomplete(source: Source) -> None:
    """Raises for a folder with converted shards and no manifest."""
    if (source.folder / SHARDS).is_dir() and not source.has(MANIFEST):
        raise CheckpointError(f"{source.name} has {SHARDS}/ but no {MANIFEST}, so it is incomplete; {_FIX}")


class Converted(Stored):
    """Reads a converted folder. A missing or resized file is reported at once, and a changed value when it is loaded.

    Slices are read with tensorstore, orbax's storage layer, since orbax itself reads only even shards.
    """

    def __init__(self, source: Source, rename: Rename) -> None:
        super().__init__(source.name)
        recorded, manifest = {}, source.read_json(MANIFEST, required=True)
        if is_integer(version := manifest.get("version")) and version > VERSION:
            raise CheckpointError(
                f"{source.name} has version {version} of the format, but this mirjax reads up to {VERSION}; upgrade it"
            )
        try:
            if version != VERSION:
                raise KeyError("version")
            files = {_inside(file): size for file, size in manifest["files"].items()}
            for name, record in manifest["tensors"].items():
                path = source.folder / _inside(record["shard"])
                self.entries[model_name(name, rename)] = Entry(name, path, tuple(record["shape"]), str(record["dtype"]))
                recorded[model_name(name, rename)] = list(record["checksum"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{MANIFEST} of {source.name} is damaged ({error!r}); {_FIX}") from error
        self.recorded, self._store = recorded, functools.cache(_store)
        self._source, self._unchecked = source, files
        if source.hub is None:
            self.download()

    @property
    def is_downloaded(self) -> bool:
        return not self._unchecked

    def download(self) -> None:
        for file, size in self._unchecked.items():
            if (found := self._source.fetch(file)) is None:
                raise CheckpointError(f"{self.name} lacks its file {file}; {_FIX}")
            if size is not None and found.stat().st_size != size:
                raise CheckpointError(f"{found} has {found.stat().st_size} bytes, but was written with {size}; {_FIX}")
        self._unchecked = {}

    def _read(self, entry: Entry, index: tuple[int | slice, ...]) -> np.ndarray:
        import tensorstore

        self.download()
        with _reading(entry):
            kvstore = self._store(entry.path) / f"{entry.name}/"
            spec = {"driver": "zarr3", "fill_missing_data_reads": False}
            array = tensorstore.open(spec, kvstore=kvstore, read=True, shape=entry.shape).result()
            return array[index].read().result()


def _store(shard: Path) -> Any:
    import tensorstore

    base = {"driver": "file", "path": f"{shard.absolute()}/"}
    return tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()


def _inside(file: str) -> str:
    if not is_inside(file):
        raise ValueError(f"{file} is outside the checkpoint")
    return file


@contextlib.contextmanager
def _reading(entry: Entry) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError) as error:
        cause = str(error).partition(" [")[0]
        raise CheckpointError(f"{entry.name} in {entry.path} is damaged ({cause}); {_FIX}") from error
