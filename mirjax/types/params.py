"""How one request is sampled, and when it stops."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mirjax.types.checks import Checks, NamedFields
from mirjax.types.constraints import KINDS, checked
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.values import as_array, as_float, integer_key, is_integer, plain, plain_tree

MOST_TOP_LOGPROBS = 20
MOST_PROCESSOR_ARGS = 4
MOST_FORCED_TOKENS = 8
# Those of `sequence_bias`, `begin_suppress_tokens` and a source under `encoder_no_repeat_ngram_size`, together.
MOST_RULE_TOKENS = 8192


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams(NamedFields):
    """Logits pass through the biases, the penalties, the bans, the temperature, top-k, top-p and min-p.

    The checkpoint's end tokens, stop strings, bans and biases hold too. Any value may be a NumPy, JAX or torch scalar
    or array, and an integer key may be JSON's string.

    Attributes:
        max_tokens: The most tokens to generate; None fills the context, or if that slides is `max_model_len`.
        min_tokens: Nothing stops the output before it has this many tokens.
        max_length: If `max_tokens` is None, the most tokens in the prompt and the output together.
        min_length: If `min_tokens` is 0, no stop token comes before the prompt and the output have this many tokens.
            None takes the checkpoint's minimum.
        temperature: Divides the logits; 0 is greedy.
        top_k: Keeps the k likeliest tokens and any that tie with them; 0 or -1 keeps all.
        top_p: Keeps the fewest likeliest tokens that hold this share of the probability.
        min_p: Keeps the tokens that are at least this share as likely as the likeliest.
        repetition_penalty: Divides positive, and multiplies negative, logits of tokens in the prompt or output.
        presence_penalty: Is subtracted from the logit of each token in the output.
        frequency_penalty: Is subtracted once for each time that a token is in the output.
        penalty_window: The three penalties see only this many of the latest tokens; None sees all.
        logit_bias: Is added to the logits of these token ids; `-inf` bans one, and 0 lifts the checkpoint's ban.
        sequence_bias: The same for the last token of each sequence of two or more, right after the others. It is a dict
            from tuples of ids to biases, or a list of such pairs, and is kept as pairs.
        no_repeat_ngram_size: No run of this many tokens comes twice in the prompt and output. In this and the next four
            fields, None takes the checkpoint's value, and 0 for a size or () for tokens turns that off.
        encoder_no_repeat_ngram_size: The output repeats no run of this many tokens from the prompt.
        begin_suppress_tokens: The output does not begin with one of these.
        forced_bos_token_id: Follows a prompt of one token, or an encoder-decoder's start token.
        forced_eos_token_id: This, or one of up to eight, is the last token of an output that reaches `max_tokens`.
        seed: Makes the samples repeatable. Without it, the engine draws one.
        n: The number of independent samples.
        stop: Strings that end the output. The text ends before the string.
        stop_token_ids: Tokens that end the output, beside the checkpoint's own end tokens.
        ignore_eos: The checkpoint's end tokens and stop strings do not end the output.
        skip_special_tokens: Leaves special tokens out of the text.
        logprobs_mode: `raw` is the model's own distribution; `processed` is the one that was sampled.
        return_logits: Keeps the model's logits for each generated token, at one token a step.
        top_logprobs: Reports so many of the likeliest tokens at each position, up to 20.
        prompt_logprobs: Scores the prompt too, which is then computed even if it is cached.
        hidden_states: Keeps those of these layers, or with True of all, for each token that the model runs. Layer 0 is
            the embeddings and the last is after the final norm, as in transformers. It takes one token a step.
        steering: Adds a vector to the hidden state of each of these layers, at every position.
        processor_args: Up to four numbers for the engine's `logits_processor`.
        json_schema: The output is JSON that meets this dict, JSON text or pydantic model class. It is kept as text.
        regex: The whole output matches this.
        grammar: The output is a sentence of this Lark or GBNF grammar.
        choices: The output is one of these strings.
    """

    FIELD = "sampling parameter"

    max_tokens: int | None = 256
    min_tokens: int = 0
    max_length: int | None = None
    min_length: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_window: int | None = None
    logit_bias: Mapping[int, float] | None = dataclasses.field(default=None, hash=False)
    sequence_bias: Any = ()
    no_repeat_ngram_size: int | None = None
    encoder_no_repeat_ngram_size: int | None = None
    begin_suppress_tokens: Sequence[int] | None = None
    forced_bos_token_id: Any = None
    forced_eos_token_id: Any = None
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs_mode: str = "raw"
    return_logits: bool = False
    prompt_logprobs: bool = False
    top_logprobs: int = 0
    hidden_states: Sequence[int] | int | bool = ()
    steering: Mapping[int, Any] | None = dataclasses.field(default=None, hash=False, repr=False)
    processor_args: Sequence[float] = ()
    json_schema: Mapping[str, Any] | str | type | None = None
    regex: str | None = None
    grammar: str | None = None
    choices: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check = Checks(self)
        self._make_plain(check)
        check.integer("max_tokens", 1, optional=True)
        check.integer("max_length", 1, optional=True)
        check.integer("min_length", 0, optional=True)
        check.integer("min_tokens", 0)
        fits = self.max_tokens is None or self.min_tokens <= self.max_tokens
        check.require("min_tokens", fits, f"at most max_tokens ({self.max_tokens})")
        check.number("temperature", 0)
        check.integer("top_k", -1)
        check.number("top_p", 0, 1, above=True)
        check.number("min_p", 0, 1)
        check.number("repetition_penalty", 0, above=True)
        check.number("presence_penalty")
        check.number("frequency_penalty")
        check.integer("penalty_window", 1, optional=True)
        check.integer("seed", optional=True)
        check.integer("n", 1)
        check.integer("top_logprobs", 0)
        check.require("top_logprobs", self.top_logprobs <= MOST_TOP_LOGPROBS, f"at most {MOST_TOP_LOGPROBS}")
        check.choice("logprobs_mode", ("raw", "processed"))
        for name in ("ignore_eos", "skip_special_tokens", "return_logits", "prompt_logprobs"):
            check.flag(name)

        stop, stop_ids = _as_tuple(self.stop), _as_tuple(self.stop_token_ids)
        check.require("stop", all(isinstance(each, str) and each for each in stop), "strings that are not empty")
        check.require("stop_token_ids", all(map(_is_token, stop_ids)), "token ids, which are integers from 0")
        check.store("stop", stop)
        check.store("stop_token_ids", tuple(map(int, stop_ids)))
        self._check_biases(check)
        self._check_bans(check)
        self._check_probes(check)

        given = [kind for kind in KINDS if getattr(self, kind) is not None]
        if len(given) > 1:
            raise InvalidArgumentError(f"{' and '.join(given)} each constrain the output; give one of them")
        for kind in given:
            check.store(kind, checked(kind, getattr(self, kind)))

    def _make_plain(self, check: Checks) -> None:
        """Turns every array into Python's values. Steering vectors and a schema are large, and have their own way."""
        if isinstance(self.sequence_bias, Mapping):
            check.store("sequence_bias", list(self.sequence_bias.items()))
        for name, value in vars(self).items():
            if name in ("steering", "json_schema") or value is None or type(value) in (bool, int, float, str):
                continue
            try:
                check.store(name, plain_tree(value))
            except (TypeError, NotImplementedError, RecursionError) as error:  # Such as a random key, or a tracer.
                raise InvalidArgumentError(f"{name} must be plain values, but is a {type(value).__name__}") from error

    def _check_biases(self, check: Checks) -> None:
        """Of two keys that name one token or sequence, the later counts, as in a dict."""
        if (bias := self.logit_bias) is not None:
            wanted = "a dict from token ids to finite numbers or -inf"
            check.require("logit_bias", isinstance(bias, Mapping), wanted)
            pairs = [(integer_key(token), as_float(value)) for token, value in bias.items()]
            check.require("logit_bias", all(_is_token(token) and value < math.inf for token, value in pairs), wanted)
            check.store("logit_bias", {int(token): value for token, value in pairs})

        pairs = list(map(_as_tuple, _as_tuple(self.sequence_bias)))
        wanted = "sequences of two or more token ids (one goes in logit_bias), each with a finite number or -inf"
        check.require("sequence_bias", all(map(_is_biased_sequence, pairs)), wanted)
        by_sequence = {tuple(map(int, tokens)): as_float(value) for tokens, value in pairs}
        check.store("sequence_bias", tuple(by_sequence.items()))

    def _check_bans(self, check: Checks) -> None:
        check.integer("no_repeat_ngram_size", 0, optional=True)
        check.integer("encoder_no_repeat_ngram_size", 0, optional=True)
        for name in ("begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"):
            if getattr(self, name) is not None:
                tokens = _as_tuple(getattr(self, name))
                check.require(name, all(map(_is_token, tokens)), "token ids, which are integers from 0")
                check.store(name, tuple(dict.fromkeys(map(int, tokens))))
        for name in ("forced_bos_token_id", "forced_eos_token_id"):
            fits = len(getattr(self, name) or ()) <= MOST_FORCED_TOKENS
            check.require(name, fits, f"at most {MOST_FORCED_TOKENS} tokens")

    def _check_probes(self, check: Checks) -> None:
        layers = () if self.hidden_states is False else _as_tuple(self.hidden_states)
        if self.hidden_states is not True:
            check.require("hidden_states", all(map(is_integer, layers)), "True, or layers by number")
            check.store("hidden_states", tuple(dict.fromkeys(map(int, layers))))
        if self.steering is not None:
            if not isinstance(self.steering, Mapping) or not all(is_integer(integer_key(k)) for k in self.steering):
                raise InvalidArgumentError(f"steering must be a dict from layers to vectors, not {self.steering!r:.80}")
            vectors = {int(integer_key(layer)): values for layer, values in self.steering.items()}
            check.store("steering", {layer: _vector(layer, values) for layer, values in vectors.items()})
        args = tuple(map(as_float, _as_tuple(self.processor_args)))
        valid = len(args) <= MOST_PROCESSOR_ARGS and all(abs(each) <= np.finfo(np.float32).max for each in args)
        check.require("processor_args", valid, f"at most {MOST_PROCESSOR_ARGS} finite numbers")
        check.store("processor_args", args)

    @property
    def constrained(self) -> bool:
        return not (self.json_schema is None and self.regex is None and self.grammar is None and self.choices is None)

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def has_rules(self) -> bool:
        """Whether a ban or a bias depends on a token's position, or on the tokens before it."""
        by_position = self.begin_suppress_tokens or self.forced_bos_token_id or self.forced_eos_token_id
        return bool(by_position or self.sequence_bias or self.no_repeat_ngram_size or self.encoder_no_repeat_ngram_size)

    def first_stop(self, prompt_length: int) -> int:
        """The first position at which a stop token may be sampled."""
        return prompt_length + self.min_tokens if self.min_tokens else max(prompt_length, self.min_length or 0)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    value = plain(value)
    return tuple(map(plain, value)) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)


def _vector(layer: int, values: Any) -> tuple[float, ...]:
    """A copy, so that later changes to the caller's array cannot reach a request or its cached pages."""
    try:
        with np.errstate(over="ignore"):
            vector = as_array(list(map(plain, values)) if isinstance(values, list | tuple) else values)
            vector = vector.astype(np.float32)
    except (TypeError, ValueError, OverflowError):
        vector = np.full((), np.nan, np.float32)
    if vector.ndim != 1 or not np.isfinite(vector).all():
        raise InvalidArgumentError(
            f"steering needs a flat vector of finite numbers for layer {layer}, not {values!r:.80}"
        )
    return tuple(vector.tolist())


def _is_biased_sequence(pair: tuple[Any, ...]) -> bool:
    if len(pair) != 2 or not isinstance(pair[0], list | tuple):
        return False
    return len(pair[0]) > 1 and all(map(_is_token, pair[0])) and as_float(pair[1]) < math.inf


def _is_token(value: Any) -> bool:
    return is_integer(value) and value >= 0
