"""The sampler's state on the device, and the logit bias, penalties and minimum length that read it.

That state is too large to send with every step, so each running request has a slot for it.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.sampling.options import MAX_FLOAT, MAX_INT, Options, clip_float
from mirjax.sampling.reductions import Logits
from mirjax.sampling.rules import RULE_WORDS, rules_row
from mirjax.types.request import Request, Tokens

_HISTORY_BLOCK = 256
_CHUNK = 4096
# A token counts 1 in the output and this much in the prompt, which never adds up to 1. One array, which is as large as
# the logits, then holds both counts.
_PROMPT_WEIGHT = 2.0**-40


class Slots(NamedTuple):
    """The sampler's state, with one row for each running request.

    Attributes:
        history: The request's latest tokens, in a ring buffer that is indexed by position.
        bias: Its `logit_bias` and `allowed_token_ids`, as a dense vector.
        stops: A mask of its stop tokens.
        rules: Its bans and sequence biases, as `rules_row` encodes them.
    """

    history: Int[Array, "slots positions"]
    bias: Float[Array, "slots vocab"]
    stops: Bool[Array, "slots vocab"]
    rules: Int[Array, "slots words"]

    @staticmethod
    def shapes(slots: int, positions: int, vocab: int) -> "Slots":
        """The shapes and dtypes for this many slots, each with at least `positions` tokens of history."""
        positions = -(-positions // _HISTORY_BLOCK) * _HISTORY_BLOCK
        kinds = ((positions, np.int32), (vocab, np.float32), (vocab, np.bool_), (RULE_WORDS, np.int32))
        return Slots._make(jax.ShapeDtypeStruct((slots, width), dtype) for width, dtype in kinds)

    def fill(self, slot: Int[Array, ""], contents: "Slots") -> "Slots":
        """Overwrites one slot with what `slot_contents` gave."""
        return jax.tree.map(lambda array, row: lax.dynamic_update_slice_in_dim(array, row, slot, 0), self, contents)

    def append(self, slot: Int[Array, " rows"], position: Int[Array, " rows"], token: Int[Array, " rows"]) -> "Slots":
        """Adds each row's token to its history. A row whose slot is out of range, such as padding, is ignored."""
        return self._replace(history=self.history.at[slot, position % self.history.shape[1]].set(token, mode="drop"))


def slot_contents(request: Request, tokens: Tokens, like: Slots, context: int = MAX_INT) -> Slots:
    """Builds one request's slot on the host, shaped `like` the device's. Its rules see the latest `context` tokens."""
    history, bias, stops, rules = (np.zeros((1, array.shape[1]), array.dtype) for array in like)
    latest = np.arange(max(len(tokens) - history.shape[1], 0), len(tokens))
    history[0, latest % history.shape[1]] = tokens[latest]
    for token, value in (request.params.logit_bias or {}).items():
        bias[0, token] = value if value == -math.inf else clip_float(value)
    if allowed := request.params.allowed_token_ids:
        bias[0, np.isin(np.arange(bias.shape[1]), allowed, invert=True)] = -math.inf
    stops[0, list(request.stop_tokens)] = True
    if request.params.has_rules:
        rules[0] = rules_row(request, context)
    return Slots._make((history, bias, stops, rules))


def adjust(
    logits: Logits, options: Options, slots: Slots, slot: Int[Array, " rows"], position: Int[Array, " rows"]
) -> Logits:
    """Applies the bias, the penalties and the minimum length to the logits of the token at `position`."""
    adjusted = options.adjusted > 0
    counts = _token_counts(slots, slot, jnp.where(adjusted, position, 0), options)
    repetition, early, biased = options.repetition_penalty[:, None], position < options.first_stop, options.biased > 0
    # Rows that need neither the bias nor the stop mask all read slot 0, which saves memory bandwidth.
    read = jnp.where(early | biased, slot, 0)

    def adjust_columns(logits: Array, counts: Array, bias: Array, stops: Array) -> Array:
        bias, in_output = jnp.where(biased[:, None], bias[read], 0), jnp.floor(counts)
        x = logits + bias
        x = jnp.where(counts > 0, jnp.where(x > 0, x / repetition, x * repetition), x).clip(-MAX_FLOAT, MAX_FLOAT)
        x -= options.presence_penalty[:, None] * (in_output > 0) + options.frequency_penalty[:, None] * in_output
        banned = (logits + bias == -jnp.inf) | (stops[read] & early[:, None])
        return jnp.where(adjusted[:, None], jnp.where(banned, -jnp.inf, x), logits)

    in_chunks = functools.partial(_in_chunks, adjust_columns)
    return lax.platform_dependent(logits, counts, slots.bias, slots.stops, tpu=in_chunks, default=adjust_columns)


def _in_chunks(change: Callable[..., Array], logits: Logits, *others: Array) -> Logits:
    """Computes `change(logits, *others)` in chunks of the vocabulary.

    A TPU's compiler unrolls a gather of rows over their width, which for a whole vocabulary takes it ten seconds.
    """
    whole_chunks, rest = divmod(logits.shape[1], _CHUNK)

    def change_chunk(logits: Logits, start: Int[Array, ""] | int, width: int) -> Logits:
        chunks = (lax.dynamic_slice_in_dim(array, start, width, 1) for array in (logits, *others))
        return lax.dynamic_update_slice_in_dim(logits, change(*chunks), start, 1)

    if whole_chunks:
        logits = lax.fori_loop(0, whole_chunks, lambda index, x: change_chunk(x, index * _CHUNK, _CHUNK), logits)
    return change_chunk(logits, whole_chunks * _CHUNK, rest) if rest else logits


def _token_counts(
    slots: Slots, slot: Int[Array, " rows"], end: Int[Array, " rows"], options: Options
) -> Float[Array, "rows vocab"]:
    """Counts each token in the penalty window: 1 for each time in the output, and `_PROMPT_WEIGHT` in the prompt."""
    rows, vocab = len(slot), slots.bias.shape[1]
    start = jnp.maximum(end - options.penalty_window, 0)

    def add_block(block: Int[Array, ""], counts: Array) -> Array:
        positions = start[:, None] + block * _HISTORY_BLOCK + jnp.arange(_HISTORY_BLOCK)
        tokens = slots.history.at[slot[:, None], positions % slots.history.shape[1]].get(mode="clip")
        weights = jnp.where(positions >= options.prompt_length[:, None], 1, _PROMPT_WEIGHT).astype(jnp.float32)
        return counts.at[jnp.arange(rows)[:, None], tokens].add(weights * (positions < end[:, None]))

    blocks = -(-(end - start).max() // _HISTORY_BLOCK)
    return lax.fori_loop(0, blocks, add_block, jnp.zeros((rows, vocab), jnp.float32))
