"""Draws a token under the temperature, top-k, top-p and min-p, with no sort of the vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.sampling.noise import Key, fold_in, gumbel
from mirjax.sampling.options import Options
from mirjax.sampling.rows import BLOCK, Blocks, argmax, block_sums, highest_values, if_any, pick
from mirjax.sampling.threshold import threshold

# Top-k finds its threshold with no loop up to this k, and by bisection above it.
USUAL_TOP_K = 64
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


class _Distribution:
    """Each row's distribution after the temperature and top-k, whose threshold is `kth`.

    Top-p and min-p go by rejection: if they exclude the token that was drawn, it draws from the likelier ones. Those
    still include all that may be drawn, so the result is exact. An attempt is one pass, and most rows need one.
    """

    def __init__(self, x: Blocks, peak: ByRow, kth: ByRow, options: Options) -> None:
        self.x, self.options, self.random = x, options, options.temperature > 0
        self.temperature = jnp.where(self.random, options.temperature, 1)
        self.has_p = self.random & (options.top_p < 1)
        self.weights = jnp.where(x >= _wide(kth), jnp.exp((x - _wide(peak)) * _wide(1 / self.temperature)), 0)
        self.masses = block_sums(self.weights)
        self.nucleus = jnp.where(self.has_p, options.top_p * self.masses.sum(-1), jnp.inf)
        self.least = jnp.maximum(kth, peak + self.temperature * jnp.log(options.min_p))

    def start(self, best: Int[Array, " rows"], position: Int[Array, " rows"]) -> _Attempt:
        """Greedy rows keep the `best` token."""
        key = fold_in(self.options.key, position)
        return _Attempt(self.random, key, self.masses, best, jnp.full_like(self.least, -jnp.inf))

    def attempt(self, last: _Attempt, *, branching: bool) -> _Attempt:
        """Gumbel-max twice, for a block and within it, needs hundreds of random numbers and not one for each token."""
        noise = gumbel(last.key, BLOCK + self.x.shape[1])
        block = lax.argmax(jnp.log(last.masses) + noise[:, BLOCK:], 1, jnp.int32)
        logits = pick(self.x, block)
        inner = jnp.where(logits > last.logit[:, None], pick(self.weights, block), 0)
        offset = lax.argmax(jnp.log(inner) + noise[:, :BLOCK], 1, jnp.int32)
        token = jnp.where(last.open, block * BLOCK + offset, last.token)
        logit = jnp.where(last.open, pick(logits, offset), last.logit)
        # A row that did not climb was settled already, or is not finite.
        doubted = (self.has_p | (logit < self.least)) & (logit > last.logit)

        def masses_above(_: Masses) -> Masses:
            return block_sums(jnp.where(self.x > _wide(logit), self.weights, 0))

        above = if_any(doubted, masses_above, last.masses) if branching else masses_above(last.masses)
        excluded = doubted & ((logit < self.least) | (above.sum(-1) >= self.nucleus))
        return _Attempt(excluded, last.key + 1, above, token, logit)

    @jax.named_scope("rejections")
    def settle(self, last: _Attempt, *, branching: bool) -> _Attempt:
        return lax.while_loop(lambda last: last.open.any(), lambda last: self.attempt(last, branching=branching), last)


def draw(x: Blocks, options: Options, position: Int[Array, " rows"]) -> Drawn:
    """Under any options. Greedy rows take the likeliest."""
    best, peak = argmax(x)
    greedy, random = Drawn(best, jnp.zeros_like(peak), peak), options.temperature > 0
    return lax.cond(random.any(), lambda: _draw_random(x, greedy, options, position), lambda: greedy)


def draw_usual(
    x: Blocks, best: Int[Array, " rows"], peak: ByRow, options: Options, position: Int[Array, " rows"]
) -> Int[Array, " rows"]:
    """The tokens of `draw`, if no top-k is above `USUAL_TOP_K`. Its only branch is the test for another attempt."""
    distribution = _Distribution(x, peak, _usual_kth(x, options), options)
    first = distribution.attempt(distribution.start(best, position), branching=False)
    return distribution.settle(first, branching=False).token


def _draw_random(x: Blocks, greedy: Drawn, options: Options, position: Int[Array, " rows"]) -> Drawn:
    random, peak = options.temperature > 0, greedy.least
    wide = random & (options.top_k > USUAL_TOP_K) & (options.top_k < x[0].size)
    kth = threshold(x, jnp.ones((), jnp.float32), options.top_k.astype(jnp.float32), peak, wide)
    kth = if_any(_has_usual_k(options), lambda kth: jnp.maximum(kth, _usual_kth(x, options)), kth)
    distribution = _Distribution(x, peak, kth, options)
    *_, token, logit = distribution.settle(distribution.start(greedy.token, position), branching=True)
    processed = random & (options.processed > 0)

    def describe(drawn: Drawn) -> Drawn:
        weights, wanted = distribution.weights, distribution.has_p & processed
        least = jnp.maximum(distribution.least, threshold(x, weights, distribution.nucleus, peak, wanted))
        edge = jnp.minimum(least, logit)  # The two sums may round apart at the very edge.
        total = block_sums(jnp.where(x >= _wide(edge), weights, 0)).sum(-1)
        return Drawn(token, jnp.where(random, (logit - peak) / distribution.temperature - jnp.log(total), 0), edge)

    return if_any(processed, describe, greedy._replace(token=token))


def _has_usual_k(options: Options) -> Bool[Array, " rows"]:
    return (options.temperature > 0) & (options.top_k > 0) & (options.top_k <= USUAL_TOP_K)


def _usual_kth(x: Blocks, options: Options) -> ByRow:
    """The k-th highest logit of the rows with a usual top-k, and minus infinity for the others."""
    kth = pick(highest_values(x, USUAL_TOP_K), options.top_k - 1)
    return jnp.where(_has_usual_k(options), kth, -jnp.inf)


def _wide(by_row: ByRow) -> Array:
    return by_row[:, None, None]
