"""`load_model`: loads a checkpoint as a Flax module without an engine, for training."""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, Sharding
from jaxtyping import Array

from mirjax.checkpoints.catalogue import HEAD, Catalogue
from mirjax.checkpoints.load import WeightSource, is_headless, load_weights, open_weights, settings_for
from mirjax.checkpoints.replacement import find_weights, open_for
from mirjax.checkpoints.source import Source
from mirjax.config.parallel import AXES
from mirjax.jax_scope import engine_scope
from mirjax.models import Decoder, Model, Settings, family_of
from mirjax.types.errors import CheckpointError, InvalidArgumentError

DTYPES = ("float32", "bfloat16", "float16")


@engine_scope()
def load_model(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: Any = "float32",
    scan_layers: bool = True,
    weights: WeightSource | None = None,
    sharding: Sharding | Callable[[jax.ShapeDtypeStruct], Sharding] | None = None,
    progress: bool = True,
) -> Decoder:
    """Loads the Flax NNX module that the engine runs.

    `model(tokens, positions, segment_ids)` gives differentiable logits.

    Args:
        model: A hub id or a folder, of any family of text decoder.
        scan_layers: Runs repeated layers with `lax.scan`, with their weights stacked on a first axis.
        weights: Replace the checkpoint's: a dict by checkpoint name, another model, a folder or a hub id. A lone LoRA
            adapter is merged into the checkpoint's weights.
        sharding: The sharding of every weight, or a function that gives it from a weight's shape and dtype. Each weight
            passes through the default device, and without this it stays there.
    """
    source = Source.find(model, revision)
    family = family_of(settings := Settings(source.read_json("config.json", required=True)))
    if family.headless:
        raise CheckpointError(f"{source.name} is stored with no head, so it gives no logits; use LLM to embed with it")
    if not family.abilities(family.read(settings)).train:
        raise CheckpointError(
            f"load_model takes decoder-only models, but {source.name} is of the {family.build.__name__} family, "
            "whose encoder has no gradient here; use LLM to run it"
        )
    if not (sharding is None or isinstance(sharding, Sharding) or callable(sharding)):
        raise InvalidArgumentError(f"sharding must be a Sharding or a function that gives one, but is {sharding!r:.80}")
    dtype = read_dtype(dtype)
    built, opened = build_for(settings, open_for(source, settings, find_weights(source, weights)), dtype, scan_layers)
    if is_headless(settings, opened):
        raise CheckpointError(f"{opened.name} lacks the tensor {HEAD}, so it gives no logits; use LLM to embed with it")
    assert isinstance(built, Decoder)

    def place(value: Array) -> Array:
        local = value.addressable_data(0)
        if sharding is None:
            return local
        target = sharding(jax.ShapeDtypeStruct(value.shape, value.dtype)) if callable(sharding) else sharding
        return jax.make_array_from_callback(value.shape, target, lambda index: local[index])

    load_weights(built, opened, default_mesh(), progress=progress, place=place)
    return built


def build_for(settings: Settings, weights: WeightSource, dtype: np.dtype, scan_layers: bool) -> tuple[Model, Catalogue]:
    """Returns an unloaded model that fits the weights, and the opened weights."""
    family = family_of(settings)
    family.read(settings)  # An error in the config is raised before any in the weights.
    opened = open_weights(weights, family)
    # Comparing a stored head with the embedding downloads them, so the names are checked before that.
    opened.check_names(
        family.build(family.read(settings_for(settings, opened, download=False)), dtype, scan_layers=True)
    )
    return family.build(family.read(settings_for(settings, opened)), dtype, scan_layers=scan_layers), opened


def read_dtype(dtype: Any) -> np.dtype:
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", getattr(dtype, "name", None))
    if name not in DTYPES:
        raise InvalidArgumentError(f"dtype must be one of {', '.join(DTYPES)}, but is {dtype!r}")
    return jnp.dtype(name)


def default_mesh() -> Mesh:
    return Mesh(np.full((1,) * len(AXES), jnp.zeros(()).device), AXES)
