"""A model's weights as the checkpoint's tensors.

The names are those that transformers writes and loads: with no task's prefix in an encoder, with a tensor for each of
the Qwen families' experts, and with the text model nested only where the image encoder is loaded too.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from mirjax.checkpoints.fingerprint import fingerprint
from mirjax.checkpoints.forms import Form, Names, checksums, layers_of
from mirjax.checkpoints.placing import in_turn, on_auto_axes, whole_on
from mirjax.checkpoints.trained_lora import Merger
from mirjax.jax_scope import engine_scope
from mirjax.models import Model, Weight, weights_of
from mirjax.models.layers.lora import refuse_foreign_lora
from mirjax.types.errors import InvalidArgumentError
from mirjax_kernels import Quantized


@engine_scope()
def tensors_of(model: Model, mesh: Mesh | None = None) -> dict[str, Array]:
    """Returns the weights as new arrays, with the checkpoint's names and layout. Any adapter is merged in.

    Every process that holds the model calls this. The arrays are on the weights' devices, and those of a sharded model
    stay sharded. With a `mesh`, each is replicated on that mesh instead.
    """
    return {name: tensor if mesh is None else whole_on(mesh, tensor) for name, tensor in each_tensor(model)}


def each_tensor(model: Model) -> Iterator[tuple[str, Array]]:
    """Yields the checkpoint's tensors lazily, one layer of one weight at a time."""
    require_loaded(model)
    merge = Merger(model)
    for weight in weights_of(model):
        for index, names in layers_of(weight.layout):
            tensors = merge(layer_tensors(weight, index, names))
            yield from ((model.public_name(name), tensor) for name, tensor in tensors.items())


def fingerprint_of(model: Model) -> bytes:
    """What `load_weights` returns for the values that an unsharded model holds now."""
    sums: dict[str, Array] = {}
    for weight in weights_of(model):
        for index, names in layers_of(weight.layout):
            sums |= {name: _checksum(tensor) for name, tensor in layer_tensors(weight, index, names).items()}
    return fingerprint(model, {name: np.asarray(lanes.addressable_data(0)) for name, lanes in sums.items()})


def require_loaded(model: Model) -> None:
    refuse_foreign_lora(model)
    for weight in weights_of(model):
        value, name = weight.get_raw_value(), model.public_name(next(iter(weight.layout.tensors())))
        shape, value = getattr(value, "shape", None), value.codes if isinstance(value, Quantized) else value
        if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
            raise InvalidArgumentError(
                f"the model holds a {type(value).__name__} in place of {name}; "
                "use a model from load_model, outside jit and with its weights on a device"
            )
        if value.is_deleted():
            raise InvalidArgumentError(
                f"the model's {name} has been deleted, as by a step that it was donated to; "
                "use the weights that the step returned"
            )
        if shape != weight.layout.shape:
            raise InvalidArgumentError(
                f"the model's weight for {name} has shape {shape}, but must keep {weight.layout.shape}"
            )


def layer_tensors(weight: Weight, index: tuple[int, ...], names: Names) -> dict[str, Array]:
    value, layout = jax.tree.map(on_auto_axes, weight.get_raw_value()), weight.layout
    sharding = jax.tree.leaves(value)[0].sharding if layout.num_shards > 1 else None
    parts = in_turn(jax.tree.leaves(value)[0], _unjoined(value, index, Form.of(layout), sharding))
    return {
        name: tensor
        for part_names, part in zip(names, parts, strict=True)
        for name, tensor in zip(part_names, part, strict=True)
    }


@functools.partial(jax.jit, static_argnames=("form", "sharding"))
def _unjoined(value: Any, index: tuple[int, ...], form: Form, sharding: NamedSharding | None) -> list[list[Array]]:
    def layer(array: Array) -> Array:
        shards = array.reshape(form.cuts, -1, *array.shape[1:])
        for at in index:
            shards = lax.dynamic_index_in_dim(shards, at, 1, keepdims=False)
        return shards

    shards = jax.tree.map(layer, value).astype(value.dtype)
    return [[_spread(tensor, sharding) for tensor in part] for part in form.whole(shards)]


@jax.jit
def _checksum(tensor: Array) -> Array:
    return checksums(tensor[None])[0]


def _spread(tensor: Array, sharding: NamedSharding | None) -> Array:
    """Shards a tensor as many ways as its weight, along the first axis that divides evenly."""
    if sharding is None:
        return tensor
    ways = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(tuple(sharding.spec[:1])))
    axis = next((axis for axis, size in enumerate(tensor.shape) if size % ways == 0), None)
    spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, *sharding.spec[:1])
    return lax.with_sharding_constraint(tensor, NamedSharding(sharding.mesh, spec))
