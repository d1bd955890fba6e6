"""Temperature, top-k, top-p and min-p sampling, without sorting the vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.sampling.noise import Key, fold_in, gumbel
from mirjax.sampling.options import PROCESSED, Options
from mirjax.sampling.reductions import BLOCK, Blocks, argmax, block_sums, if_any, pick, top_k_values
from mirjax.sampling.threshold import threshold

# Up to this k, top-k finds its threshold with `lax.top_k`. Above it, it uses bisection.
SMALL_TOP_K = 64
Masses = Float[Array, "rows blocks"]
ByRow = Float[Array, " rows"]


class Drawn(NamedTuple):
    """Each row's sampled token.

    Attributes:
        logprob: Its log-probability after the temperature and the truncations. Only `processed` rows have it.
        cutoff: The lowest logit that the truncations kept. Only `processed` rows have it.
    """

    token: Int[Array, " rows"]
    logprob: ByRow
    cutoff: ByRow


class _Attempt(NamedTuple):
    """The state of rejection sampling.

    Attributes:
        rejected: The rows that must draw again, from the tokens whose logits are above `logit`.
        masses: The total weight of those tokens in each block.
        token, logit: The latest draw.
    """

    rejected: Bool[Array, " rows"]
    key: Key
    masses: Masses
    token: Int[Array, " rows"]
    logit: ByRow


class _Distribution:
    """Each row's distribution after the temperature and top-k, whose threshold is `kth`.

    Top-p and min-p use rejection sampling: if they exclude the token that was drawn, the row draws again from the
    likelier tokens. Those include every token that is allowed, so the result is exact. An attempt is one pass over the
    vocabulary, and most rows need one.

    Attributes:
        weights: The unnormalised probabilities. The likeliest token has 1.
        masses: Their sum in each block.
        nucleus: Top-p excludes a token if the likelier ones weigh this much together.
        cutoff: Top-k and min-p exclude the logits below this.
    """

    def __init__(self, x: Blocks, peak: ByRow, kth: ByRow, options: Options) -> None:
        self.x, self.options, self.random = x, options, options.temperature > 0
        self.temperature = jnp.where(self.random, options.temperature, 1)
        self.has_top_p = self.random & (options.top_p < 1)
        in_top_k = x >= _over_blocks(kth)
        self.weights = jnp.where(in_top_k, jnp.exp((x - _over_blocks(peak)) * _over_blocks(1 / self.temperature)), 0)
        self.masses = block_sums(self.weights)
        self.nucleus = jnp.where(self.has_top_p, options.top_p * self.masses.sum(-1), jnp.inf)
        self.cutoff = jnp.maximum(kth, peak + self.temperature * jnp.log(options.min_p))

    def start(self, best: Int[Array, " rows"], position: Int[Array, " rows"]) -> _Attempt:
        """The state before the first draw. Greedy rows keep the `best` token."""
        key = fold_in(self.options.key, position)
        return _Attempt(self.random, key, self.masses, best, jnp.full_like(self.cutoff, -jnp.inf))

    def attempt(self, last: _Attempt, *, branching: bool) -> _Attempt:
        """Draws a token for each rejected row, and tests it against top-p and min-p.

        It uses the Gumbel-max trick twice, for a block and then within it. That takes hundreds of random numbers, and
        not one for each token. With `branching`, the test's pass is skipped if no row needs it.
        """
        noise = gumbel(last.key, BLOCK + self.x.shape[1])
        block = lax.argmax(jnp.log(last.masses) + noise[:, BLOCK:], 1, jnp.int32)
        logits = pick(self.x, block)
        inner = jnp.where(logits > last.logit[:, None], pick(self.weights, block), 0)
        offset = lax.argmax(jnp.log(inner) + noise[:, :BLOCK], 1, jnp.int32)
        token = jnp.where(last.rejected, block * BLOCK + offset, last.token)
        logit = jnp.where(last.rejected, pick(logits, offset), last.logit)
        # A row whose logit did not rise was accepted already, or is not finite.
        needs_test = (self.has_top_p | (logit < self.cutoff)) & (logit > last.logit)

        def masses_above(_: Masses) -> Masses:
            return block_sums(jnp.where(self.x > _over_blocks(logit), self.weights, 0))

        above = if_any(needs_test, masses_above, last.masses) if branching else masses_above(last.masses)
        excluded = needs_test & ((logit < self.cutoff) | (above.sum(-1) >= self.nucleus))
        return _Attempt(excluded, last.key + 1, above, token, logit)

    @jax.named_scope("rejections")
    def settle(self, last: _Attempt, *, branching: bool) -> _Attempt:
        """Repeats `attempt` until every row has an accepted token."""
        return lax.while_loop(
            lambda last: last.rejected.any(), lambda last: self.attempt(last, branching=branching), last
        )


def draw(x: Blocks, options: Options, position: Int[Array, " rows"]) -> Drawn:
    """Samples each row's token for `position` from the logits `x`. Greedy rows take the argmax."""
    best, peak = argmax(x)
    greedy, random = Drawn(best, jnp.zeros_like(peak), peak), options.temperature > 0
    return lax.cond(random.any(), lambda: _draw_random(x, greedy, options, position), lambda: greedy)


def draw_simple(
    x: Blocks, best: Int[Array, " rows"], peak: ByRow, options: Options, position: Int[Array, " rows"]
) -> Int[Array, " rows"]:
    """Gives the same tokens as `draw`, provided that no top-k is above `SMALL_TOP_K`.

    Its only branch is the test for another attempt, which suits a GPU. `best` and `peak` are the argmax and maximum.
    """
    distribution = _Distribution(x, peak, _small_kth(x, options), options)
    first = distribution.attempt(distribution.start(best, position), branching=False)
    return distribution.settle(first, branching=False).token


def _draw_random(x: Blocks, greedy: Drawn, options: Options, position: Int[Array, " rows"]) -> Drawn:
    random, peak = options.temperature > 0, greedy.cutoff
    large_k = random & (options.top_k > SMALL_TOP_K) & (options.top_k < x[0].size)
    kth = threshold(x, jnp.ones((), jnp.float32), options.top_k.astype(jnp.float32), peak, large_k)
    kth = if_any(_has_small_k(options), lambda kth: jnp.maximum(kth, _small_kth(x, options)), kth)
    distribution = _Distribution(x, peak, kth, options)
    *_, token, logit = distribution.settle(distribution.start(greedy.token, position), branching=True)
    processed = random & (options.logprobs_mode == PROCESSED)

    def with_logprob(drawn: Drawn) -> Drawn:
        """Finds top-p's cutoff, which sampling did not need, and normalises over the tokens that are kept."""
        weights, wanted = distribution.weights, distribution.has_top_p & processed
        cutoff = jnp.maximum(distribution.cutoff, threshold(x, weights, distribution.nucleus, peak, wanted))
        edge = jnp.minimum(cutoff, logit)  # Rounding may put the cutoff just above the sampled token.
        total = block_sums(jnp.where(x >= _over_blocks(edge), weights, 0)).sum(-1)
        return Drawn(token, jnp.where(random, (logit - peak) / distribution.temperature - jnp.log(total), 0), edge)

    return if_any(processed, with_logprob, greedy._replace(token=token))


def _has_small_k(options: Options) -> Bool[Array, " rows"]:
    return (options.temperature > 0) & (options.top_k > 0) & (options.top_k <= SMALL_TOP_K)


def _small_kth(x: Blocks, options: Options) -> ByRow:
    """The k-th highest logit of the rows with a small top-k, and minus infinity for the others."""
    kth = pick(top_k_values(x, SMALL_TOP_K), options.top_k - 1)
    return jnp.where(_has_small_k(options), kth, -jnp.inf)


def _over_blocks(by_row: ByRow) -> Array:
    return by_row[:, None, None]
