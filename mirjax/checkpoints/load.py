"""Fills a model's weights from a checkpoint, a dict of arrays or another model."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mirjax.checkpoints.adapter import Adapter
from mirjax.checkpoints.adapter_config import ADAPTER_CONFIG
from mirjax.checkpoints.arrays import Arrays, NamedArrays, OtherModel
from mirjax.checkpoints.catalogue import EMBEDDING, HEAD, Catalogue, largest_first
from mirjax.checkpoints.converted import Converted, refuse_incomplete
from mirjax.checkpoints.files import NoWeightsError, weight_files
from mirjax.checkpoints.fingerprint import fingerprint
from mirjax.checkpoints.from_arrays import fill_from_arrays
from mirjax.checkpoints.from_files import fill_from_files
from mirjax.checkpoints.merged import Merged
from mirjax.checkpoints.placing import Place
from mirjax.checkpoints.quantized import QuantizedTensors
from mirjax.checkpoints.source import MANIFEST, Source
from mirjax.checkpoints.tensors import Stored, Tensors
from mirjax.config.engine import DTYPES
from mirjax.jax_scope import engine_scope
from mirjax.models import (
    Family,
    Model,
    ModelConfig,
    Settings,
    T5Config,
    empty_model,
    family_of,
    model_config,
    weights_of,
)
from mirjax.models.registry import may_scan
from mirjax.models.schemes import read_quantization
from mirjax.types.errors import CheckpointError, InvalidArgumentError

WeightSource = Mapping[str, Any] | Model | str | os.PathLike[str] | Source | Catalogue


def open_weights(source: WeightSource, family: Family | Model) -> Catalogue:
    """Lists the source's tensors under the names that `family` knows them by. No value is read or downloaded."""
    if isinstance(source, Catalogue):
        return source
    if isinstance(source, Model):
        return OtherModel(source, family.stored_name)
    if isinstance(source, Mapping):
        return NamedArrays(source, family.stored_name)
    if isinstance(source, str | os.PathLike):
        source = Source.find(source)
    if isinstance(source, Source):
        return _open_files(source, family)
    raise InvalidArgumentError(
        "weights must be a dict of arrays by checkpoint name, a model from load_model, a folder or a hub id, "
        f"but are of type {type(source).__name__}"
    )


def settings_for(settings: Settings, weights: Catalogue, *, download: bool = True) -> Settings:
    """The config, corrected where the weights say otherwise: in the vocabulary, a tied head, and what is quantised.

    A stored head is compared with the embedding. Without `download`, one that is still on the hub counts as a copy.
    """
    settings = _with_head(settings, weights, download)
    if read_quantization(settings) is None and not weights.schemes():
        return settings
    weights.split_experts({name for weight in weights_of(empty_model(settings)) for name in weight.layout.tensors()})
    schemes = weights.schemes()
    return settings if schemes == settings.schemes else dataclasses.replace(settings, schemes=schemes)


def _with_head(settings: Settings, weights: Catalogue, download: bool) -> Settings:
    config = model_config(settings)
    if weights.vocab_size not in (None, config.vocab_size):
        settings = settings.replace(vocab_size=weights.vocab_size)
        if text := settings.section("text_config").values:
            settings = settings.replace(text_config={**text, "vocab_size": weights.vocab_size})
    if is_headless(settings, weights):
        return settings.replace(tie_word_embeddings=True)  # The model then has no head to load.
    if config.tied_head and (download or weights.is_downloaded) and weights.has_own_head():
        if isinstance(config, T5Config):
            settings = settings.replace(scale_decoder_outputs=config.head_scale != 1)  # By default it follows the tie.
        return settings.replace(tie_word_embeddings=False)
    return settings


def is_headless(settings: Settings, weights: Catalogue) -> bool:
    """Whether a decoder's config has an untied LM head, but none is stored. Such a model can still embed."""
    config = model_config(settings)
    untied = isinstance(config, ModelConfig) and not config.tied_head
    return untied and HEAD not in weights.entries and EMBEDDING in weights.entries


def build_for(settings: Settings, weights: WeightSource, dtype: np.dtype, scan_layers: bool) -> tuple[Model, Catalogue]:
    """Returns an unloaded model that fits the weights, and the opened weights."""
    family = family_of(settings)
    family.read(settings)  # An error in the config is raised before any in the weights.
    opened = open_weights(weights, family)
    # Comparing a stored head with the embedding downloads them, so the names are checked before that.
    opened.check_names(
        family.build(family.read(settings_for(settings, opened, download=False)), dtype, scan_layers=True)
    )
    settings = settings_for(settings, opened)
    return family.build(family.read(settings), dtype, scan_layers=scan_layers and may_scan(settings)), opened


def read_dtype(dtype: Any) -> np.dtype:
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", getattr(dtype, "name", None))
    if name not in DTYPES:
        raise InvalidArgumentError(f"dtype must be one of {', '.join(DTYPES)}, but is {dtype!r}")
    return jnp.dtype(name)


@engine_scope()
def check_weights(model: Model, source: WeightSource) -> Catalogue:
    """Raises for a missing, unknown, misshapen or deleted tensor, and changes nothing. Returns the opened source."""
    opened = open_weights(source, model)
    opened.check(model)
    return opened


@engine_scope()
def load_weights(
    model: Model, source: WeightSource, mesh: Mesh, *, progress: bool, place: Place = lambda value: value
) -> bytes:
    """Validates the weights, copies them into the model, and returns the model's fingerprint.

    Every process of the mesh calls this. Once it returns, the source may be changed or donated. `place` moves each
    weight elsewhere as soon as it is loaded.
    """
    opened, weights = check_weights(model, source), largest_first(model)
    if isinstance(opened, Stored):
        return fingerprint(model, fill_from_files(weights, opened, mesh, place, progress=progress))
    assert isinstance(opened, Arrays)
    return fingerprint(model, fill_from_arrays(weights, opened, mesh, place))


def _open_files(source: Source, family: Family | Model) -> Stored:
    rename, adapter, settings = family.stored_name, None, Settings({})
    if source.has(ADAPTER_CONFIG):
        adapter = Adapter(dataclasses.replace(source, base=None), rename)
    try:
        settings = Settings(source.read_json("config.json", required=True))
        tied = model_config(settings).tied_head and not family_of(settings).headless
    except CheckpointError:
        if adapter is not None:
            raise
        tied = False  # A folder that only gives weights needs no config, nor one of a family that is known here.
    holder, quantization = source.root, read_quantization(settings)
    try:
        converted = weight_files(holder) == [MANIFEST]
    except NoWeightsError:
        refuse_incomplete(holder)
        raise
    stored: Stored
    if converted:
        stored = Converted(holder, rename)
    else:
        stored = QuantizedTensors(holder, rename, settings, quantization) if quantization else Tensors(holder, rename)
    if tied:
        stored.tie_head()
    opened = stored if adapter is None else Merged(stored, adapter, tied=tied)
    # An adapter that is beside the base model is not read.
    opened.checkpoints = (source,) if holder.has(ADAPTER_CONFIG) or holder is source else (holder, source)
    return opened
