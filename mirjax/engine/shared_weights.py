"""`share_weights=True`: an engine that reads a trainer's frozen base where it lies."""

from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

from mirjax.checkpoints.export import fingerprint_of, require_loaded
from mirjax.config import EngineConfig
from mirjax.engine.checkpoint import Checkpoint, LoadedWeights
from mirjax.models import Decoder, weights_of
from mirjax.models.int8 import Int8
from mirjax.models.lora_sites import adaptable_modules
from mirjax.runtime import Placement
from mirjax.types.errors import InvalidArgumentError

_OR_COPY = "or leave out share_weights, and the engine makes a copy"


def frozen_base(model: Any) -> Decoder:
    """The model without its adapter. It has new variables, which hold the same arrays."""
    if not isinstance(model, Decoder) or any(isinstance(weight, nnx.Param) for weight in weights_of(model)):
        raise InvalidArgumentError(
            f"share_weights needs a frozen base; give weights=load_model(id, lora=...), {_OR_COPY}"
        )
    require_loaded(model)
    base = nnx.merge(*nnx.split(model), copy=True)
    for module, _ in list(adaptable_modules(base)):
        if module.lora is not None:
            del module.lora
    base.origin = base.exact = None
    return base


def config_for(base: Decoder, config: EngineConfig) -> EngineConfig:
    """The config, with the fields that the base's arrays decide."""
    quantized = any(isinstance(weight.get_raw_value(), Int8) for weight in weights_of(base))
    fields = {
        "dtype": base.embedding.dtype.name,
        "quantization": "int8" if quantized else None,
        "scan_layers": base.scan_layers,
    }
    for name, value in fields.items():
        if (asked := getattr(config, name)) not in (None, "auto", value):
            raise InvalidArgumentError(
                f"{name} is {asked!r}, but the shared model has {value!r}; give it to load_model instead, {_OR_COPY}"
            )
    return config.replace(**fields)


def borrow(checkpoint: Checkpoint, base: Decoder, placement: Placement) -> Checkpoint:
    """The checkpoint, with the base as weights that are loaded already."""
    if placement.split.devices > 1 or placement.split.experts > 1:
        raise InvalidArgumentError(f"a sharded engine lays its weights out anew; use only replicas, {_OR_COPY}")

    def on_mesh(array: Array) -> Array:
        if not array.is_fully_replicated or not array.sharding.device_set.issuperset(placement.devices):
            raise InvalidArgumentError(
                f"the shared model must be whole on each of the engine's devices; give LLM its mesh, {_OR_COPY}"
            )
        copies = {shard.device: shard.data for shard in array.addressable_shards}
        return jax.make_array_from_single_device_arrays(
            array.shape, placement.sharding, [copies[device] for device in placement.local]
        )

    graph, state = nnx.split(base)
    model = nnx.merge(graph, jax.tree.map(on_mesh, state))
    model.split = placement.split
    weights = LoadedWeights(model, checkpoint.source, checkpoint.settings, replaced=True, borrowed=True)
    return checkpoint._replace(tensors=None, weights=weights, fingerprint=fingerprint_of(model))
