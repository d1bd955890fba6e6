"""Rules: the bans and biases that depend on a token's position, or on the tokens before it.

They are transformers' `sequence_bias`, n-gram bans, `begin_suppress_tokens` and forced tokens, run on the device.

A table in the request's slot holds the biased sequences and an encoder's source, token by token. An entry is a token, a
bias and a prefix length. It applies when that many entries before it equal the request's latest tokens. For n-gram
bans, the request's history serves as a second such table.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from mirjax.fusion_barrier import fusion_barrier
from mirjax.sampling.options import MAX_INT, WITH_RULES, Options, clip_float
from mirjax.sampling.reductions import Logits
from mirjax.types.params import MAX_FORCED_TOKENS, MAX_RULE_TOKENS
from mirjax.types.request import Request

_BLOCK = 1024
# The prefix length of a token that is in the table only as part of a later one's prefix.
_NEVER = -1


class _Header(NamedTuple):
    """The scalar part of a request's rules. All zeros means no rule, since no token is sampled for position 0.

    Attributes:
        context: The rules see only this many of the latest tokens.
        ngram: N-grams of this size that end in the output may not repeat.
        prompt_ngram: The same for those that end in the prompt.
        size: The number of entries in the table.
        begin, begin_size: At position `begin` the table has `begin_size` entries, which add `begin_suppress_tokens`.
        bos_at, eos_at: The positions at which tokens are forced.
    """

    context: Any
    ngram: Any
    prompt_ngram: Any
    size: Any
    begin: Any
    begin_size: Any
    bos_at: Any
    eos_at: Any


class _Matched(NamedTuple):
    logits: Logits
    banned: Bool[Array, "rows vocab"]


# Where each part starts in a slot's row of 32-bit words.
_BOS = len(_Header._fields)
_EOS = _BOS + MAX_FORCED_TOKENS
_TOKENS = _EOS + MAX_FORCED_TOKENS
_PREFIXES = _TOKENS + MAX_RULE_TOKENS
_BIASES = _PREFIXES + MAX_RULE_TOKENS
RULE_WORDS = _BIASES + MAX_RULE_TOKENS


def rules_row(request: Request, context: int) -> Int[np.ndarray, " words"]:
    """Encodes a request's rules as 32-bit words: the header, the forced tokens, and the table's three columns."""
    params, prompt_length = request.params, request.prompt_length
    ngram, encoder_ngram = params.no_repeat_ngram_size or 0, params.encoder_no_repeat_ngram_size or 0

    entries: list[tuple[int, int, float]] = []
    for (*prefix, last), bias in params.sequence_bias:
        entries += [(token, _NEVER, 0) for token in prefix]
        entries.append((last, len(prefix), bias if bias == -math.inf else clip_float(bias)))
    prompt_ngram = ngram
    if encoder_ngram and request.source_length:
        (source,) = request.encodings[0].content.inputs()
        for index, token in enumerate(source.tolist()):
            entries.append((token, encoder_ngram - 1 if index >= encoder_ngram - 1 else _NEVER, -math.inf))
    elif encoder_ngram:
        # With no encoder, the prompt stands for the source. To ban the shorter n-grams bans the longer too.
        prompt_ngram = min(ngram or encoder_ngram, encoder_ngram)
    size = len(entries)
    not_at_begin = params.begin_suppress_tokens or ()
    entries += [(token, 0, -math.inf) for token in not_at_begin]

    bos, eos = params.forced_bos_token_id or (), params.forced_eos_token_id or ()
    begin = 2 if bos and prompt_length == 1 else prompt_length
    bos_at = 1 if bos and not params.constrained else 0
    eos_at = prompt_length + params.max_tokens - 1 if eos and params.max_tokens and not params.constrained else 0
    if eos_at == begin:
        eos = [token for token in eos if token not in not_at_begin] or eos
    header = _Header(context, ngram, prompt_ngram, size, begin, len(entries), bos_at, eos_at)

    row = np.full(RULE_WORDS, -1, np.int32)
    row[:_BOS] = [min(value, MAX_INT) for value in header]
    row[_BOS : _BOS + len(bos)], row[_EOS : _EOS + len(eos)] = bos, eos
    tokens, prefixes, biases = np.array(entries, np.float64).reshape(-1, 3).T
    row[_TOKENS:][: len(entries)], row[_PREFIXES:][: len(entries)] = tokens, prefixes
    row[_BIASES:][: len(entries)] = biases.astype(np.float32).view(np.int32)
    return row


def apply_rules(
    logits: Logits,
    adjust: Callable[[Logits], Logits],
    options: Options,
    rules: Int[Array, "slots words"],
    history: Int[Array, "slots positions"],
    slot: Int[Array, " rows"],
    position: Int[Array, " rows"],
) -> Logits:
    """Adds the sequence biases, calls `adjust`, and bans and forces tokens. Bans that leave no token are ignored."""
    fixed = jnp.where((options.adjusted == WITH_RULES)[:, None], rules[:, :_TOKENS][slot], 0)
    header = _Header(*fixed[:, :_BOS].T[..., None])
    biased, banned = _match(logits, header, options, rules, history, slot[:, None], position[:, None])
    # The rows with no rules must round as they do in a step where no row has any.
    adjusted = fusion_barrier(adjust(fusion_barrier(biased)))
    some_left = ((adjusted > -jnp.inf) & ~banned).any(-1, keepdims=True)
    x = jnp.where(banned & some_left, -jnp.inf, adjusted)

    at_bos, at_eos = position[:, None] == header.bos_at, position[:, None] == header.eos_at
    forced = jnp.where(at_eos, fixed[:, _EOS:], jnp.where(at_bos, fixed[:, _BOS:_EOS], -1))
    x = jnp.where(at_bos | at_eos, -jnp.inf, x)
    return x.at[jnp.arange(len(x))[:, None], forced].set(0, mode="drop", wrap_negative_indices=False)


def _match(
    logits: Logits,
    header: _Header,
    options: Options,
    rules: Int[Array, "slots words"],
    history: Int[Array, "slots positions"],
    slot: Int[Array, "rows 1"],
    position: Int[Array, "rows 1"],
) -> _Matched:
    """Applies the entries whose prefix the request ends with. Bans go in a separate mask, as they may be ignored."""
    start = jnp.maximum(position - header.context, 0)
    history_size = jnp.where(header.prompt_ngram > 0, position - start, 0)
    table_size = jnp.where(position == header.begin, header.begin_size, header.size)

    def from_history(positions: Array) -> Array:
        return jnp.where(positions >= start, history.at[slot, positions % history.shape[1]].get(mode="clip"), -1)

    def from_table(words: Array) -> Array:
        return rules.at[slot, words].get(mode="clip")

    def add_block(block: Int[Array, ""], matched: _Matched) -> _Matched:
        """Matches one block of the history and one of the table, side by side."""
        index = block * _BLOCK + jnp.arange(_BLOCK)
        ngram = jnp.where(start + index < options.prompt_length[:, None], header.prompt_ngram, header.ngram)
        prefix = jnp.hstack([ngram - 1, from_table(_PREFIXES + index)])

        def tokens_before(back: Int[Array, ""] | int) -> Array:
            return jnp.hstack([from_history(start + index - back), from_table(_TOKENS + index - back)])

        def undecided(state: tuple[Array, Array]) -> Bool[Array, ""]:
            back, matches = state
            return (matches & (prefix >= back)).any()

        def compare(state: tuple[Array, Array]) -> tuple[Array, Array]:
            back, matches = state
            latest = from_history(position - back)
            return back + 1, matches & ((back > prefix) | ((tokens_before(back) == latest) & (latest >= 0)))

        entries = jnp.hstack([index < history_size, index < table_size]) & (prefix >= 0)
        _, matches = lax.while_loop(undecided, compare, (jnp.int32(1), entries))
        biases = lax.bitcast_convert_type(from_table(_BIASES + index), jnp.float32)
        bans = jnp.hstack([jnp.ones_like(biases, bool), biases == -jnp.inf])
        row, tokens = jnp.arange(len(logits))[:, None], tokens_before(0)
        to_bias, to_ban = jnp.where(matches & ~bans, tokens, -1)[:, _BLOCK:], jnp.where(matches & bans, tokens, -1)
        return _Matched(
            matched.logits.at[row, to_bias].add(biases, mode="drop", wrap_negative_indices=False),
            matched.banned.at[row, to_ban].set(True, mode="drop", wrap_negative_indices=False),
        )

    blocks = -(-jnp.maximum(history_size, table_size).max() // _BLOCK)
    return lax.fori_loop(0, blocks, add_block, _Matched(logits, jnp.zeros_like(logits, bool)))
