"""Draws a token under the temperature, top-k, top-p and min-p, with no sort."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.sampling.noise import Key, fold_in, gumbel
from mirjax.sampling.options import Options
from mirjax.sampling.rows import BLOCK, Blocks, argmax, block_sums, if_any, pick
from mirjax.sampling.threshold import threshold

Masses = Float[Array, "rows blocks"]
ByRow = Float[Array, " rows"]


class Drawn(NamedTuple):
    """A token, its log-probability, and the least logit that it could have had. Only `processed` rows get those two."""

    token: Int[Array, " rows"]
    logprob: ByRow
    least: ByRow


class _Attempt(NamedTuple):
    """The rows that are `open` draw again, from the logits above that of their `token`. Those have these `masses`."""

    open: Bool[Array, " rows"]
    key: Key
    masses: Masses
    token: Int[Array, " rows"]
    logit: ByRow


def draw(x: Blocks, options: Options, position: Int[Array, " rows"]) -> Drawn:
    """Greedy rows take the likeliest."""
    best, peak = argmax(x)
    greedy, random = Drawn(best, jnp.zeros_like(peak), peak), options.temperature > 0
    return lax.cond(random.any(), lambda: _draw_random(x, greedy, options, position), lambda: greedy)


def _draw_random(x: Blocks, greedy: Drawn, options: Options, position: Int[Array, " rows"]) -> Drawn:
    """Top-p and min-p go by rejection: if they exclude the token that was drawn, it draws from the likelier ones.

    Those still include all that may be drawn, so the result is exact. An attempt is one pass, and most rows need one.
    """
    random, peak = options.temperature > 0, greedy.least
    temperature = jnp.where(random, options.temperature, 1)
    has_k, has_p = random & (options.top_k > 0) & (options.top_k < x[0].size), random & (options.top_p < 1)
    kth = threshold(x, jnp.ones((), jnp.float32), options.top_k.astype(jnp.float32), peak, has_k)
    weights = jnp.where(x >= _wide(kth), jnp.exp((x - _wide(peak)) * _wide(1 / temperature)), 0)
    masses = block_sums(weights)
    nucleus = jnp.where(has_p, options.top_p * masses.sum(-1), jnp.inf)
    least = jnp.maximum(kth, peak + temperature * jnp.log(options.min_p))

    def attempt(last: _Attempt) -> _Attempt:
        """Gumbel-max twice, for a block and within it, needs hundreds of random numbers and not one for each token."""
        noise = gumbel(last.key, BLOCK + x.shape[1])
        block = lax.argmax(jnp.log(last.masses) + noise[:, BLOCK:], 1, jnp.int32)
        own = pick(x, block)
        inner = jnp.where(own > last.logit[:, None], pick(weights, block), 0)
        offset = lax.argmax(jnp.log(inner) + noise[:, :BLOCK], 1, jnp.int32)
        token = jnp.where(last.open, block * BLOCK + offset, last.token)
        logit = jnp.where(last.open, pick(own, offset), last.logit)
        # A row that did not climb was settled already, or is not finite.
        doubted = (has_p | (logit < least)) & (logit > last.logit)
        above = if_any(doubted, lambda _: block_sums(jnp.where(x > _wide(logit), weights, 0)), last.masses)
        excluded = doubted & ((logit < least) | (above.sum(-1) >= nucleus))
        return _Attempt(excluded, last.key + 1, above, token, logit)

    first = _Attempt(random, fold_in(options.key, position), masses, greedy.token, jnp.full_like(peak, -jnp.inf))
    *_, token, logit = lax.while_loop(lambda last: last.open.any(), attempt, first)
    processed = random & (options.processed > 0)

    def describe(drawn: Drawn) -> Drawn:
        # The two sums may round apart at the very edge.
        edge = jnp.minimum(jnp.maximum(least, threshold(x, weights, nucleus, peak, has_p & processed)), logit)
        total = block_sums(jnp.where(x >= _wide(edge), weights, 0)).sum(-1)
        return Drawn(token, jnp.where(random, (logit - peak) / temperature - jnp.log(total), 0), edge)

    return if_any(processed, describe, greedy._replace(token=token))


def _wide(by_row: ByRow) -> Array:
    return by_row[:, None, None]
