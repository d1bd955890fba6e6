"""Writes shards of named tensors into a folder, as orbax or as safetensors."""

import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from mirjax.checkpoints.catalogue import dtype_code
from mirjax.checkpoints.converted import MANIFEST, SHARDS, VERSION
from mirjax.checkpoints.forms import checksums

Shard = dict[str, np.ndarray]

# Chunks are small, since reading a slice reads every chunk that it touches.
_CHUNK_BYTES = 2**21
_checksums = jax.jit(checksums)


def checksum_of(tensor: np.ndarray) -> np.ndarray:
    """What the manifest of an orbax folder records for the tensor."""
    return np.asarray(_checksums(tensor[None]))[0]


def write_orbax(shards: Iterable[Shard], folder: Path) -> None:
    """Writes an orbax checkpoint for each shard, and a manifest of these and of the files already in the folder."""
    tensors: dict[str, Any] = {}
    for number, shard in enumerate(shards):
        _save_orbax(shard, folder / SHARDS / str(number))
        tensors |= {name: _manifest_entry(tensor, number) for name, tensor in shard.items()}
    # Config files may be edited, so their sizes are not recorded.
    files = {
        path.relative_to(folder).as_posix(): path.stat().st_size if folder / SHARDS in path.parents else None
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    (folder / MANIFEST).write_text(json.dumps({"version": VERSION, "files": files, "tensors": tensors}), "utf-8")


def write_safetensors(shards: Iterable[Shard], folder: Path) -> None:
    """Writes a file for each shard, and their index, under the names that transformers looks for."""
    written, total_bytes = {}, 0
    for number, shard in enumerate(shards, 1):
        path = folder / f"model-{number:05}"
        try:
            safetensors.numpy.save_file(shard, path, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} cannot be written ({error})") from error
        shutil.copymode(folder / "config.json", path)  # safetensors makes a file that only its owner can read.
        written[path] = list(shard)
        total_bytes += sum(tensor.nbytes for tensor in shard.values())

    weight_map: dict[str, str] = {}
    for path, names in written.items():
        file = f"{path.name}-of-{len(written):05}.safetensors"
        path.rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True), "utf-8")


WRITERS: dict[str, Callable[[Iterable[Shard], Path], None]] = {"orbax": write_orbax, "safetensors": write_safetensors}


def _manifest_entry(tensor: np.ndarray, shard_number: int) -> dict[str, Any]:
    return {
        "shard": f"{SHARDS}/{shard_number}",
        "shape": tensor.shape,
        "dtype": dtype_code(tensor.dtype),
        "checksum": checksum_of(tensor).tolist(),
    }


def _save_orbax(shard: Shard, path: Path) -> None:
    import orbax.checkpoint as ocp

    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, use_compression=False, multiprocessing_options=alone)
    chunks = dict.fromkeys(shard, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(shard, save_args=chunks))
