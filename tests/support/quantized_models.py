"""Models of quantised checkpoints, laid out and loaded with no engine."""

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file

from mirjax.checkpoints import Source, load_weights, open_weights, tensors_of
from mirjax.checkpoints.load import settings_for
from mirjax.config.parallel import Split
from mirjax.models import Settings, family_of, weights_of
from mirjax.models.quantization import choose_storage
from mirjax.models.schemes import stored_schemes
from mirjax.models.weight import Matmul
from support.splits import mesh_of


def planned(folder, split=None, *, from_files=True, dtype="float32", matmul=Matmul.FLOAT, scan_layers=True):
    source = Source.find(folder)
    family = family_of(settings := Settings(source.read_json("config.json")))
    if from_files:
        settings = settings_for(settings, open_weights(source, family))
    model = family.build(family.read(settings), jnp.dtype(dtype), scan_layers=scan_layers, split=split or Split())
    choose_storage(model, matmul, None, stored_schemes(settings, model))
    return model


def loaded(folder, split=None, **options):
    model = planned(folder, split, **options)
    return model, load_weights(model, folder, mesh_of(model.split), progress=False)


def packed_modules(model):
    layouts = (weight.layout for weight in weights_of(model) if weight.layout.published)
    return {name.split(".")[-2] for layout in layouts for name in layout.tensors()}


def assert_holds(model, twin):
    expected, found = load_file(twin / "model.safetensors"), tensors_of(model)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(found[name], tensor.astype(found[name].dtype), err_msg=name)


def assert_read_as(folder, twin):
    """On the host, as `convert` and the weights that cannot stay packed read it."""
    tensors = open_weights(folder, planned(folder))
    for name, tensor in load_file(twin / "model.safetensors").items():
        np.testing.assert_array_equal(tensors.read_whole(name), tensor, err_msg=name)


PROJECTIONS = {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
