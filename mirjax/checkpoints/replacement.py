"""Resolves the `weights` argument, which replaces the weights of the checkpoint that the user named."""

import dataclasses
import functools
import logging
import os

from mirjax.checkpoints.adapter import Adapter
from mirjax.checkpoints.adapter_config import ADAPTER_CONFIG
from mirjax.checkpoints.arrays import Arrays
from mirjax.checkpoints.catalogue import EMBEDDING, HEAD, Catalogue, Entry
from mirjax.checkpoints.files import NoWeightsError
from mirjax.checkpoints.load import WeightSource, open_weights
from mirjax.checkpoints.source import Source
from mirjax.models import Family, Settings, family_of
from mirjax.types.errors import CheckpointError

logger = logging.getLogger("mirjax")


def find_weights(model: Source, weights: WeightSource | None) -> WeightSource:
    """The checkpoint itself if no weights are given, and the `Source` of any that are in files."""
    if weights is None:
        return model
    if isinstance(weights, str | os.PathLike):
        return model.find_replacement(weights)
    return weights


def is_adapter_on(model: Source, weights: WeightSource) -> bool:
    """Whether `find_weights` found a lone adapter, and made `model` its base."""
    return isinstance(weights, Source) and weights.base is model


def open_for(model: Source, settings: Settings, weights: WeightSource) -> Catalogue:
    """Lists the tensors that `find_weights` gave, for the model with that config. No value is read or downloaded."""
    family = family_of(settings)
    stated_size = family.read(settings).vocab_size  # An error in the config is raised before any in the weights.
    opened = open_weights(weights, family)
    if isinstance(opened, Arrays):
        opened.replaces = functools.cache(functools.partial(open_replaced, model, family))
    # Weights that were trained from an adapter with added tokens have those too, and its base's config does not.
    size = _embedding_rows(opened.entries)
    if opened.vocab_size is None and size not in (None, stated_size) and model.has(ADAPTER_CONFIG):
        adapter = Adapter(dataclasses.replace(model, base=None), family.stored_name)
        if size == _embedding_rows(adapter.originals | adapter.copies):
            opened.vocab_size = size
    return opened


def open_replaced(model: Source, family: Family) -> Catalogue | None:
    """Lists the checkpoint's own tensors without reading them.

    None if it has none, which is fine beside other weights.
    """
    try:
        return open_weights(model, family)
    except CheckpointError as error:
        if not isinstance(error, NoWeightsError):
            logger.warning("no tensor of %s is used: %s", model.name, error)
        return None


def _embedding_rows(entries: dict[str, Entry]) -> int | None:
    entry = entries.get(EMBEDDING, entries.get(HEAD))
    return entry.shape[0] if entry and entry.shape else None
