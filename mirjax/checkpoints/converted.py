"""The folder that `convert` writes: orbax checkpoints of a bounded size, and a manifest that lists their tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from mirjax.checkpoints.catalogue import Entry
from mirjax.checkpoints.source import Source
from mirjax.checkpoints.tensors import Stored
from mirjax.errors import CheckpointError
from mirjax.values import is_integer

MANIFEST, SHARDS, VERSION = "mirjax_weights.json", "orbax", 1
_FIX = "copy the folder again, or convert the model again"


def is_converted(source: Source) -> bool:
    """Or a part of such a folder. Where there are safetensors, those count."""
    if source.fetch("model.safetensors.index.json") or source.fetch("model.safetensors"):
        return False
    return (source.folder / SHARDS).is_dir() or source.fetch(MANIFEST) is not None


class Converted(Stored):
    """A file that is missing or has another size shows at once, and a changed value when the weights are loaded.

    Boxes are read with tensorstore, which orbax stores arrays in, since orbax itself reads only even shards.
    """

    def __init__(self, source: Source, rename: Callable[[str], str]) -> None:
        if source.fetch(MANIFEST) is None:
            raise CheckpointError(f"{source.name} has {SHARDS}/ but no {MANIFEST}, so it is incomplete; {_FIX}")
        self.name, self.entries, recorded, manifest = source.name, {}, {}, source.read_json(MANIFEST)
        if is_integer(version := manifest.get("version")) and version > VERSION:
            raise CheckpointError(
                f"{source.name} has version {version} of the format, but this mirjax reads up to {VERSION}; upgrade it"
            )
        try:
            if version != VERSION:
                raise KeyError("version")
            files = {_inside(file): size for file, size in manifest["files"].items()}
            for name, own in manifest["tensors"].items():
                path = source.folder / _inside(own["shard"])
                self.entries[rename(name)] = Entry(name, path, tuple(own["shape"]), str(own["dtype"]))
                recorded[rename(name)] = list(own["checksum"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{MANIFEST} of {source.name} is damaged ({error!r}); {_FIX}") from error
        for file, size in files.items():
            if (found := source.fetch(file)) is None:
                raise CheckpointError(f"{source.name} lacks its file {file}; {_FIX}")
            if size is not None and found.stat().st_size != size:
                raise CheckpointError(f"{found} has {found.stat().st_size} bytes, but was written with {size}; {_FIX}")
        self.recorded, self._store = recorded, functools.cache(_store)

    def _read(self, entry: Entry, index: tuple[int | slice, ...]) -> np.ndarray:
        import tensorstore

        with _reading(entry):
            own = self._store(entry.path) / f"{entry.name}/"
            spec = {"driver": "zarr3", "fill_missing_data_reads": False}
            array = tensorstore.open(spec, kvstore=own, read=True, shape=entry.shape).result()
            return array[index].read().result()


def _store(shard: Path) -> Any:
    import tensorstore

    base = {"driver": "file", "path": f"{shard.absolute()}/"}
    return tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()


def _inside(file: str) -> str:
    if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
        raise ValueError(f"{file} is outside the checkpoint")
    return file


@contextlib.contextmanager
def _reading(entry: Entry) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError) as error:
        cause = str(error).partition(" [")[0]
        raise CheckpointError(f"{entry.name} in {entry.path} is damaged ({cause}); {_FIX}") from error
