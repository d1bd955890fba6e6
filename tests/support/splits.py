"""Models that are split among CPU devices, with no engine."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mirjax.checkpoints import Source, load_weights
from mirjax.config.parallel import AXES
from mirjax.models import Settings, family_of


def mesh_of(split):
    return Mesh(np.reshape(jax.devices("cpu")[: split.size], split.mesh_shape), AXES)


def loaded(folder, split):
    """The model and its fingerprint."""
    source = Source.find(folder)
    family = family_of(settings := Settings(source.read_json("config.json")))
    model = family.build(family.read(settings), jnp.dtype("float32"), scan_layers=True, split=split)
    return model, load_weights(model, source, mesh_of(split), progress=False)
