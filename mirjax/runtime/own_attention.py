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
    """Traces `init`, to find the shapes of the state that the layers with these `numbers` keep."""
    leaves = jax.eval_shape(lambda: jax.tree.leaves(_first_state(attention, spec)))
    if any(jnp.issubdtype(leaf.dtype, jax.dtypes.extended) for leaf in leaves):
        raise InvalidArgumentError("attention.init must give plain arrays; keep a random key as jax.random.key_data")
    return OwnLayers(spec, tuple(numbers), tuple((leaf.shape, leaf.dtype) for leaf in leaves))


def rehearse(spec: OwnSpec, *, scale: float, sinks: bool) -> None:
    """Traces a prefill and a decode, so that a mistake raises when the engine is built, not in a step."""
    rows = jax.ShapeDtypeStruct((2,), jnp.int32)
    batch = jax.eval_shape(lambda column: RaggedBatch(column, column, column, column[:, None]), rows)
    for layer in (group.spec for group in spec.groups):
        q, kv = (jax.ShapeDtypeStruct((2, n, layer.head_dim), layer.dtype) for n in (layer.heads, layer.kv_heads))
        logits = jax.ShapeDtypeStruct((layer.heads,), layer.dtype) if sinks else None
        for decode in (False, True):
            run = functools.partial(own_attention, spec=spec, scale=scale, window=layer.window, decode=decode)
            jax.eval_shape(run, 0, (q, kv, kv), logits, spec.page_shapes(2), batch)


@functools.partial(jax.jit, static_argnames=("spec", "scale", "window", "soft_cap", "decode"))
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
    soft_cap: float | None = None,
) -> tuple[Heads, Pool]:
    """Runs the custom attention of one layer.

    `layer` counts among the layers with this `window`. With `decode`, no span has more than one token.

    A span that starts at position 0 starts from `init`, whatever its page holds. Tokens of no request give zeros.
    """
    index = [group.spec.window for group in spec.groups].index(window)
    group, layers = spec.groups[index], len(spec.groups[index].numbers)
    initial, structure = jax.tree.flatten(_first_state(spec.attention, group.spec))
    number, sinks = jnp.asarray(group.numbers, jnp.int32)[layer], None if sinks is None else sinks.astype(jnp.float32)

    def start(held: Leaves, fresh: Bool[Array, ""]) -> Leaves:
        return [jnp.where(fresh, new, old.view(new.dtype)) for new, old in zip(initial, held, strict=True)]

    def advance(leaves: Leaves, position: Int[Array, ""], token: Inputs) -> tuple[Array, Leaves]:
        context = AttentionContext(position, number, scale, window, sinks, soft_cap)
        return _attend(spec.attention, jax.tree.unflatten(structure, leaves), token, context)

    # With one index for a page and a layer, XLA updates the pool in place.
    flat = [leaf.reshape(len(leaf) * layers, *leaf.shape[2:]) for leaf in pool[index]]
    places = batch.block_tables[:, 0] * layers + layer
    out, flat = (_decode_batched if decode else _prefill_sequential)(start, advance, inputs, flat, places, batch)
    updated = tuple(new.reshape(old.shape) for new, old in zip(flat, pool[index], strict=True))
    return out, (*pool[:index], updated, *pool[index + 1 :])


def _decode_batched(
    start: Any, advance: Any, inputs: Inputs, pool: Leaves, places: Int[Array, " rows"], batch: RaggedBatch
) -> tuple[Heads, Leaves]:
    """Decodes all requests at once under `vmap`. An empty row runs as a new request, and its result is dropped."""
    live, tokens = batch.query_lens > 0, batch.query_starts
    positions = jnp.where(live, batch.context_lens - 1, 0)
    held = jax.vmap(start)([leaf[places] for leaf in pool], positions == 0)
    row_inputs = tuple(x[tokens] for x in inputs)
    # A one-iteration loop, as a CPU ignores a barrier. Otherwise XLA fuses the pool's reads past the write, and copies
    # the pool.
    trips = live.any().astype(jnp.int32)
    out, leaves = lax.fori_loop(
        0, trips, lambda _, old: jax.vmap(advance)(old[1], positions, row_inputs), (row_inputs[0], held)
    )

    def put(whole: Array, rows: Array, new: Array) -> Array:
        return whole.at[jnp.where(live, rows, len(whole))].set(new.view(whole.dtype), mode="drop")

    pool = [put(whole, places, new) for whole, new in zip(pool, leaves, strict=True)]
    return put(jnp.zeros_like(inputs[0]), tokens, out), pool


def _prefill_sequential(
    start: Any, advance: Any, inputs: Inputs, pool: Leaves, places: Int[Array, " rows"], batch: RaggedBatch
) -> tuple[Heads, Leaves]:
    """Prefills one request at a time. Its state is read from the pool once per span, and no other state is touched."""
    (live,) = jnp.nonzero(batch.query_lens, size=len(places))

    def run_span(count: Array, carry: tuple[Heads, Leaves]) -> tuple[Heads, Leaves]:
        (out, pool), row = carry, live[count]
        first, length = batch.query_starts[row], batch.query_lens[row]
        position = batch.context_lens[row] - length

        def run_token(offset: Array, carry: tuple[Heads, Leaves]) -> tuple[Heads, Leaves]:
            token_out, leaves = advance(carry[1], position + offset, tuple(x[first + offset] for x in inputs))
            return lax.dynamic_update_index_in_dim(carry[0], token_out, first + offset, 0), leaves

        leaves = start([leaf[places[row]] for leaf in pool], position == 0)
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
    """The tree with each array replaced by its dtype and shape, as text."""
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else type(x).__name__, tree)
