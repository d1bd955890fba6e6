"""The tensors of a single or sharded safetensors checkpoint, read one at a time."""

import contextlib
from collections.abc import Callable, Container, Iterator
from pathlib import Path, PurePath
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from mirjax.checkpoints.source import Source
from mirjax.errors import CheckpointError
from mirjax.models.decoder import stored_name

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = {"F32": np.float32, "BF16": jnp.bfloat16, "F16": np.float16, "F64": np.float64}
_COMPARED_ROWS = 4096
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Entry(NamedTuple):
    """A stored tensor, or the `part` of one: an expert's matrix, from a row on."""

    name: str
    path: Path
    shape: tuple[int, ...]
    dtype: str
    part: tuple[int, int] | None = None


class Tensors:
    """Reads every header at once, so that damage shows before any weight is loaded. An index decides alone.

    `rename` gives the name that the model knows a stored tensor by.
    """

    def __init__(self, source: Source, rename: Callable[[str], str] = stored_name) -> None:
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
                    self.entries[rename(name)] = Entry(name, path, tuple(header.get_shape()), header.get_dtype())

    def split_experts(self, wanted: Container[str]) -> None:
        """Where each expert's own tensors are wanted, cuts them from any that hold all of a layer's experts."""
        for name, entry in list(self.entries.items()):
            prefix, _, last = name.rpartition(".")
            if last not in _FUSED or f"{prefix}.0.down_proj.weight" not in wanted:
                continue
            parts = _FUSED[last]
            if len(entry.shape) != 3 or entry.shape[1] % len(parts):
                raise CheckpointError(
                    f"the tensor {entry.name} in {entry.path} has shape {entry.shape}, which does not split into "
                    f"each expert's {' and '.join(parts)}; download it again"
                )
            del self.entries[name]
            experts, rows, columns = entry.shape[0], entry.shape[1] // len(parts), entry.shape[2]
            for expert, index in np.ndindex(experts, len(parts)):
                own = entry._replace(shape=(rows, columns), part=(expert, index * rows))
                self.entries[f"{prefix}.{expert}.{parts[index]}.weight"] = own

    def require(self, name: str, shape: tuple[int, ...], *, packed: bool = False) -> None:
        if (entry := self.entries.get(name)) is None:
            raise CheckpointError(
                f"{self.source.name} lacks the tensor {name}; check that config.json belongs to these weights"
            )
        if entry.shape != shape:
            what = "the tensor" if entry.part is None else "an expert's matrix in the tensor"
            raise CheckpointError(
                f"{what} {entry.name} in {entry.path} has shape {entry.shape}, but config.json implies {shape}; "
                "check that they belong together"
            )
        if entry.dtype not in (dtypes := ("U8",) if packed else tuple(_FLOATS)):
            raise CheckpointError(
                f"the tensor {entry.name} is {entry.dtype}, which is not supported; use weights in {', '.join(dtypes)}"
            )

    def has_own_head(self) -> bool:
        """Whether a head is stored that differs from the embedding, which then counts even if the config ties it."""
        head, embedding = "lm_head.weight", "model.embed_tokens.weight"
        if not self.entries.keys() >= {head, embedding}:
            return False
        if not (shape := self.entries[head].shape) or shape != self.entries[embedding].shape:
            return True
        # A head of its own shows in the first strip. Only a copy is read to the end, since any row might differ.
        strips = ((slice(row, min(row + _COMPARED_ROWS, shape[0])),) for row in range(0, shape[0], _COMPARED_ROWS))
        return not all(np.array_equal(self.read(head, strip), self.read(embedding, strip)) for strip in strips)

    def dtype(self, name: str) -> np.dtype:
        return np.dtype(_FLOATS.get(self.entries[name].dtype, np.uint8))

    def read(self, name: str, box: tuple[slice, ...]) -> np.ndarray:
        """`box` has a start and a stop for each of the first axes."""
        entry = self.entries[name]
        if entry.part is None and box == tuple(slice(0, size) for size in entry.shape):
            with _opened(entry.path) as shard:
                return shard.get_tensor(entry.name)
        index: tuple[int | slice, ...] = box
        if entry.part is not None:
            expert, first = entry.part
            index = expert, slice(first + box[0].start, first + box[0].stop), *box[1:]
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
def _opened(path: Path, backend: Literal["pread", "mmap"] = "pread") -> Iterator[Any]:
    try:
        # While it is open, a memory map keeps what was read resident beside the weights.
        with safetensors.safe_open(path, framework="numpy", backend=backend) as shard:
            yield shard
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is damaged or cut off ({error}); delete it and download it again") from error
