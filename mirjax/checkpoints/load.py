"""Fills a model's weights from a checkpoint, a dict of arrays or another model."""

import os
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from mirjax.checkpoints.arrays import Arrays, NamedArrays, OtherModel
from mirjax.checkpoints.catalogue import Catalogue, largest_first
from mirjax.checkpoints.converted import Converted, is_converted
from mirjax.checkpoints.fingerprint import fingerprint
from mirjax.checkpoints.from_arrays import fill_from_arrays
from mirjax.checkpoints.from_files import fill_from_files
from mirjax.checkpoints.placing import Place
from mirjax.checkpoints.source import Source
from mirjax.checkpoints.tensors import Stored, Tensors
from mirjax.errors import InvalidArgumentError
from mirjax.models import Family, Model

WeightSource = Mapping[str, Any] | Model | str | os.PathLike[str] | Source | Catalogue


def open_weights(source: WeightSource, family: Family | Model) -> Catalogue:
    """Lists the source's tensors under the names that `family` knows them by. No value is read or copied yet."""
    if isinstance(source, Catalogue):
        return source
    if isinstance(source, Model):
        return OtherModel(source)
    if isinstance(source, Mapping):
        return NamedArrays(source, family.stored_name)
    if isinstance(source, str | os.PathLike):
        source = Source.find(source)
    if isinstance(source, Source):
        return (Converted if is_converted(source) else Tensors)(source, family.stored_name)
    raise InvalidArgumentError(
        "weights must be a dict of arrays by checkpoint name, a model from load_model, a folder or a hub id, "
        f"but are of type {type(source).__name__}"
    )


def check_weights(model: Model, source: WeightSource) -> Catalogue:
    """Raises for a missing, unknown, misshapen or deleted tensor, and changes nothing. Returns the opened source."""
    opened = open_weights(source, model)
    with jax.set_mesh(None):
        opened.check(model)
    return opened


def load_weights(
    model: Model, source: WeightSource, mesh: Mesh, *, progress: bool, place: Place = lambda value: value
) -> bytes:
    """Checks, copies into the model, and returns a fingerprint of all that decides the model's output.

    Every process of the mesh calls this. Once it returns, the source may be changed or donated. `place` moves
    each weight elsewhere as soon as it is whole.
    """
    opened, weights = check_weights(model, source), largest_first(model)
    # A trainer may have set a mesh of its own.
    with jax.set_mesh(None):
        if isinstance(opened, Stored):
            return fingerprint(model, fill_from_files(weights, opened, mesh, place, progress=progress))
        assert isinstance(opened, Arrays)
        return fingerprint(model, fill_from_arrays(weights, opened, mesh, place))
