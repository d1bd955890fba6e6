"""Writes a checkpoint, or weights that were trained from it, as a folder of orbax or safetensors shards."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm.auto import tqdm

from mirjax.checkpoints.arrays import Arrays
from mirjax.checkpoints.catalogue import HEAD, Catalogue
from mirjax.checkpoints.contents import Contents, list_contents
from mirjax.checkpoints.copies import files_to_copy
from mirjax.checkpoints.folders import require_writable, whole_or_nothing
from mirjax.checkpoints.load import WeightSource, build_for, check_weights, is_headless, read_dtype, settings_for
from mirjax.checkpoints.replacement import find_weights, is_adapter_on, open_for, open_replaced
from mirjax.checkpoints.source import Source
from mirjax.checkpoints.writers import WRITERS, Shard
from mirjax.jax_scope import engine_scope
from mirjax.models import Settings, family_of
from mirjax.models.schemes import read_quantization
from mirjax.models.settings import QUANTIZATION_KEYS
from mirjax.output_guard import local_path
from mirjax.types.errors import CheckpointError, InvalidArgumentError

FORMATS = tuple(WRITERS)
# The host holds one shard at a time.
_SHARD_BYTES = 2**28


@engine_scope()
def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    weights: WeightSource | None = None,
    format: str = "orbax",
    revision: str | None = None,
    dtype: Any = None,
    progress: bool = True,
) -> Path:
    """Writes a checkpoint folder that mirjax can load. The write is atomic: the folder is complete or absent.

    Args:
        model: A hub id or a folder, whose config, tokenizer and other settings are copied. So are the parts that
            mirjax does not run, such as an encoder's head, unless `weights` have their own.
        output: A new or empty folder.
        weights: A trained model or a dict, to replace the checkpoint's weights. If they span processes, every process
            calls this, and the first one writes. A model's adapter is merged into it. A lone LoRA adapter is merged
            into the checkpoint's weights, and brings any tokenizer that it has.
        format: `orbax`, or `safetensors`, which transformers loads too.
        dtype: The dtype to store the weights in. By default each keeps its own, and a quantised matrix is
            dequantised to the one that the config names.
    """
    if format not in FORMATS:
        raise InvalidArgumentError(f"format must be {' or '.join(FORMATS)}, but is {format!r:.80}")
    cast = None if dtype is None else read_dtype(dtype)
    folder = local_path("output", output).resolve()
    if jax.process_count() == 1:
        require_writable(output)  # Before any download. Processes learn only later which of them writes.

    source = Source.find(model, revision)
    settings = Settings(source.read_json("config.json", required=True))
    held_in = np.dtype(np.float32) if cast is None else cast
    found = find_weights(source, weights)
    if isinstance(found, Source) and is_adapter_on(source, found):
        source = found
    built, opened = build_for(settings, open_for(source, settings, found), held_in, True)
    check_weights(built, opened)
    original = None if found is source else open_replaced(source, family_of(settings))
    if found is not source and is_headless(settings, opened) and not (original and is_headless(settings, original)):
        raise CheckpointError(f"{opened.name} lacks the tensor {HEAD}, which the config does not tie; give it too")
    shared = isinstance(opened, Arrays) and opened.spans_processes
    if shared:
        _require_free_on_first_process(output)
    else:
        require_writable(output)

    contents = list_contents(built, opened, original, settings, cast, for_transformers=format == "safetensors")
    total = len(contents.stored_names)
    tensors = tqdm(contents.tensors(), "Writing weights", total, leave=False, disable=not progress)
    if shared and jax.process_index() > 0:
        for _ in tensors:  # Keep reading, since the first process needs this one's shards.
            pass
    else:
        with whole_or_nothing(folder) as scratch:
            _write_settings(source, _stored_config(settings, opened, contents), scratch)
            WRITERS[format](_in_shards(tensors), scratch)
    if shared:
        multihost_utils.sync_global_devices("mirjax.convert")
    return folder


def _require_free_on_first_process(output: str | os.PathLike[str]) -> None:
    """Raises in every process if the one that writes cannot use the output, so that none waits for the others."""
    refusal = None
    try:
        require_writable(output)
    except InvalidArgumentError as error:
        refusal = error
    if multihost_utils.broadcast_one_to_all(refusal is not None):
        raise refusal or InvalidArgumentError(f"{output} cannot be filled on the first host; give a new folder")


def _stored_config(settings: Settings, weights: Catalogue, contents: Contents) -> dict[str, Any]:
    """The source's config, corrected to describe the tensors that are written."""
    # A headless decoder is only built as if it were tied. A config that said so would give it a wrong head.
    config = dict(settings.values if is_headless(settings, weights) else settings_for(settings, weights).values)
    config.pop("transformers_weights", None)  # It names a file of the source.
    if read_quantization(settings) is not None:  # The tensors are written dequantised.
        config = _without_quantization(config)
    if config.get("tie_word_embeddings") != settings.get("tie_word_embeddings") and config.get("text_config"):
        config["text_config"] = config["text_config"] | {"tie_word_embeddings": config["tie_word_embeddings"]}

    dtype = contents.main_dtype()
    if settings.get("dtype", settings.get("torch_dtype")) != dtype:
        config["dtype"] = dtype
    config = _with_dtype(config, dtype)
    for name, stored in {"text_config": dtype, "vision_config": contents.main_dtype(vision=True) or dtype}.items():
        if isinstance(config.get(name), dict):
            config[name] = _with_dtype(config[name], stored)
    return config


def _without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in config.items() if name not in QUANTIZATION_KEYS}
    if isinstance(kept.get("text_config"), dict):
        kept["text_config"] = _without_quantization(kept["text_config"])
    return kept


def _with_dtype(config: Mapping[str, Any], dtype: str | None) -> dict[str, Any]:
    """Replaces the dtype that the config names, under transformers' present key and its older one."""
    return {name: dtype if name in ("dtype", "torch_dtype") and value else value for name, value in config.items()}


def _write_settings(source: Source, config: dict[str, Any], folder: Path) -> None:
    for name, path in files_to_copy(source).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    if config != json.loads((folder / "config.json").read_bytes()):
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


def _in_shards(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[Shard]:
    """Groups the tensors by size. A shard is emptied when the next one is asked for, which frees its memory."""
    shard: Shard = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard
