"""Picks each row's next token. A costly option sits behind `lax.cond`, and runs only if some row uses it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from mirjax.fusion_barrier import fusion_barrier
from mirjax.sampling.draw import USUAL_TOP_K, draw, draw_usual
from mirjax.sampling.options import Options
from mirjax.sampling.processor import LogitsContext, Processor
from mirjax.sampling.rows import Logits, argmax, block_sums, highest, if_any, in_blocks, pick
from mirjax.sampling.rules import apply_rules
from mirjax.sampling.slots import Slots, adjust
from mirjax.types.params import MAX_TOP_LOGPROBS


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
    rules: bool = False,
    exact: bool = False,
    avoid_syncs: bool = False,
) -> Sample:
    """The token for `position`. Its randomness depends on the row's key and that position alone.

    With `exact`, it reports what `log_softmax` gives, at the cost of one more pass over the vocabulary. `avoid_syncs`
    is for a GPU, where each branch is a host sync: the usual options then get code of their own, with no branch in it.
    Neither changes a token. Without `rules`, those in the slots are not compiled in, and so do not apply.
    """
    best, peak, excess = _survey(logits)
    given, finite = logits, jnp.isfinite(excess)
    if processor is not None:
        context = LogitsContext(slots.history[slot], position, options.prompt_length, options.args)
        given = jax.vmap(processor)(logits, context).astype(jnp.float32)
        finite &= jnp.isfinite(jax.nn.logsumexp(given, axis=-1))
    random, processed, top = options.temperature > 0, options.processed > 0, options.top > 0
    temperature = jnp.where(random, options.temperature, 1)

    def with_options() -> Sample:
        if rules:
            x = adjust_with_rules(given, options, slots, slot, position)
        else:
            x = if_any(options.adjusted > 0, lambda x: adjust(x, options, slots, slot, position), given)
        if masks is not None:
            x = if_any(options.constrained > 0, lambda x: _constrain(x, masks), x)
        shaped = in_blocks(x)
        token, logprob, least = draw(shaped, options, position)

        def sampled_from() -> Logits:
            # On a TPU the blocks are a copy, and to use `x` here would keep both.
            x = shaped.reshape(len(logits), -1)[:, : logits.shape[1]]
            kept = jnp.where(random[:, None], x >= least[:, None], jnp.arange(x.shape[1]) == token[:, None])
            return jnp.where(kept, x, -jnp.inf)

        def all_logprobs() -> Logits:
            """The token's own gives those of the rest that it was sampled from."""
            x = sampled_from()
            scaled = (x - pick(x, token)[:, None]) / temperature[:, None] + logprob[:, None]
            return jnp.where(processed[:, None], scaled, logits - peak[:, None] - excess[:, None])

        if exact:
            every = log_softmax(
                jnp.where(processed[:, None], sampled_from(), logits), jnp.where(processed, temperature, 1)
            )
            return Sample(token, pick(every, token), finite, *top_logprobs(lambda: every, top))
        reported = jnp.where(processed, logprob, pick(logits, token) - peak - excess)
        return Sample(token, reported, finite, *top_logprobs(all_logprobs, top))

    if exact or processor is not None:
        return with_options()

    def greedy() -> Sample:
        return Sample(best, -excess, finite, *_no_top(best.shape))

    def with_usual_options() -> Sample:
        token = draw_usual(in_blocks(logits), best, peak, options, position)
        return Sample(token, pick(logits, token) - peak - excess, finite, *_no_top(best.shape))

    unusual = processed | top | (options.adjusted > 0) | (options.constrained > 0)
    unusual |= random & (options.top_k > USUAL_TOP_K)
    with jax.named_scope("by_options"):
        if avoid_syncs:
            level = jnp.where(unusual, 2, random.astype(jnp.int32)).max()
            return lax.switch(level, [greedy, with_usual_options, with_options])
        return lax.cond((random | unusual).any(), with_options, greedy)


def adjust_with_rules(
    logits: Logits, options: Options, slots: Slots, slot: Int[Array, " rows"], position: Int[Array, " rows"]
) -> Logits:
    """Applies all that the rows' slots hold. One switch picks how much is needed, so rules add no host sync to it."""

    def adjusted(x: Logits) -> Logits:
        return adjust(x, options, slots, slot, position)

    def with_rules(x: Logits) -> Logits:
        return apply_rules(x, adjusted, options, slots.rules, slots.history, slot, position)

    # The barrier is that of `if_any`.
    return lax.optimization_barrier(lax.switch(options.adjusted.max(), [lambda x: x, adjusted, with_rules], logits))


def _survey(logits: Logits) -> tuple[Array, Array, Array]:
    """Each row's likeliest token, its logit, and the log-sum-exp less that. Blocks would cost a TPU a copy."""

    def by_blocks(logits: Logits) -> tuple[Array, Array, Array]:
        best, peak = argmax(blocks := in_blocks(logits))
        return best, peak, block_sums(jnp.exp(blocks - peak[:, None, None])).sum(-1)

    def whole(logits: Logits) -> tuple[Array, Array, Array]:
        peak = logits.max(-1)
        return lax.argmax(logits, 1, jnp.int32), peak, jnp.exp(logits - peak[:, None]).sum(-1)

    best, peak, total = lax.platform_dependent(logits, tpu=whole, default=by_blocks)
    return best, peak, jnp.log(total)


def log_softmax(logits: Logits, temperature: Float[Array, " rows"]) -> Logits:
    """Log-probabilities, fused with nothing before or after them, so that every program rounds them alike."""
    logits, temperature = fusion_barrier((logits, temperature))
    scaled = (logits - logits.max(-1, keepdims=True)) / temperature[:, None]
    return fusion_barrier(scaled - jnp.log(jnp.exp(scaled).sum(-1, keepdims=True)))


def top_logprobs(logprobs: Callable[[], Logits], wanted: Bool[Array, " rows"]) -> tuple[Array, Array]:
    """Each row's likeliest tokens and their log-probabilities, in order, if any row wants them."""
    return lax.cond(wanted.any(), lambda: highest(logprobs(), MAX_TOP_LOGPROBS), lambda: _no_top(wanted.shape))


def _no_top(shape: tuple[int, ...]) -> tuple[Array, Array]:
    return jnp.zeros((*shape, MAX_TOP_LOGPROBS), jnp.int32), jnp.zeros((*shape, MAX_TOP_LOGPROBS), jnp.float32)


def _constrain(x: Logits, masks: UInt32[Array, "rows words"]) -> Logits:
    """Bit `t % 32` of word `t // 32` allows token `t`. If all that a mask allows are banned, the bans give way."""
    allowed = (masks[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(len(x), -1)[:, : x.shape[1]] > 0
    x = jnp.where(allowed, x, -jnp.inf)
    return jnp.where(allowed & (x.max(-1, keepdims=True) == -jnp.inf), 0, x)
