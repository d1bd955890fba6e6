"""The sampler: from a batch's logits to its next tokens and their log-probabilities.

Each costly option sits behind `lax.cond`, and runs only if some row uses it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from mirjax.fusion_barrier import fusion_barrier
from mirjax.sampling.draw import SMALL_TOP_K, draw, draw_simple
from mirjax.sampling.options import PROCESSED, RAW, UNNORMALIZED, Options
from mirjax.sampling.processor import LogitsContext, Processor
from mirjax.sampling.reductions import Logits, argmax, block_sums, if_any, in_blocks, pick, top_k
from mirjax.sampling.rules import apply_rules
from mirjax.sampling.slots import Slots, adjust
from mirjax.types.params import MAX_TOP_LOGPROBS


class Sample(NamedTuple):
    """Each row's sampled token and its log-probability.

    Attributes:
        finite: False where the model's logits held NaN or infinity. The other fields are then undefined.
        top_tokens, top_logprobs: The likeliest tokens in descending order, if any row asked for `top_logprobs`.
    """

    token: Int[Array, " rows"]
    logprob: Float[Array, " rows"]
    finite: Bool[Array, " rows"]
    top_tokens: Int[Array, "rows most"]
    top_logprobs: Float[Array, "rows most"]


def no_sample(shape: tuple[int, ...]) -> Sample:
    """A placeholder of zeros, for rows and iterations that sample nothing."""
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
    rules: bool = False,
    exact: bool = False,
    avoid_syncs: bool = False,
) -> Sample:
    """Samples each row's token for `position`. Its randomness depends only on the row's key and that position.

    Args:
        slot: Each row's index in `slots`.
        masks: Each row's allowed tokens under its grammar, as bits.
        processor: The engine's `logits_processor`.
        rules: Compiles in the bans and sequence biases of `rules.py`. Without it they do not apply.
        exact: Reports log-probabilities with the very bits of `log_softmax`, at the cost of one more pass over the
            vocabulary. It changes no token.
        avoid_syncs: Gives temperature, top-p, min-p and a small top-k a path without branches. It is for a GPU, where
            each branch waits for the host. It changes no token.
    """
    best, peak, log_total = _softmax_stats(logits)
    user_logits, finite = logits, jnp.isfinite(log_total)
    if processor is not None:
        context = LogitsContext(slots.history[slot], position, options.prompt_length, options.args)
        user_logits = jax.vmap(processor)(logits, context).astype(jnp.float32)
        finite &= jnp.isfinite(jax.nn.logsumexp(user_logits, axis=-1))
    random, processed, top = options.temperature > 0, options.logprobs_mode == PROCESSED, options.top > 0
    unnormalized = options.logprobs_mode == UNNORMALIZED
    temperature = jnp.where(random, options.temperature, 1)

    def with_all_options() -> Sample:
        if rules:
            x = adjust_with_rules(user_logits, options, slots, slot, position)
        else:
            x = if_any(options.adjusted > 0, lambda x: adjust(x, options, slots, slot, position), user_logits)
        if masks is not None:
            x = if_any(options.constrained > 0, lambda x: _constrain(x, masks), x)
        blocks = in_blocks(x)
        token, logprob, cutoff = draw(blocks, options, position)

        def adjusted() -> Logits:
            # On a TPU the blocks are a copy, so using `x` here would keep both in memory.
            return blocks.reshape(len(logits), -1)[:, : logits.shape[1]]

        def sampled_from() -> Logits:
            """The logits, with minus infinity for the tokens that could not be drawn."""
            x = adjusted()
            kept = jnp.where(random[:, None], x >= cutoff[:, None], jnp.arange(x.shape[1]) == token[:, None])
            return jnp.where(kept, x, -jnp.inf)

        def all_logprobs() -> Logits:
            """Every token's log-probability. In `processed` rows, they follow from that of the sampled token."""
            x = sampled_from()
            scaled = (x - pick(x, token)[:, None]) / temperature[:, None] + logprob[:, None]
            unscaled = jnp.where(unnormalized[:, None], adjusted(), logits)
            return jnp.where(processed[:, None], scaled, unscaled - peak[:, None] - log_total[:, None])

        if exact:
            logprobs = log_softmax(
                jnp.where(processed[:, None], sampled_from(), logits), jnp.where(processed, temperature, 1)
            )
            logprobs = jnp.where(unnormalized[:, None], logprobs + (adjusted() - logits), logprobs)
            return Sample(token, pick(logprobs, token), finite, *top_logprobs(lambda: logprobs, top))
        logit = jnp.where(unnormalized, pick(adjusted(), token), pick(logits, token))
        reported = jnp.where(processed, logprob, logit - peak - log_total)
        return Sample(token, reported, finite, *top_logprobs(all_logprobs, top))

    if exact or processor is not None:
        return with_all_options()

    def greedy() -> Sample:
        return Sample(best, -log_total, finite, *_no_top(best.shape))

    def with_simple_options() -> Sample:
        token = draw_simple(in_blocks(logits), best, peak, options, position)
        return Sample(token, pick(logits, token) - peak - log_total, finite, *_no_top(best.shape))

    needs_full_path = (options.logprobs_mode != RAW) | top | (options.adjusted > 0) | (options.constrained > 0)
    needs_full_path |= random & (options.top_k > SMALL_TOP_K)
    with jax.named_scope("by_options"):
        if avoid_syncs:
            level = jnp.where(needs_full_path, 2, random.astype(jnp.int32)).max()
            return lax.switch(level, [greedy, with_simple_options, with_all_options])
        return lax.cond((random | needs_full_path).any(), with_all_options, greedy)


def adjust_with_rules(
    logits: Logits, options: Options, slots: Slots, slot: Int[Array, " rows"], position: Int[Array, " rows"]
) -> Logits:
    """Applies the biases, penalties and rules. One `lax.switch` picks what is needed, so rules add no host sync."""

    def adjusted(x: Logits) -> Logits:
        return adjust(x, options, slots, slot, position)

    def with_rules(x: Logits) -> Logits:
        return apply_rules(x, adjusted, options, slots.rules, slots.history, slot, position)

    # The barrier spares a TPU copies, as in `if_any`.
    return lax.optimization_barrier(lax.switch(options.adjusted.max(), [lambda x: x, adjusted, with_rules], logits))


def _softmax_stats(logits: Logits) -> tuple[Array, Array, Array]:
    """Each row's argmax, its maximum, and its log-sum-exp minus that maximum."""

    def by_blocks(logits: Logits) -> tuple[Array, Array, Array]:
        best, peak = argmax(blocks := in_blocks(logits))
        return best, peak, block_sums(jnp.exp(blocks - peak[:, None, None])).sum(-1)

    def unblocked(logits: Logits) -> tuple[Array, Array, Array]:
        peak = logits.max(-1)
        return lax.argmax(logits, 1, jnp.int32), peak, jnp.exp(logits - peak[:, None]).sum(-1)

    # Blocks would cost a TPU a copy.
    best, peak, total = lax.platform_dependent(logits, tpu=unblocked, default=by_blocks)
    return best, peak, jnp.log(total)


def log_softmax(logits: Logits, temperature: Float[Array, " rows"]) -> Logits:
    """Log-probabilities at a temperature. XLA fuses them with nothing, so every program rounds them alike."""
    logits, temperature = fusion_barrier((logits, temperature))
    scaled = (logits - logits.max(-1, keepdims=True)) / temperature[:, None]
    return fusion_barrier(scaled - jnp.log(jnp.exp(scaled).sum(-1, keepdims=True)))


def top_logprobs(logprobs: Callable[[], Logits], wanted: Bool[Array, " rows"]) -> tuple[Array, Array]:
    """Each row's likeliest tokens and their log-probabilities, in descending order. Zeros if no row wants them."""
    return lax.cond(wanted.any(), lambda: top_k(logprobs(), MAX_TOP_LOGPROBS), lambda: _no_top(wanted.shape))


def _no_top(shape: tuple[int, ...]) -> tuple[Array, Array]:
    return jnp.zeros((*shape, MAX_TOP_LOGPROBS), jnp.int32), jnp.zeros((*shape, MAX_TOP_LOGPROBS), jnp.float32)


def _constrain(x: Logits, masks: UInt32[Array, "rows words"]) -> Logits:
    """Applies a grammar's token mask, in which bit `t % 32` of word `t // 32` allows token `t`.

    If every token that it allows is banned, the bans are ignored.
    """
    allowed = (masks[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(len(x), -1)[:, : x.shape[1]] > 0
    x = jnp.where(allowed, x, -jnp.inf)
    return jnp.where(allowed & (x.max(-1, keepdims=True) == -jnp.inf), 0, x)
