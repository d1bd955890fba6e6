"""A decoder's differentiable forward pass over a batch of whole sequences, with no KV cache."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from mirjax.config.parallel import Split
from mirjax.kv_cache.specs import RecurrentSpec
from mirjax.models.config import ModelConfig
from mirjax.models.layers.core import Heads, Hidden, LayerIndex, Memory
from mirjax.types.errors import InvalidArgumentError
from mirjax_kernels.recurrent.whole import whole_sequences

# Attention takes this many queries at a time, and the backward pass recomputes their scores.
_QUERIES = 512


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseMemory:
    """A `Memory` that caches nothing. Its tokens are the rows of a `[batch, length]` array, flattened.

    Attributes:
        starts: For every token, the column of its segment's first token.
        recurrence: The sizes of the recurrent layers, if there are any.
        lasts: In a bidirectional model, the column of its segment's last token.
    """

    starts: Int[Array, "batch length"]
    recurrence: RecurrentSpec | None = dataclasses.field(metadata={"static": True})
    lasts: Int[Array, "batch length"] | None = None

    def attend(
        self,
        layer: LayerIndex,
        q: Heads,
        k: Heads,
        v: Heads,
        *,
        scale: float,
        window: int | None = None,
        sinks: Float[Array, " heads"] | None = None,
        kept_q: Heads | None = None,
    ) -> tuple[Heads, "DenseMemory"]:
        (batch, length), kv_heads = self.starts.shape, k.shape[1]
        blocks = -(-length // _QUERIES)
        size = -(-length // blocks)
        # How many keys a query sees before itself and after.
        if self.lasts is None:
            before, after = (window or length) - 1, 0
        else:
            before = after = length if window is None else window
        seen = min(length, before + size + after)
        k, v = (array.reshape(batch, length, kv_heads, -1) for array in (k, v))
        precision = lax.Precision.HIGHEST if q.dtype == jnp.float32 else None
        dot = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)

        def in_blocks(array: Array) -> Array:
            """Pads the last block with copies of the last token, so that every query has a key to attend to."""
            padded = jnp.pad(array, [(0, 0), (0, blocks * size - length), *[(0, 0)] * (array.ndim - 2)], mode="edge")
            return einops.rearrange(padded, "b (block q) ... -> block b q ...", q=size)

        def run(block: tuple[Array, ...]) -> Array:
            queries, columns, oldest, newest = block
            first = jnp.clip(columns[0, -1] + after + 1 - seen, 0, length - seen)
            keys, values = (lax.dynamic_slice_in_dim(array, first, seen, 1) for array in (k, v))
            key_columns = first + jnp.arange(seen)
            visible = ((key_columns >= oldest[..., None]) & (key_columns <= newest[..., None]))[:, None, None]
            scores = jnp.where(visible, dot("bqhgd,bkhd->bhgqk", queries, keys) * scale, -jnp.inf)
            total = jax.nn.logsumexp(scores, -1, keepdims=True)
            total = total if sinks is None else jnp.logaddexp(total, sinks.reshape(kv_heads, -1, 1, 1))
            return dot("bhgqk,bkhd->bqhgd", jnp.exp(scores - total).astype(v.dtype), values).astype(q.dtype)

        columns = jnp.arange(length)[None]
        newest = columns if self.lasts is None else jnp.minimum(self.lasts, columns + after)
        queries = q.reshape(batch, length, kv_heads, -1, q.shape[-1])
        inputs = queries, columns, jnp.maximum(self.starts, columns - before), newest
        out = lax.map(jax.checkpoint(run) if blocks > 1 else run, tuple(map(in_blocks, inputs)))
        return einops.rearrange(out, "block b q ... -> b (block q) ...")[:, :length].reshape(q.shape), self

    def recur(
        self,
        layer: LayerIndex,
        x: Float[Array, "tokens channels"],
        log_decay: Float[Array, "tokens heads"],
        beta: Float[Array, "tokens heads"],
        conv_weight: Float[Array, "taps channels"],
    ) -> tuple[Heads, "DenseMemory"]:
        spec, inputs = self.recurrence, (array.reshape(*self.starts.shape, -1) for array in (x, log_decay, beta))
        assert spec is not None
        earlier = jnp.arange(self.starts.shape[1]) - self.starts
        out = whole_sequences(tuple(inputs), conv_weight, earlier, key_dim=spec.key_dim, value_dim=spec.value_dim)
        return out.reshape(len(x), *out.shape[2:]), self


class Trainable(Protocol):
    """What `forward` needs of a decoder."""

    config: ModelConfig
    split: Split

    def hidden(
        self, tokens: Array, positions: Array, memory: Memory, *, live: Array | None, training: bool
    ) -> tuple[Hidden, Memory]: ...


Module = TypeVar("Module", bound=Trainable)


def forward(
    model: Module, head: Callable[[Module, Hidden], Array], tokens: Any, positions: Any, segment_ids: Any
) -> Float[Array, "*batch length outputs"]:
    """Checks the inputs, runs the blocks, and applies `head` to the last block's output."""
    if model.split.size > 1:
        raise InvalidArgumentError("this model is split for an engine; train one from load_model")
    inputs = _checked(model.config.vocab_size, tokens=tokens, positions=positions, segment_ids=segment_ids)
    graph, state = nnx.split(model)

    def run(state: nnx.State, inputs: list[Any]) -> Array:
        model = nnx.merge(graph, state)
        return head(model, _hidden(model, *inputs)).reshape(*jnp.shape(inputs[0]), -1)

    types = map(jax.typeof, jax.tree.leaves((state, inputs)))
    if mesh := next((leaf.sharding.mesh for leaf in types if leaf.sharding.mesh.explicit_axes), None):
        # Explicit axes would need a rule at every gather and reshape. The result is sharded as the tokens are.
        spec = PartitionSpec(*jax.typeof(inputs[0]).sharding.spec)
        run = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=NamedSharding(mesh, spec))
    return run(state, inputs)


def _hidden(model: Trainable, tokens: Any, positions: Array | None, segment_ids: Array | None) -> Hidden:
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
    arrays: dict[str, Any] = {name: None if array is None else _integers(name, array) for name, array in given.items()}
    shape = np.shape(arrays["tokens"])
    if len(shape) not in (1, 2) or 0 in shape:
        raise InvalidArgumentError(f"tokens must be [batch, length] or [length] and not empty, but are {shape}")
    for name, array in arrays.items():
        if array is not None and array.shape != shape:
            raise InvalidArgumentError(f"{name} must have the shape of the tokens, {shape}, but have {array.shape}")
    if isinstance(tokens := arrays["tokens"], np.ndarray) and tokens.max() >= vocab_size:
        raise InvalidArgumentError(f"token {tokens.max()} is outside the vocabulary of {vocab_size}")
    return [None if array is None else jnp.asarray(array) for array in arrays.values()]


def _integers(name: str, value: Any) -> Any:
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError as error:
        raise InvalidArgumentError(f"the rows of {name} differ in length; pad them, or pack them") from error
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise InvalidArgumentError(f"{name} must be integers, but are {array.dtype}")
    return array
