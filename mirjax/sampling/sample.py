"""Picks each row's next token. A costly option sits behind `lax.cond`, and runs only if some row uses it."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from mirjax.fence import fence
from mirjax.params import MOST_TOP_LOGPROBS
from mirjax.sampling.options import Options
from mirjax.sampling.processor import LogitsContext, Processor
from mirjax.sampling.slots import Logits, Slots, adjust

T = TypeVar("T")
_BLOCK = 256
# On narrower rows a TPU sorts in place of its own top-k, which takes seconds to compile.
_TOP_K_WIDTH = 2048


class Sample(NamedTuple):
    """`finite` is False where the model's logits held NaN or infinity; the other fields then mean nothing."""

    token: Int[Array, " rows"]
    logprob: Float[Array, " rows"]
    finite: Bool[Array, " rows"]
    top_tokens: Int[Array, "rows most"]
    top_logprobs: Float[Array, "rows most"]


def no_sample(shape: tuple[int, ...]) -> Sample:
    token, logprob = jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32)
    return Sample(token, logprob, token == 0, *_no_top(shape))


@jax.named_scope("sample")
def sample(
    logits: Logits,
    options: Options,
    slots: Slots,
    slot: Int[Array, " rows"],
    position: Int[Array, " rows"],
    masks: UInt32[Array, "rows words"] | None = None,
    processor: Processor | None = None,
    *,
    exact: bool = False,
) -> Sample:
    """The token for `position`. Its randomness depends on the row's key and that position alone.

    With `exact`, it reports what `scores` gives, at the cost of one more pass over the vocabulary.
    """
    normalizer = jax.nn.logsumexp(logits, axis=-1)
    x, finite = logits, jnp.isfinite(normalizer)
    if processor is not None:
        context = LogitsContext(slots.history[slot], position, options.prompt_length, options.args)
        x = jax.vmap(processor)(logits, context).astype(jnp.float32)
        finite &= jnp.isfinite(jax.nn.logsumexp(x, axis=-1))
    x = _if_any(options.adjusted > 0, lambda x: adjust(x, options, slots, slot, position), x)
    if masks is not None:
        x = _if_any(options.constrained > 0, lambda x: _constrain(x, masks), x)
    random, processed, best = options.temperature > 0, options.processed > 0, _argmax(x)

    def draw(greedy: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weights = distribution(x, options)
        drawn = *_draw(weights, options.key, position), jnp.where(weights > 0, x, jnp.inf).min(-1)
        return jax.tree.map(lambda a, b: jnp.where(random, a, b), drawn, greedy)

    token, logprob, least = _if_any(random, draw, (best, jnp.zeros_like(normalizer), _pick(x, best)))

    def sampled_from() -> Bool[Array, "rows vocab"]:
        return jnp.where(random[:, None], x >= least[:, None], jnp.arange(x.shape[1]) == token[:, None])

    def all_logprobs() -> Logits:
        """What was sampled from is the logits down to the `least` that was kept, so the token's own gives the rest."""
        scaled = (x - _pick(x, token)[:, None]) / jnp.where(random, options.temperature, 1)[:, None] + logprob[:, None]
        kept = sampled_from()
        return jnp.where(processed[:, None], jnp.where(kept, scaled, -jnp.inf), logits - normalizer[:, None])

    if exact:
        shaped = jnp.where(processed[:, None], jnp.where(sampled_from(), x, -jnp.inf), logits)
        every = scores(shaped, jnp.where(processed & random, options.temperature, 1))
        return Sample(token, _pick(every, token), finite, *likeliest(lambda: every, options.top > 0))
    reported = jnp.where(processed, logprob, _pick(logits, token) - normalizer)
    return Sample(token, reported, finite, *likeliest(all_logprobs, options.top > 0))


def scores(logits: Logits, temperature: Float[Array, " rows"]) -> Logits:
    """Log-probabilities, fused with nothing before or after them, so that every program rounds them alike."""
    logits, temperature = fence((logits, temperature))
    scaled = (logits - logits.max(-1, keepdims=True)) / temperature[:, None]
    return fence(scaled - jnp.log(jnp.exp(scaled).sum(-1, keepdims=True)))


def likeliest(logprobs: Callable[[], Logits], wanted: Bool[Array, " rows"]) -> tuple[Array, Array]:
    """Each row's likeliest tokens and their log-probabilities, in order, if any row wants them.

    They lie in as many of the blocks with the highest maxima, so only those are sorted.
    """

    def find() -> tuple[Array, Array]:
        blocks = _in_blocks(logprobs(), -jnp.inf)
        # Ties go to the first, so the padding is never picked.
        maxima = jnp.pad(blocks.max(-1), ((0, 0), (0, -blocks.shape[1] % _TOP_K_WIDTH)), constant_values=-jnp.inf)
        _, best = lax.top_k(maxima, min(MOST_TOP_LOGPROBS, blocks.shape[1]))
        candidates = jnp.take_along_axis(blocks, best[..., None], 1).reshape(len(blocks), -1)
        values, index = lax.top_k(candidates, MOST_TOP_LOGPROBS)
        return jnp.take_along_axis(best, index // _BLOCK, 1) * _BLOCK + index % _BLOCK, values

    return lax.cond(wanted.any(), find, lambda: _no_top(wanted.shape))


def _no_top(shape: tuple[int, ...]) -> tuple[Array, Array]:
    return jnp.zeros((*shape, MOST_TOP_LOGPROBS), jnp.int32), jnp.zeros((*shape, MOST_TOP_LOGPROBS), jnp.float32)


def _constrain(x: Logits, masks: UInt32[Array, "rows words"]) -> Logits:
    """Bit `t % 32` of word `t // 32` allows token `t`. If all that a mask allows are banned, the bans give way."""
    allowed = (masks[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(len(x), -1)[:, : x.shape[1]] > 0
    x = jnp.where(allowed, x, -jnp.inf)
    return jnp.where(allowed & (x.max(-1, keepdims=True) == -jnp.inf), 0, x)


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
