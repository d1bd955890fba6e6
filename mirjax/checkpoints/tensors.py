"""The tensors of a single or sharded safetensors checkpoint, read one at a time."""

import abc
import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from types import MappingProxyType
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import safetensors

from mirjax.checkpoints.catalogue import EMBEDDING, FLOATS, HEAD, Catalogue, Entry
from mirjax.checkpoints.files import weight_files
from mirjax.checkpoints.hub import Header
from mirjax.checkpoints.matrices import Index, Scales
from mirjax.checkpoints.names import Rename, model_name
from mirjax.checkpoints.source import Source
from mirjax.models import Decoder, Model
from mirjax.types.errors import CheckpointError

Box = tuple[slice, ...]
_COMPARED_ROWS = 4096
_PARALLEL_REQUESTS = 8
_DTYPES = FLOATS | {"F8_E4M3": jnp.float8_e4m3fn, "F8_E8M0": np.uint8, "U8": np.uint8, "I8": np.int8, "I32": np.int32}


class Stored(Catalogue):
    """Tensors in files, of which any slice (a `Box`) can be read alone. `recorded` has any stored checksums.

    `checkpoints` are those whose weights `download` fetches whole.
    """

    recorded: Mapping[str, list[int]] = MappingProxyType({})
    checkpoints: tuple[Source, ...] = ()

    def __init__(self, name: str) -> None:
        self.name, self.entries = name, {}
        self._copies: list[tuple[Entry, Entry]] = []

    def add(self, name: str, entry: Entry) -> None:
        """Lists a tensor. If another stored name already stands for it, `check` requires the two to be equal."""
        if (first := self.entries.setdefault(name, entry)) is not entry:
            self._copies.append((first, entry))

    def tie_head(self) -> None:
        """For a checkpoint that ties its head to its embedding: whichever of the two is stored stands for both."""
        if (stored := self.entries.get(EMBEDDING, self.entries.get(HEAD))) is not None:
            self.entries = {EMBEDDING: stored, HEAD: stored} | self.entries

    def check(self, model: Model) -> None:
        super().check(model)
        self.download()
        self.require_equal_copies()
        for checkpoint in self.checkpoints:
            checkpoint.advance_ref()

    def require_equal_copies(self) -> None:
        for first, second in self._copies:
            if first.shape != second.shape or not all(
                np.array_equal(self.read_entry(first, strip), self.read_entry(second, strip))
                for strip in strips(first.shape)
            ):
                raise CheckpointError(
                    f"{first.name} and {second.name} in {self.name} are one tensor of the model, but differ; "
                    "save the checkpoint with one of them"
                )
        self._copies = []

    def verify(self, checksums: Mapping[str, np.ndarray]) -> None:
        """Compares checksums, taken in the stored dtypes, with the recorded ones."""
        for name, found in checksums.items():
            if name in self.recorded and found.tolist() != self.recorded[name]:
                entry = self.entries[name]
                raise CheckpointError(f"{entry.name} in {entry.path} is damaged, as its checksum shows; copy it again")

    def read(self, name: str, box: Box) -> np.ndarray:
        """`box` has a start and a stop for each of the first axes."""
        return self.read_entry(self.entries[name], box)

    def read_dtype(self, name: str) -> np.dtype:
        """The dtype that `read` gives, which may be wider than the one that is stored."""
        return self.dtype(name) if self.entries[name].scheme is None else np.dtype(np.float32)

    def read_entry(self, entry: Entry, box: Box) -> np.ndarray:
        return self._read(entry, stored_index(entry, box))

    def stored_codes(self, entry: Entry, index: Index) -> np.ndarray:
        """A slice of the codes of an entry that has a scheme, as `Matrix.codes` gives it."""
        raise NotImplementedError

    def stored_scales(self, entry: Entry, stack: Index, outputs: np.ndarray, inputs: np.ndarray) -> Scales:
        """Its scales and zero points, as `Matrix.scales` gives them."""
        raise NotImplementedError

    def read_whole(self, name: str) -> np.ndarray:
        return self.read(name, tuple(slice(0, size) for size in self.entries[name].shape))

    @abc.abstractmethod
    def download(self) -> None:
        """Fetches the files that are still on the hub."""

    @abc.abstractmethod
    def _read(self, entry: Entry, index: tuple[int | slice, ...]) -> np.ndarray: ...

    def _equal(self, first: str, second: str) -> bool:
        if self._is_alias(first, second):
            return True
        # An untied head differs in the first strip. Only a copy is read to the end, since any row might differ.
        boxes = strips(self.entries[first].shape)
        return all(np.array_equal(self.read(first, box), self.read(second, box)) for box in boxes)

    def _is_alias(self, first: str, second: str) -> bool:
        return self.entries[first] is self.entries[second]


class Safetensors(Stored):
    """The tensors of some safetensors files, by their stored names. Headers are read at once, and values on demand.

    As in transformers, every tensor in a file counts, and a later file replaces an earlier one's tensor.
    """

    def __init__(self, source: Source, files: Sequence[str]) -> None:
        super().__init__(source.name)
        self.source, self._files = source, {source.folder / file: file for file in files}
        self._offsets: dict[str, dict[str, int]] = {}
        with futures.ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            headers = list(pool.map(self._header, files))
        for file, header in zip(files, headers, strict=True):
            for name, (shape, dtype) in header.items():
                self.entries[name] = Entry(name, source.folder / file, shape, dtype)

    @property
    def is_downloaded(self) -> bool:
        return all(path.is_file() for path in self._files)

    def download(self) -> None:
        for file in self._files.values():
            self.source.fetch(file)

    def read_bytes(self, entry: Entry, index: Index) -> np.ndarray:
        """Reads a slice without the safetensors library, which gives NumPy no FP8 and parses a header for each read."""
        file = self._files[self.source.folder / entry.path]
        if file not in self._offsets:
            self.source.fetch(file)
            with self._opened(file), open(entry.path, "rb") as stream:  # The library checks the header and the size.
                header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
                header.pop("__metadata__", None)
                self._offsets[file] = {name: stream.tell() + info["data_offsets"][0] for name, info in header.items()}
        mapped = np.memmap(entry.path, _DTYPES[entry.dtype], "r", self._offsets[file][entry.name], entry.shape or (1,))
        return np.array(mapped.reshape(entry.shape)[index])

    def _header(self, file: str) -> Header:
        if self.source.hub and not (self.source.folder / file).is_file():
            return self.source.hub.read_header(file)
        with self._opened(file) as shard:
            slices = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118
            return {name: (tuple(tensor.get_shape()), tensor.get_dtype()) for name, tensor in slices.items()}

    def _read(self, entry: Entry, index: tuple[int | slice, ...]) -> np.ndarray:
        file = self._files[self.source.folder / entry.path]
        self.source.fetch(file)
        if index == tuple(slice(0, size) for size in entry.shape):
            with self._opened(file) as shard:
                return shard.get_tensor(entry.name)
        # Without a memory map, safetensors reads the whole tensor for each slice.
        with self._opened(file, "mmap") as shard:
            return shard.get_slice(entry.name)[index]

    @contextlib.contextmanager
    def _opened(self, file: str, backend: Literal["pread", "mmap"] = "pread") -> Iterator[Any]:
        path = self.source.folder / file
        try:
            # While it is open, a memory map keeps what was read resident beside the weights.
            with safetensors.safe_open(path, framework="numpy", backend=backend) as shard:
                yield shard
        except (safetensors.SafetensorError, OSError) as error:
            advice = self.source.repair_advice(file)
            raise CheckpointError(f"{path} is damaged or cut off ({error}); {advice}") from error


class Tensors(Safetensors):
    """A model's safetensors, without any adapter. `rename` is its family's `stored_name`."""

    def __init__(self, source: Source, rename: Rename = Decoder.stored_name) -> None:
        super().__init__(source, weight_files(source))
        stored, self.entries = self._listed(self.entries), {}
        for name in sorted(stored):
            self.add(model_name(name, rename), stored[name])

    def _listed(self, stored: Mapping[str, Entry]) -> Mapping[str, Entry]:
        """The tensors that the stored ones stand for."""
        return stored


def stored_index(entry: Entry, box: Box) -> Index:
    """Where a slice of an entry is in the stored tensor, which may hold all the experts."""
    if entry.part is None:
        return box
    expert, first = entry.part
    return expert, slice(first + box[0].start, first + box[0].stop), *box[1:]


def strips(shape: tuple[int, ...], rows: int = _COMPARED_ROWS) -> Iterator[Box]:
    """Slices of `rows` rows that together cover a tensor."""
    if not shape:
        yield ()
        return
    for row in range(0, shape[0], rows):
        yield (slice(row, min(row + rows, shape[0])),)
