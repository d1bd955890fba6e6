"""A decoder's differentiable forward pass over a batch of whole sequences: logits, log-probabilities and routing.

A model may have an `exact` forward pass, which is a deterministic engine's. That then gives the values, and the pass
here gives only their gradient.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from mirjax.models.hooks.routing import Routing, experts_in, routing_shape
from mirjax.models.hooks.sites import Hook
from mirjax.models.layers.dense_memory import DenseMemory
from mirjax.models.layers.lora import refuse_foreign_lora
from mirjax.types.errors import InvalidArgumentError

States = Float[Array, "batch length width"]
# The logits of a batch are computed in at least so many chunks, and none has more than about so many tokens.
_FEWEST_CHUNKS, _MOST_CHUNK_TOKENS = 16, 1024


class Sequences(NamedTuple):
    """The arguments of a forward pass. They have the caller's shape until `in_rows` gives them a batch axis."""

    tokens: Int[Array, "*batch length"]
    positions: Int[Array, "*batch length"] | None
    segment_ids: Int[Array, "*batch length"] | None
    experts: Int[Array, "*batch length layers chosen"] | None

    @staticmethod
    def checked(model: Any, tokens: Any, positions: Any, segment_ids: Any, routed_experts: Any) -> "Sequences":
        if model.split.size > 1:
            raise InvalidArgumentError("this model is split for an engine; train one from load_model")
        refuse_foreign_lora(model)
        tokens = _integers("tokens", tokens)
        if tokens.ndim not in (1, 2) or 0 in tokens.shape:
            raise InvalidArgumentError(
                f"tokens must be [batch, length] or [length] and not empty, but are {tokens.shape}"
            )
        if isinstance(tokens, np.ndarray) and tokens.max() >= (size := model.config.vocab_size):
            raise InvalidArgumentError(f"token {tokens.max()} is outside the vocabulary of {size}")
        unpacked = positions is None and segment_ids is None
        if unpacked and model.abilities.absolute_positions and tokens.shape[-1] > model.config.context:
            raise InvalidArgumentError(
                f"the rows have {tokens.shape[-1]} tokens, but the model knows {model.config.context} positions; "
                "shorten them"
            )
        return Sequences(
            jnp.asarray(tokens),
            _like_tokens("positions", positions, tokens.shape),
            _like_tokens("segment_ids", segment_ids, tokens.shape),
            None if routed_experts is None else _routed_experts(model, routed_experts, tokens.shape),
        )

    @property
    def ids(self) -> Int[Array, "batch length"]:
        """Each token's segment. That of padding is negative, as it is for a negative token."""
        return jnp.where(self.tokens < 0, -1, 0 if self.segment_ids is None else self.segment_ids.astype(jnp.int32))

    @property
    def live(self) -> Bool[Array, "batch length"]:
        return self.ids >= 0

    @property
    def starts(self) -> Int[Array, "batch length"]:
        """For every token, the column of its segment's first token."""
        ids = self.ids
        return lax.cummax(jnp.where(ids != jnp.roll(ids, 1, axis=1), jnp.arange(ids.shape[1]), 0), axis=1)

    @property
    def offsets(self) -> Int[Array, "batch length"]:
        """For every token, how many tokens of its segment come before it."""
        return jnp.arange(self.tokens.shape[1]) - self.starts

    @property
    def rotary(self) -> Int[Array, "batch length"]:
        return self.offsets if self.positions is None else self.positions


def logits_of(model: Any, given: Sequences) -> Float[Array, "*batch length vocab"]:
    def run(model: Any, rows: Sequences) -> Array:
        exact, rows = _exactly(model, rows, "logits")
        states = run_blocks(model, rows)[0]
        return _with_gradient(exact, model.logits(states.reshape(rows.tokens.size, -1)).reshape(*states.shape[:2], -1))

    return in_rows(run, model, given)


def states_of(model: Any, given: Sequences) -> Float[Array, "*batch length width"]:
    def run(model: Any, rows: Sequences) -> Array:
        exact, rows = _exactly(model, rows, "states")
        return _with_gradient(exact, run_blocks(model, rows)[0])

    return in_rows(run, model, given)


def routing_of(model: Any, given: Sequences) -> Int[Array, "*batch length layers chosen"]:
    def run(model: Any, rows: Sequences) -> Array:
        rows = _exactly(model, rows, "states")[1]
        experts: Any = rows.experts
        if model.exact is None:
            collecting = (Routing.collecting(model.config, rows.tokens.size),) if experts is None else ()
            experts = experts_in(run_blocks(model, rows, collecting)[1])
            experts = experts.reshape(*rows.tokens.shape, *experts.shape[1:])
        return jnp.where(rows.live[..., None, None], experts, -1)

    _require_routing(model)
    return in_rows(run, model, given)


def logprobs_of(model: Any, given: Sequences, temperature: Any) -> Float[Array, "*batch length"]:
    def run(model: Any, rows: Sequences, temperatures: Array) -> Array:
        # Column `n` predicts the token of column `n + 1`.
        targets, temperatures = jnp.roll(rows.tokens, -1, axis=1), jnp.roll(temperatures, -1, axis=1)
        exact, rows = _exactly(model, rows, "logprobs", targets, temperatures)
        logprobs = _with_gradient(exact, _in_chunks(model, run_blocks(model, rows)[0], targets, temperatures))
        return jnp.where(rows.live & (rows.offsets > 0), jnp.roll(logprobs, 1, axis=1), 0)

    if not model.config.causal:
        raise InvalidArgumentError("this model attends in both directions, so it has no log-probabilities; use states")
    return in_rows(run, model, given, _temperatures(temperature, given.tokens.shape))


def in_rows(run: Callable[..., Any], model: Any, given: Sequences, *by_token: Array) -> Any:
    """Calls `run` on inputs that have a batch axis, with every axis of a mesh left to the compiler."""
    graph, state = nnx.split(model)

    def with_batch(state: nnx.State, inputs: tuple[Any, ...]) -> Any:
        if given.tokens.ndim == 2:
            return run(nnx.merge(graph, state), *inputs)
        outputs = run(nnx.merge(graph, state), *jax.tree.map(lambda array: array[None], inputs))
        return jax.tree.map(lambda array: array[0], outputs)

    inputs = given, *by_token
    types = map(jax.typeof, jax.tree.leaves((state, inputs)))
    if mesh := next((leaf.sharding.mesh for leaf in types if leaf.sharding.mesh.explicit_axes), None):
        # Explicit axes would need a rule at every gather and reshape. The result is sharded as the tokens are.
        sharding = NamedSharding(mesh, PartitionSpec(*jax.typeof(given.tokens).sharding.spec))
        return jax.sharding.auto_axes(with_batch, axes=mesh.explicit_axes, out_sharding=sharding)(state, inputs)
    return with_batch(state, inputs)


def run_blocks(model: Any, rows: Sequences, hooks: tuple[Hook, ...] = ()) -> tuple[States, tuple[Any, ...]]:
    """The last block's output, and the hooks afterwards. One that replays `rows.experts` follows those given."""
    ids, shape, lasts = rows.ids, rows.tokens.shape, None
    if not model.config.causal:
        columns = jnp.arange(shape[1])
        lasts = lax.cummin(jnp.where(ids != jnp.roll(ids, -1, axis=1), columns, columns[-1]), axis=1, reverse=True)
    if rows.experts is not None:
        hooks += (Routing.replaying(model.config, rows.experts),)
    recurrence = next((layer.recurrence.spec for layer in model.config.layers if layer.recurrence), None)
    memory = DenseMemory(rows.starts, recurrence, lasts, hooks, _shared_kv(model, rows.tokens.size))
    flat = rows.tokens.ravel(), rows.rotary.ravel()
    states, memory = model.hidden(*flat, memory, live=rows.live.ravel(), training=True)
    if model.abilities.absolute_positions:
        # Traced positions cannot be refused, and a lookup past the table's end would give its last row.
        states = jnp.where(((flat[1] < model.config.context) | ~rows.live.ravel())[:, None], states, jnp.nan)
    return states.reshape(*shape, -1), memory.hooks


def _shared_kv(model: Any, tokens: int) -> dict[int, tuple[Array, Array]]:
    """Room for the K and V that later layers share. A scan over layers needs it from the start."""
    shapes = {layer.window or 0: model.config.of_layer(layer) for layer in model.config.layers if layer.shares_kv}
    zeros = {
        window: jnp.zeros((tokens, shape.kv_heads, shape.head_dim), model.embedding.dtype)
        for window, shape in shapes.items()
    }
    return {window: (array, array) for window, array in zeros.items()}


def _in_chunks(model: Any, states: States, targets: Array, temperatures: Array) -> Float[Array, "batch length"]:
    """The targets' log-probabilities. A chunk has some columns of every row, so a sharded batch stays sharded."""
    batch, length = targets.shape
    columns = max(min(math.ceil(length / _FEWEST_CHUNKS), _MOST_CHUNK_TOKENS // batch), 1)
    graph, state = nnx.split(model)

    def chunks(array: Array) -> Array:
        padded = jnp.pad(array, [(0, 0), (0, -length % columns), *[(0, 0)] * (array.ndim - 2)], mode="edge")
        return einops.rearrange(padded, "b (chunk c) ... -> chunk (b c) ...", c=columns)

    @jax.checkpoint
    def of_chunk(chunk: tuple[Array, Array, Array]) -> Array:
        rows, tokens, divisors = chunk
        logits = nnx.merge(graph, state).logits(rows) / divisors[:, None]
        picked = jnp.where(tokens[:, None] == jnp.arange(logits.shape[1]), logits, 0).sum(1)
        return picked - jax.nn.logsumexp(logits, axis=1)

    logprobs = lax.map(of_chunk, (chunks(states), chunks(targets), chunks(temperatures)))
    return einops.rearrange(logprobs, "chunk (b c) -> b (chunk c)", c=columns)[:, :length]


def _exactly(model: Any, rows: Sequences, head: str, *by_token: Array) -> tuple[Array | None, Sequences]:
    """The exact values, if the model has such a pass, and the inputs on which the usual pass takes the same experts."""
    if model.exact is None:
        return None, rows
    values, experts = model.exact(model, rows, head, *by_token)
    return values, rows._replace(experts=experts)


def _with_gradient(exact: Array | None, usual: Array) -> Array:
    return usual if exact is None else _value_and_gradient(exact, usual)


@jax.custom_jvp
def _value_and_gradient(exact: Array, usual: Array) -> Array:
    """The value of `exact` with the gradient of `usual`. If no gradient is taken, the compiler drops `usual`."""
    return exact


_value_and_gradient.defjvp(lambda values, tangents: (_value_and_gradient(*values), tangents[1]))


def _integers(name: str, value: Any) -> Any:
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError as error:
        raise InvalidArgumentError(f"the rows of {name} differ in length; pad them, or pack them") from error
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise InvalidArgumentError(f"{name} must be integers, but are {array.dtype}")
    return array


def _like_tokens(name: str, value: Any, shape: tuple[int, ...]) -> Array | None:
    if value is None:
        return None
    if (array := _integers(name, value)).shape != shape:
        raise InvalidArgumentError(f"{name} must have the shape of the tokens, {shape}, but have {array.shape}")
    return jnp.asarray(array)


def _require_routing(model: Any) -> tuple[int, int]:
    if (shape := routing_shape(model.config)) is None:
        raise InvalidArgumentError("this model has no routed experts, so it has no routing to give or to replay")
    return shape


def _routed_experts(model: Any, value: Any, shape: tuple[int, ...]) -> Array:
    """A completion has none for its last token, which the engine never ran. So they may be one column short."""
    experts, wanted = _integers("routed_experts", value), (*shape, *_require_routing(model))
    if experts.shape not in (wanted, (*shape[:-1], shape[-1] - 1, *wanted[-2:])):
        raise InvalidArgumentError(
            f"routed_experts must have the shape {wanted}, or one token fewer, but have {experts.shape}; pad with -1"
        )
    count = min(layer.experts.count for layer in model.config.layers if layer.experts)
    if isinstance(experts, np.ndarray) and experts.max(initial=0) >= count:
        raise InvalidArgumentError(f"routed_experts name the expert {experts.max()}, but the model has {count}")
    padding = [(0, full - given) for full, given in zip(wanted, experts.shape, strict=True)]
    return jnp.pad(jnp.asarray(experts, jnp.int32), padding, constant_values=-1)


def _temperatures(value: Any, shape: tuple[int, ...]) -> Array:
    """A traced temperature can be checked only for its shape."""
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value, np.float32)
        temperatures = jnp.broadcast_to(array, shape).astype(jnp.float32)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"temperature must be a number, or broadcast to the tokens' shape {shape}, but is {value!r:.80}"
        ) from error
    if isinstance(array, np.ndarray) and not ((array > 0) & np.isfinite(array)).all():
        raise InvalidArgumentError(f"temperature must be finite and above 0, but is {value!r:.80}")
    return temperatures
