"""`share_weights=True`: an engine that reads a trainer's frozen base where it lies."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

from mirjax.checkpoints.export import fingerprint_of, require_loaded
from mirjax.config import EngineConfig
from mirjax.engine.checkpoint import Checkpoint, LoadedWeights
from mirjax.engine.core import Core
from mirjax.models import Decoder, weights_of
from mirjax.models.lora_sites import adaptable_modules
from mirjax.models.quantization import held_schemes
from mirjax.runtime import Placement
from mirjax.runtime.resident import model_signature
from mirjax.types.errors import InvalidArgumentError

_OR_COPY = "or leave out both weights and share_weights, and the engine loads its own copy of the base"


def frozen_base(model: Any) -> Decoder:
    """The model without its adapter. It has new variables, which hold the same arrays."""
    if not _is_frozen(model):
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


def config_for(model: Any, config: EngineConfig) -> EngineConfig:
    """The config, with the fields that the shared model's arrays decide."""
    dtype = model.embedding.dtype.name
    fields = {"dtype": dtype, "quantization": model.quantization, "scan_layers": model.scan_layers}
    if config.activation_dtype != "auto":
        raise InvalidArgumentError(f"a shared model does not round its activations; drop activation_dtype, {_OR_COPY}")
    if config.deterministic and model.exact is not None and (matched := model.exact.config.dtype) != dtype:
        raise InvalidArgumentError(
            f"the shared model repeats the bits of an engine in {matched}, but its base is in {dtype}, which this "
            f"engine would run in; give load_model dtype={matched!r} or config={{'dtype': {dtype!r}}}"
        )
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
    if not _is_whole_on(placement, base):
        raise InvalidArgumentError(
            f"the shared model must be whole on each of the engine's devices; give LLM its mesh, {_OR_COPY}"
        )
    model = _on_mesh(placement, base)
    settings = dataclasses.replace(checkpoint.settings, schemes=held_schemes(base))
    weights = LoadedWeights(model, checkpoint.source, settings, replaced=True, borrowed=True)
    return checkpoint._replace(settings=settings, tensors=None, weights=weights, fingerprint=fingerprint_of(model))


def follow(core: Core, model: Any) -> None:
    """Makes a paused engine that shares a base read it where the model has it now, so that the old copy is freed.

    `nnx.jit` gives a model new buffers for all its weights, even the frozen ones. Another base is left alone.
    """
    runner = core.runner.parts[0]
    old, placement = runner.weights, runner.placement
    if not (isinstance(old, LoadedWeights) and old.borrowed and _is_frozen(model)):
        return
    if not old.arrays[0].is_deleted() and _buffers(old.arrays[:1]) <= _buffers(jax.tree.leaves(weights_of(model))):
        return
    if not _is_whole_on(placement, base := frozen_base(model)):
        return
    moved = _on_mesh(placement, base)
    alike = model_signature(moved, placement) == model_signature(old.model, placement)
    if alike and core.replicas.fingerprint.startswith(fingerprint_of(moved)):
        runner.swap(LoadedWeights(moved, old.source, old.settings, replaced=True, borrowed=True))


def _is_frozen(model: Any) -> bool:
    return isinstance(model, Decoder) and not any(isinstance(weight, nnx.Param) for weight in weights_of(model))


def _buffers(arrays: Iterable[Array]) -> set[int]:
    return {shard.data.unsafe_buffer_pointer() for array in arrays for shard in array.addressable_shards}


def _is_whole_on(placement: Placement, base: Decoder) -> bool:
    arrays = jax.tree.leaves(nnx.state(base))
    return all(
        array.is_fully_replicated and array.sharding.device_set.issuperset(placement.devices) for array in arrays
    )


def _on_mesh(placement: Placement, base: Decoder) -> Decoder:
    """The same buffers, as arrays on the engine's mesh."""

    def rewrapped(array: Array) -> Array:
        copies = {shard.device: shard.data for shard in array.addressable_shards}
        return jax.make_array_from_single_device_arrays(
            array.shape, placement.sharding, [copies[device] for device in placement.local]
        )

    graph, state = nnx.split(base)
    model = nnx.merge(graph, jax.tree.map(rewrapped, state))
    model.split = placement.split
    return model
