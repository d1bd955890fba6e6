"""The checks of a request's params that need the model's vocabulary or the prompt."""

import math
from collections.abc import Sequence

from mirjax.frontend.inputs import Input, outside_vocabulary
from mirjax.types.params import MAX_RULE_TOKENS


def params_problem(source: Input, stop_tokens: Sequence[int], vocab_size: int) -> str | None:
    """Why the input cannot be sampled under its params, or None if it can."""
    params, has_encoder = source.params, source.decoder_ids is not None
    bias, begin = params.logit_bias or {}, params.begin_suppress_tokens or ()
    in_sequences = [token for tokens, _ in params.sequence_bias for token in tokens]
    named = {
        "logit_bias": list(bias),
        "allowed_token_ids": params.allowed_token_ids or (),
        "stop_token_ids": params.stop_token_ids,
        "sequence_bias": in_sequences,
        "begin_suppress_tokens": begin,
        "forced_bos_token_id": params.forced_bos_token_id or (),
        "forced_eos_token_id": params.forced_eos_token_id or (),
    }
    for name, tokens in named.items():
        if problem := outside_vocabulary(name, tokens, vocab_size):
            return problem

    banned = {token for token, value in bias.items() if value == -math.inf}
    if params.first_stop(len(source.sequence)) > len(source.sequence):
        banned.update(stop_tokens)
    if len(banned) == vocab_size:
        return "logit_bias and the minimum length ban every token; allow at least one"
    if params.allowed_token_ids and banned.issuperset(params.allowed_token_ids):
        return "logit_bias, bad_words and the minimum length ban all of allowed_token_ids; allow at least one"

    if (count := len(in_sequences) + len(begin)) > MAX_RULE_TOKENS:
        return (
            f"sequence_bias, bad_words and begin_suppress_tokens, with the checkpoint's bad_words_ids, hold "
            f"{count} tokens, but the limit is {MAX_RULE_TOKENS}; shorten them"
        )
    if has_encoder and params.encoder_no_repeat_ngram_size and len(source.token_ids) > MAX_RULE_TOKENS - count:
        return (
            f"the prompt has {len(source.token_ids)} tokens, but encoder_no_repeat_ngram_size reads at most "
            f"{MAX_RULE_TOKENS - count}; shorten the prompt, or set that to 0"
        )
    if has_encoder and params.prompt_logprobs:
        return "an encoder's source has no log-probabilities; use score for a target's"
    return None
