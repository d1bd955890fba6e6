"""Runs a user's `Attention` over a step's spans, with each request's state in its page of a pool.

The pool has an array for each group of layers and each leaf of its state, shaped `[pages, layers, ...]`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.kv_cache.specs import OwnLayers, OwnSpec
from mirjax.models.layers.core import Heads, LayerIndex
from mirjax.types.attention import Attention, AttentionContext, LayerSpec
from mirjax.types.errors import InvalidArgumentError
from mirjax_kernels import RaggedBatch

Leaves = list[Array]
Pool = tuple[tuple[Array, ...], ...]
Inputs = tuple[Heads, Heads, Heads]


def describe(attention: Attention, spec: LayerSpec, numbers: Sequence[int]) -> OwnLayers:
    """Traces `init`, to see what the layers with these `numbers` keep."""
    leaves = jax.eval_shape(lambda: jax.tree.leaves(_first_state(attention, spec)))
    if any(jnp.issubdtype(leaf.dtype, jax.dtypes.extended) for leaf in leaves):
        raise InvalidArgumentError("attention.init must give plain arrays; keep a random key as jax.random.key_data")
    return OwnLayers(spec, tuple(numbers), tuple((leaf.shape, leaf.dtype) for leaf in leaves))


def rehearse(spec: OwnSpec, *, scale: float, sinks: bool) -> None:
    """Traces a prefill and a decode, so that a mistake shows when the engine is built and not as a step that fails."""
    rows = jax.ShapeDtypeStruct((2,), jnp.int32)
    batch = jax.eval_shape(lambda own: RaggedBatch(own, own, own, own[:, None]), rows)
    for layer in (group.spec for group in spec.groups):
        q, kv = (jax.ShapeDtypeStruct((2, n, layer.head_dim), layer.dtype) for n in (layer.heads, layer.kv_heads))
        logits = jax.ShapeDtypeStruct((layer.heads,), layer.dtype) if sinks else None
        for decode in (False, True):
            run = functools.partial(own_attention, spec=spec, scale=scale, window=layer.window, decode=decode)
            jax.eval_shape(run, 0, (q, kv, kv), logits, spec.page_shapes(2), batch)


@functools.partial(jax.jit, static_argnames=("spec", "scale", "window", "decode"))
def own_attention(
    layer: LayerIndex,
    inputs: Inputs,
    sinks: Float[Array, " heads"] | None,
    pool: Pool,
    batch: RaggedBatch,
    *,
    spec: OwnSpec,
    scale: float,
    window: int | None,
    decode: bool,
) -> tuple[Heads, Pool]:
    """`layer` counts among those with this `window`. With `decode`, no span has more than one token.

    A span that starts at position 0 starts from `init`, whatever its page holds. Tokens of no request give zeros.
    """
    index = [group.spec.window for group in spec.groups].index(window)
    group, layers = spec.groups[index], len(spec.groups[index].numbers)
    initial, structure = jax.tree.flatten(_first_state(spec.attention, group.spec))
    number, sinks = jnp.asarray(group.numbers, jnp.int32)[layer], None if sinks is None else sinks.astype(jnp.float32)

    def start(held: Leaves, fresh: Bool[Array, ""]) -> Leaves:
        return [jnp.where(fresh, new, old.view(new.dtype)) for new, old in zip(initial, held, strict=True)]

    def advance(leaves: Leaves, position: Int[Array, ""], token: Inputs) -> tuple[Array, Leaves]:
        context = AttentionContext(position, number, scale, window, sinks)
        return _attend(spec.attention, jax.tree.unflatten(structure, leaves), token, context)

    # With one index for a page and a layer, XLA updates the pool in place.
    flat = [each.reshape(len(each) * layers, *each.shape[2:]) for each in pool[index]]
    places = batch.block_tables[:, 0] * layers + layer
    out, flat = (_side_by_side if decode else _in_turn)(start, advance, inputs, flat, places, batch)
    own = tuple(new.reshape(old.shape) for new, old in zip(flat, pool[index], strict=True))
    return out, (*pool[:index], own, *pool[index + 1 :])


def _side_by_side(
    start: Any, advance: Any, inputs: Inputs, pool: Leaves, places: Int[Array, " rows"], batch: RaggedBatch
) -> tuple[Heads, Leaves]:
    """All requests at once. A row with no token runs as a new request would, and nothing of it is kept."""
    live, tokens = batch.query_lens > 0, batch.query_starts
    positions = jnp.where(live, batch.context_lens - 1, 0)
    held, own = jax.vmap(start)([each[places] for each in pool], positions == 0), tuple(x[tokens] for x in inputs)
    # A loop of one trip, since a CPU ignores a barrier. It would fuse reads of the pool past the write, and so copy it.
    trips = live.any().astype(jnp.int32)
    out, leaves = lax.fori_loop(0, trips, lambda _, old: jax.vmap(advance)(old[1], positions, own), (own[0], held))

    def put(whole: Array, rows: Array, new: Array) -> Array:
        return whole.at[jnp.where(live, rows, len(whole))].set(new.view(whole.dtype), mode="drop")

    pool = [put(whole, places, new) for whole, new in zip(pool, leaves, strict=True)]
    return put(jnp.zeros_like(inputs[0]), tokens, out), pool


def _in_turn(
    start: Any, advance: Any, inputs: Inputs, pool: Leaves, places: Int[Array, " rows"], batch: RaggedBatch
) -> tuple[Heads, Leaves]:
    """One request at a time. Its state leaves the pool once for its whole span, and no other state is touched."""
    (live,) = jnp.nonzero(batch.query_lens, size=len(places))

    def run_span(count: Array, carry: tuple[Heads, Leaves]) -> tuple[Heads, Leaves]:
        (out, pool), row = carry, live[count]
        first, length = batch.query_starts[row], batch.query_lens[row]
        position = batch.context_lens[row] - length

        def run_token(offset: Array, carry: tuple[Heads, Leaves]) -> tuple[Heads, Leaves]:
            own, leaves = advance(carry[1], position + offset, tuple(each[first + offset] for each in inputs))
            return lax.dynamic_update_index_in_dim(carry[0], own, first + offset, 0), leaves

        leaves = start([each[places[row]] for each in pool], position == 0)
        out, leaves = lax.fori_loop(0, length, run_token, (out, leaves))
        pairs = zip(pool, leaves, strict=True)
        return out, [lax.dynamic_update_index_in_dim(old, new.view(old.dtype), places[row], 0) for old, new in pairs]

    return lax.fori_loop(0, jnp.count_nonzero(batch.query_lens), run_span, (jnp.zeros_like(inputs[0]), pool))


def _first_state(attention: Attention, spec: LayerSpec) -> Any:
    try:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), attention.init(spec))
    except Exception as error:  # It is the user's code.
        raise InvalidArgumentError(
            f"attention.init(spec) must give a pytree of arrays, but that raised {error!r:.400}"
        ) from error


def _attend(attention: Attention, state: Any, token: Inputs, context: AttentionContext) -> tuple[Array, Leaves]:
    q, wanted = token[0], _outline(state)
    try:
        # As in the model's own matmuls, which an accelerator would otherwise round.
        with jax.default_matmul_precision("highest" if q.dtype == jnp.float32 else "default"):
            result = attention.attend(state, *token, context)
    except Exception as error:
        raise InvalidArgumentError(
            "attention.attend(state, q, k, v, context) must be a function that JAX can trace, also under vmap, "
            f"but it raised {error!r:.400}"
        ) from error
    out = result[0] if isinstance(result, tuple | list) and len(result) == 2 else None
    if not isinstance(out, jax.Array) or out.shape != q.shape or not jnp.issubdtype(out.dtype, jnp.floating):
        raise InvalidArgumentError(
            f"attention.attend must return (out, state), where out has floats in the shape {list(q.shape)} of q, "
            f"but it returns {_outline(result)!r:.300}"
        )
    if jax.tree.flatten(given := _outline(result[1])) != jax.tree.flatten(wanted):
        raise InvalidArgumentError(
            f"attention.attend must keep the state as init made it, {wanted!r:.300}, but it returns {given!r:.300}"
        )
    return out.astype(q.dtype), [jnp.asarray(leaf, leaf.dtype) for leaf in jax.tree.leaves(result[1])]


def _outline(tree: Any) -> Any:
    """With each array as its dtype and shape."""
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else type(x).__name__, tree)
