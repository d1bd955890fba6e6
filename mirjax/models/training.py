"""A decoder's forward pass over a batch, as a trainer calls it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from mirjax.models.dense import DenseMemory
from mirjax.models.layers import Hidden
from mirjax.types.errors import InvalidArgumentError

if TYPE_CHECKING:
    from mirjax.models.decoder import Decoder


def forward(
    model: "Decoder", end: Callable[["Decoder", Hidden], Array], tokens: Any, positions: Any, segment_ids: Any
) -> Float[Array, "*batch length outputs"]:
    """`end` takes the last layer's output to the result."""
    if model.split.size > 1:
        raise InvalidArgumentError("this model is split for an engine; train one from load_model")
    inputs = _checked(model.config.vocab_size, tokens=tokens, positions=positions, segment_ids=segment_ids)
    graph, state = nnx.split(model)

    def run(state: nnx.State, inputs: list[Any]) -> Array:
        model = nnx.merge(graph, state)
        return end(model, _hidden(model, *inputs)).reshape(*jnp.shape(inputs[0]), -1)

    types = map(jax.typeof, jax.tree.leaves((state, inputs)))
    if mesh := next((each.sharding.mesh for each in types if each.sharding.mesh.explicit_axes), None):
        # Explicit axes would need a rule at every gather and reshape. The result is cut as the tokens are.
        spec = PartitionSpec(*jax.typeof(inputs[0]).sharding.spec)
        run = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=NamedSharding(mesh, spec))
    return run(state, inputs)


def _hidden(model: "Decoder", tokens: Any, positions: Array | None, segment_ids: Array | None) -> Hidden:
    ids = jnp.atleast_2d(jnp.zeros(tokens.shape, int) if segment_ids is None else segment_ids)
    columns = jnp.arange(ids.shape[1])
    starts = lax.cummax(jnp.where(ids != jnp.roll(ids, 1, axis=1), columns, 0), axis=1)
    positions = columns - starts if positions is None else positions
    lasts = None
    if not model.config.causal:
        lasts = lax.cummin(jnp.where(ids != jnp.roll(ids, -1, axis=1), columns, columns[-1]), axis=1, reverse=True)
    recurrence = next((layer.recurrence.spec for layer in model.config.layers if layer.recurrence), None)
    memory = DenseMemory(starts, recurrence, lasts)
    return model.hidden(tokens.ravel(), positions.ravel(), memory, live=ids.ravel() >= 0, training=True)[0]


def _checked(vocab_size: int, **given: Any) -> list[Array | None]:
    arrays: dict[str, Any] = {name: None if each is None else _integers(name, each) for name, each in given.items()}
    shape = np.shape(arrays["tokens"])
    if len(shape) not in (1, 2) or 0 in shape:
        raise InvalidArgumentError(f"tokens must be [batch, length] or [length] and not empty, but are {shape}")
    for name, each in arrays.items():
        if each is not None and each.shape != shape:
            raise InvalidArgumentError(f"{name} must have the shape of the tokens, {shape}, but have {each.shape}")
    if isinstance(tokens := arrays["tokens"], np.ndarray) and tokens.max() >= vocab_size:
        raise InvalidArgumentError(f"token {tokens.max()} is outside the vocabulary of {vocab_size}")
    return [None if each is None else jnp.asarray(each) for each in arrays.values()]


def _integers(name: str, value: Any) -> Any:
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError as error:
        raise InvalidArgumentError(f"the rows of {name} differ in length; pad them, or pack them") from error
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise InvalidArgumentError(f"{name} must be integers, but are {array.dtype}")
    return array
