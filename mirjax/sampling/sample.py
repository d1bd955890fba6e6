"""Picks each row's next token. A costly option sits behind `lax.cond`, and runs only if some row uses it."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.sampling.options import Options
from mirjax.sampling.slots import Logits, Slots, adjust

T = TypeVar("T")
_BLOCK = 256


class Sample(NamedTuple):
    """`finite` is False where the model's logits held NaN or infinity; the other fields then mean nothing."""

    token: Int[Array, " rows"]
    logprob: Float[Array, " rows"]
    finite: Bool[Array, " rows"]


def sample(
    logits: Logits, options: Options, slots: Slots, slot: Int[Array, " rows"], position: Int[Array, " rows"]
) -> Sample:
    """The token for `position`. Its randomness depends on the row's key and that position alone."""
    normalizer = jax.nn.logsumexp(logits, axis=-1)
    x = _if_any(options.adjusted > 0, lambda x: adjust(x, options, slots, slot, position), logits)
    greedy = _argmax(x), jnp.zeros_like(normalizer)
    random = options.temperature > 0

    def draw(greedy: tuple[Array, Array]) -> tuple[Array, Array]:
        drawn = _draw(distribution(x, options), options.key, position)
        return jax.tree.map(lambda a, b: jnp.where(random, a, b), drawn, greedy)

    token, processed = _if_any(random, draw, greedy)
    logprob = jnp.where(options.processed > 0, processed, _pick(logits, token) - normalizer)
    return Sample(token, logprob, jnp.isfinite(normalizer))


def distribution(logits: Logits, options: Options) -> Float[Array, "rows vocab"]:
    """Unnormalised probabilities after the temperature, top-k, top-p and min-p. The likeliest token has 1."""
    random = options.temperature > 0
    weights = jnp.exp((logits - logits.max(-1, keepdims=True)) / jnp.where(random, options.temperature, 1)[:, None])
    has_k, has_p = random & (options.top_k > 0), random & (options.top_p < 1)

    def top_k(weights: Array) -> Array:
        return jnp.where(_likeliest(logits, jnp.ones(()), options.top_k) | ~has_k[:, None], weights, 0)

    def top_p(weights: Array) -> Array:
        return jnp.where(_likeliest(logits, weights, options.top_p * weights.sum(-1)) | ~has_p[:, None], weights, 0)

    weights = _if_any(has_p, top_p, _if_any(has_k, top_k, weights))
    return jnp.where(weights >= options.min_p[:, None], weights, 0)


def _likeliest(logits: Logits, weights: Array, total: Array) -> Bool[Array, "rows vocab"]:
    """The fewest highest logits whose weights add up to `total`, and ties with them.

    It finds the threshold a bit at a time, on integers in the floats' order. That is far cheaper than a sort.
    """
    bits = lax.bitcast_convert_type(jnp.where(logits == 0, 0, logits), jnp.uint32)
    ranks = jnp.where(bits >> 31 == 1, ~bits, bits | jnp.uint32(1 << 31))

    def try_bit(index: Array, threshold: Array) -> Array:
        raised = threshold | (jnp.uint32(1 << 31) >> index.astype(jnp.uint32))
        return jnp.where(jnp.where(ranks >= raised[:, None], weights, 0).sum(-1) >= total, raised, threshold)

    return ranks >= lax.fori_loop(0, 32, try_bit, jnp.zeros(len(logits), jnp.uint32))[:, None]


def _draw(
    weights: Float[Array, "rows vocab"], key: Array, position: Int[Array, " rows"]
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """A token and its log-probability, by the Gumbel-max trick twice: for a block, and then within it.

    That is exact, and needs hundreds of random numbers where one level needs one for each token.
    """
    blocks = _in_blocks(weights, 0)
    masses = blocks.sum(-1)

    def noise(key: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (_BLOCK + masses.shape[1],), jnp.float32)

    gumbel = jax.vmap(noise)(key, position)
    block = lax.argmax(jnp.log(masses) + gumbel[:, _BLOCK:], 1, jnp.int32)
    inner = jnp.log(_pick(blocks, block))
    offset = lax.argmax(inner + gumbel[:, :_BLOCK], 1, jnp.int32)
    return block * _BLOCK + offset, _pick(inner, offset) - jnp.log(masses.sum(-1))


def _argmax(x: Logits) -> Int[Array, " rows"]:
    """In two levels, since a CPU takes a maximum many times faster than its index."""
    blocks = _in_blocks(x, -jnp.inf)
    block = lax.argmax(blocks.max(-1), 1, jnp.int32)
    return block * _BLOCK + lax.argmax(_pick(blocks, block), 1, jnp.int32)


def _in_blocks(x: Logits, fill: float) -> Float[Array, "rows blocks block"]:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % _BLOCK)), constant_values=fill).reshape(len(x), -1, _BLOCK)


def _pick(x: Array, index: Int[Array, " rows"]) -> Array:
    return x[jnp.arange(len(x)), index]


def _if_any(rows: Bool[Array, " rows"], change: Callable[[T], T], value: T) -> T:
    return lax.cond(rows.any(), change, lambda same: same, value)
