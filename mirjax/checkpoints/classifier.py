"""Reads a sequence classifier's head from a source of weights."""

import re
from collections.abc import Mapping

import numpy as np
from jax.sharding import Mesh

from mirjax.checkpoints.arrays import Arrays
from mirjax.checkpoints.catalogue import Catalogue
from mirjax.checkpoints.names import classifier_names
from mirjax.checkpoints.tensors import Stored
from mirjax.checkpoints.writers import checksum_of
from mirjax.jax_scope import engine_scope
from mirjax.models import Model, Settings
from mirjax.models.classifier import Classifier
from mirjax.types.errors import CheckpointError

# These heads have tensors of the same names, and another meaning.
_OTHER_TASK = re.compile(r"For(TokenClassification|MultipleChoice)$")


@engine_scope()
def read_classifier(model: Model, weights: Catalogue, settings: Settings, mesh: Mesh) -> Classifier | None:
    """The head among the weights, or None if they hold none that fits the model. Every process of the mesh calls this.

    A checkpoint may have a head of its authors' own design. That is no error, as it can still embed.
    """
    if not weights.has_classifier(model) or _OTHER_TASK.search((settings.get("architectures") or [""])[0]):
        return None
    tensors = {public: _read(weights, name, mesh) for name, public in classifier_names(model).items()}
    return classifier_of(model, tensors, weights.name)


def classifier_of(model: Model, tensors: Mapping[str, np.ndarray], holder: str) -> Classifier:
    """The head with these tensors, by the spec's names. Raises unless they fit the model."""
    shapes, spec = {name: tensor.shape for name, tensor in tensors.items()}, model.classifier_spec
    if not spec.fits(shapes, model.config.width):
        raise CheckpointError(
            f"{holder} has the classifier head {shapes}, but this model needs {' and '.join(spec.names)} with "
            f"{model.config.width} inputs; check that it is for this base model"
        )
    return Classifier(spec, {name: np.array(tensor, np.float32, order="C") for name, tensor in tensors.items()})


def _read(weights: Catalogue, name: str, mesh: Mesh) -> np.ndarray:
    if isinstance(weights, Arrays):
        return np.asarray(weights.take([name], mesh)[0].addressable_data(0))
    assert isinstance(weights, Stored)
    tensor = weights.read_whole(name)
    if weights.recorded:
        weights.verify({name: checksum_of(tensor)})
    return tensor
