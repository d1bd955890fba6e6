"""Writes a checkpoint, or weights that were trained from it, as orbax."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm.auto import tqdm

from mirjax.checkpoints.arrays import Arrays
from mirjax.checkpoints.catalogue import Catalogue, dtype_code
from mirjax.checkpoints.converted import MANIFEST, SHARDS, VERSION
from mirjax.checkpoints.forms import checksums, layers_of
from mirjax.checkpoints.load import WeightSource, check_weights
from mirjax.checkpoints.source import Source
from mirjax.checkpoints.tensors import Stored
from mirjax.checkpoints.trainable import build_for, default_mesh, read_dtype
from mirjax.errors import InvalidArgumentError
from mirjax.models import Model, Settings, weights_of

# The host holds one shard at a time. A read of a slice takes every chunk that it touches.
_SHARD_BYTES, _CHUNK_BYTES = 2**28, 2**21
_checksums = jax.jit(checksums)


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    weights: WeightSource | None = None,
    revision: str | None = None,
    dtype: Any = None,
    progress: bool = True,
) -> Path:
    """Writes a folder that loads as any checkpoint does. It appears whole or not at all.

    Args:
        model: A hub id or a folder, whose config, tokenizer and other settings are copied.
        output: A new or empty folder.
        weights: Replace the checkpoint's, as a trained model or a dict does. If they span processes, every process
            calls this, and the first one writes.
        dtype: To store the weights in. By default each keeps its own.
    """
    if not isinstance(output, str | os.PathLike) or not str(output):
        raise InvalidArgumentError(f"output must be a folder, but is {output!r:.80}")
    source, folder = Source.find(model, revision), Path(output).expanduser().resolve()
    settings, cast = Settings(source.read_json("config.json", required=True)), dtype is not None
    built, opened = build_for(
        settings, source if weights is None else weights, read_dtype(dtype if cast else "float32"), True
    )
    check_weights(built, opened)
    shared = isinstance(opened, Arrays) and opened.spans_processes
    writes = not shared or jax.process_index() == 0
    taken = writes and folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    if multihost_utils.broadcast_one_to_all(taken) if shared else taken:
        raise InvalidArgumentError(f"{output} exists and is not an empty folder; remove it, or give another output")

    total = sum(len(weight.layout.tensors()) for weight in weights_of(built))
    with jax.set_mesh(None):
        tensors = tqdm(_tensors(built, opened, cast), "Writing weights", total, leave=False, disable=not progress)
        if writes:
            with _whole_or_nothing(folder) as scratch:
                _copy_settings(source, scratch, built.embedding.dtype.name if cast else None)
                _write_weights(tensors, scratch)
        else:
            for _ in tensors:  # The first process needs this one's shards.
                pass
        if shared:
            multihost_utils.sync_global_devices("mirjax.convert")
    return folder


def _tensors(model: Model, opened: Catalogue, cast: bool) -> Iterator[tuple[str, np.ndarray]]:
    mesh = default_mesh()
    for weight in weights_of(model):
        stored = {opened.dtype(name) for name in weight.layout.tensors()}
        # The tensors of one weight share a dtype, and a device holds none that is wider than float32.
        dtype = weight.dtype if cast or len(stored) > 1 or np.dtype(np.float64) in stored else stored.pop()
        for names in ([name for part in own for name in part] for _, own in layers_of(weight.layout)):
            values = opened.take(names, mesh) if isinstance(opened, Arrays) else (_read(opened, name) for name in names)
            for name, value in zip(names, values, strict=True):
                yield model.public_name(name), np.asarray(value).astype(dtype, copy=False)


def _read(tensors: Catalogue, name: str) -> np.ndarray:
    assert isinstance(tensors, Stored)
    value = tensors.read(name, tuple(slice(0, size) for size in tensors.entries[name].shape))
    if tensors.recorded:
        tensors.verify({name: _checksum(value)})
    return value


def _checksum(value: np.ndarray) -> np.ndarray:
    return np.asarray(_checksums(value[None]))[0]


def _copy_settings(source: Source, folder: Path, dtype: str | None) -> None:
    for name, path in source.fetch_settings().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    if dtype is not None:
        config = {name: value for name, value in source.read_json("config.json").items() if name != "torch_dtype"}
        (folder / "config.json").write_text(json.dumps(config | {"dtype": dtype}, indent=2), encoding="utf-8")


def _write_weights(tensors: Iterable[tuple[str, np.ndarray]], folder: Path) -> None:
    listed: dict[str, Any] = {}
    shard: dict[str, np.ndarray] = {}
    number = size = 0
    for name, value in tensors:
        if shard and size + value.nbytes > _SHARD_BYTES:
            _save(shard, folder / SHARDS / str(number))
            shard, number, size = {}, number + 1, 0
        shard[name], size = value, size + value.nbytes
        own = {"shape": value.shape, "dtype": dtype_code(value.dtype), "checksum": _checksum(value).tolist()}
        listed[name] = {"shard": f"{SHARDS}/{number}", **own}
    _save(shard, folder / SHARDS / str(number))
    # Settings may be edited, so they only have to be there.
    files = {
        path.relative_to(folder).as_posix(): path.stat().st_size if folder / SHARDS in path.parents else None
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    (folder / MANIFEST).write_text(json.dumps({"version": VERSION, "files": files, "tensors": listed}), "utf-8")


def _save(tensors: dict[str, np.ndarray], path: Path) -> None:
    import orbax.checkpoint as ocp

    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, use_compression=False, multiprocessing_options=alone)
    chunks = dict.fromkeys(tensors, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(tensors, save_args=chunks))


@contextlib.contextmanager
def _whole_or_nothing(folder: Path) -> Iterator[Path]:
    scratch = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for path in filter(Path.is_file, scratch.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
