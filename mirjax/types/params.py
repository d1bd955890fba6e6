"""`SamplingParams`: how one request is sampled, and when it stops.

Each field is declared once, with `_param`. Its validation, its entry in `help`, its command-line flag and its column in
batch files and sweeps follow from that. `mirjax/sampling/options.py` sends a field to the device.
"""

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from mirjax.types import hook_params
from mirjax.types.checks import Check, Choice, Integer, Number, boolean, require
from mirjax.types.constraints import KINDS, checked
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.fields import Declaration, NamedFields, check_fields, declarations, document_fields
from mirjax.types.values import as_float, as_tuple, integer_key, is_integer, plain_tree

T = TypeVar("T")

MAX_TOP_LOGPROBS = 20
MAX_PROCESSOR_ARGS = 4
MAX_FORCED_TOKENS = 8
# The tokens of `sequence_bias`, `begin_suppress_tokens` and a source under `encoder_no_repeat_ngram_size`, together.
MAX_RULE_TOKENS = 8192
_MAX_WORDS, _MAX_WORD_CHARS = 1024, 2**14
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


class Flag(enum.Enum):
    """How the command line takes a sampling parameter."""

    NONE = enum.auto()  # It has no flag.
    BY_TYPE = enum.auto()  # An integer, a float, a boolean or a string, as the field's annotation says.
    LITERAL = enum.auto()  # A Python literal, such as a dict.
    TEXT_OR_FILE = enum.auto()
    REPEATED_TEXT = enum.auto()
    REPEATED_INTEGER = enum.auto()


@dataclasses.dataclass(frozen=True)
class ParamDeclaration(Declaration):
    """The declaration of one field of `SamplingParams`."""

    flag: Flag
    raw: bool

    def validate(self, name: str, value: Any) -> Any:
        return self.check(name, value if self.raw else _without_arrays(name, value))


def _param(default: T, check: Check, help: str, flag: Flag = Flag.BY_TYPE, *, raw: bool = False, **options: Any) -> T:
    """Declares a field. Arrays become Python values before the `check` sees them, unless it takes them `raw`.

    The `options` are `hash` and `repr`, as in `dataclasses.field`.
    """
    return ParamDeclaration(default, check, help, flag, raw).as_field(**options)


def _without_arrays(name: str, value: Any) -> Any:
    try:
        return plain_tree(value)
    except (TypeError, NotImplementedError, RecursionError) as error:  # Such as a random key, or a tracer.
        raise InvalidArgumentError(f"{name} must be plain values, but is a {type(value).__name__}") from error


def _is_token(value: Any) -> bool:
    return is_integer(value) and value >= 0


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    tokens = as_tuple(value)
    require(name, value, all(map(_is_token, tokens)), "token ids, which are integers from 0")
    return tuple(map(int, tokens))


def _distinct_token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(dict.fromkeys(_token_ids(name, value)))


def _forced_token_ids(name: str, value: Any) -> tuple[int, ...]:
    tokens = _distinct_token_ids(name, value)
    require(name, tokens, len(tokens) <= MAX_FORCED_TOKENS, f"at most {MAX_FORCED_TOKENS} tokens")
    return tokens


def _allowed_token_ids(name: str, value: Any) -> tuple[int, ...]:
    tokens = _distinct_token_ids(name, value)
    require(name, value, bool(tokens), "at least one token id, or None to allow all")
    return tokens


def _words(name: str, value: Any) -> tuple[str, ...]:
    words = as_tuple(value)
    require(name, value, all(isinstance(word, str) and word.strip() for word in words), "strings that are not blank")
    if len(words) > _MAX_WORDS or sum(map(len, words)) > _MAX_WORD_CHARS:
        raise InvalidArgumentError(
            f"{name} may be {_MAX_WORDS:,} texts, of {_MAX_WORD_CHARS:,} characters in all; give fewer"
        )
    return tuple(dict.fromkeys(words))


def _prompt_logprobs(name: str, value: Any) -> bool:
    if is_integer(value):  # As in vLLM.
        raise InvalidArgumentError(
            f"{name} must be True or False, but is {value}; use {name}=True, top_logprobs={value}"
        )
    return boolean(name, value)


def _stop_strings(name: str, value: Any) -> tuple[str, ...]:
    strings = as_tuple(value)
    require(name, value, all(isinstance(text, str) and text for text in strings), "strings that are not empty")
    return strings


def _name(name: str, value: Any) -> str:
    require(name, value, isinstance(value, str) and value != "", "a name that is not empty")
    return str(value)


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    """Of two keys that name one token, such as 5 and "5", the later counts."""
    wanted = "a dict from token ids to finite numbers or -inf"
    require(name, value, isinstance(value, Mapping), wanted)
    pairs = [(integer_key(token), as_float(bias)) for token, bias in value.items()]
    require(name, value, all(_is_token(token) and bias < math.inf for token, bias in pairs), wanted)
    return {int(token): bias for token, bias in pairs}


def _sequence_bias(name: str, value: Any) -> tuple[tuple[tuple[int, ...], float], ...]:
    """Of two pairs with the same sequence, the later counts."""
    # A dict becomes pairs first, since a key that is an array would become a list, which cannot be a key.
    value = _without_arrays(name, list(value.items()) if isinstance(value, Mapping) else value)
    pairs = list(map(as_tuple, as_tuple(value)))
    wanted = "sequences of two or more token ids (one goes in logit_bias), each with a finite number or -inf"
    require(name, value, all(map(_is_biased_sequence, pairs)), wanted)
    return tuple({tuple(map(int, tokens)): as_float(bias) for tokens, bias in pairs}.items())


def _is_biased_sequence(pair: tuple[Any, ...]) -> bool:
    if len(pair) != 2 or not isinstance(pair[0], list | tuple):
        return False
    return len(pair[0]) > 1 and all(map(_is_token, pair[0])) and as_float(pair[1]) < math.inf


def _processor_args(name: str, value: Any) -> tuple[float, ...]:
    args = tuple(map(as_float, as_tuple(value)))
    valid = len(args) <= MAX_PROCESSOR_ARGS and all(abs(arg) <= _MAX_FLOAT32 for arg in args)
    require(name, value, valid, f"at most {MAX_PROCESSOR_ARGS} finite numbers")
    return args


@jax.tree_util.register_static
@document_fields
@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams(NamedFields):
    """How a request's tokens are sampled, when it stops, and what it returns.

    The logits pass through the biases, the penalties, the bans, the temperature, top-k, top-p and min-p, in that order.
    The end tokens, stop strings, bans and biases of the checkpoint's generation config apply as well. Any value may be
    a NumPy, JAX or torch scalar or array, and an integer key may be a string, as in JSON.
    """

    FIELD = "sampling parameter"

    # Length.
    max_tokens: int | None = _param(
        256,
        Integer(1, optional=True),
        "The most tokens to generate. None fills the context, or gives `max_model_len` tokens if the context slides.",
    )
    min_tokens: int = _param(0, Integer(0), "The fewest tokens to generate. Nothing stops the output before that.")
    max_length: int | None = _param(
        None, Integer(1), "The most tokens in the prompt and the output together, if `max_tokens` is None.", Flag.NONE
    )
    min_length: int | None = _param(
        None,
        Integer(0),
        "The fewest tokens in the prompt and the output together before a stop token, if `min_tokens` is 0. By default "
        "it is the checkpoint's minimum, and 0 lifts that.",
    )

    # The distribution.
    temperature: float = _param(1.0, Number(0), "Divides the logits. 0 is greedy decoding.")
    top_k: int = _param(0, Integer(-1), "Keeps the k likeliest tokens, and any that tie with them. 0 or -1 keeps all.")
    top_p: float = _param(
        1.0, Number(0, 1, above=True), "Keeps the fewest likeliest tokens that hold this share of the probability."
    )
    min_p: float = _param(0.0, Number(0, 1), "Keeps the tokens with at least this share of the highest probability.")

    # Penalties and biases.
    repetition_penalty: float = _param(
        1.0,
        Number(0, above=True),
        "Divides the positive, and multiplies the negative, logits of tokens in the prompt or the output. Above 1 it "
        "discourages repeats.",
    )
    presence_penalty: float = _param(0.0, Number(), "Subtracted from the logit of every token that is in the output.")
    frequency_penalty: float = _param(
        0.0, Number(), "Subtracted from a token's logit for each time it is in the output."
    )
    penalty_window: int | None = _param(
        None, Integer(1), "The three penalties count only this many of the latest tokens. By default they count all."
    )
    logit_bias: Mapping[int, float] | None = _param(
        None,
        _logit_bias,
        "A dict from token ids to what is added to their logits. -inf bans a token, and 0 lifts the checkpoint's ban.",
        Flag.LITERAL,
        hash=False,
    )
    sequence_bias: Any = _param(
        (),
        _sequence_bias,
        "Biases the last token of a sequence of two or more, right after its other tokens. It is a dict from tuples of "
        "ids to biases, or a list of such pairs, and is stored as pairs.",
        Flag.NONE,
        raw=True,
    )

    # Bans and forced tokens.
    allowed_token_ids: Sequence[int] | None = _param(
        None, _allowed_token_ids, "Bans every other token, the end tokens too.", Flag.REPEATED_INTEGER
    )
    bad_words: str | Sequence[str] = _param(
        (),
        _words,
        "Bans the last token of each of these texts, with and without a space before it.",
        Flag.REPEATED_TEXT,
    )
    no_repeat_ngram_size: int | None = _param(
        None,
        Integer(0),
        "No n-gram of this size occurs twice in the prompt and the output. By default it is the checkpoint's, and 0 "
        "turns it off.",
    )
    encoder_no_repeat_ngram_size: int | None = _param(
        None,
        Integer(0),
        "The output repeats no n-gram of this size from the prompt. By default it is the checkpoint's, and 0 turns it "
        "off.",
    )
    begin_suppress_tokens: Sequence[int] | None = _param(
        None,
        _distinct_token_ids,
        "Tokens that the output may not begin with. None takes the checkpoint's, and () allows all.",
        Flag.NONE,
    )
    forced_bos_token_id: Any = _param(
        None,
        _forced_token_ids,
        "The token that follows a prompt of one token, or an encoder-decoder's start token. None takes the "
        "checkpoint's, and () forces none.",
        Flag.NONE,
    )
    forced_eos_token_id: Any = _param(
        None,
        _forced_token_ids,
        f"The last token of an output that reaches `max_tokens`, or up to {MAX_FORCED_TOKENS} to choose from. None "
        "takes the checkpoint's, and () forces none.",
        Flag.NONE,
    )

    # Samples and stops.
    seed: int | None = _param(None, Integer(), "Makes the samples repeatable. Without it, the engine draws a seed.")
    n: int = _param(1, Integer(1), "The number of independent samples for each prompt.")
    stop: str | Sequence[str] = _param(
        (), _stop_strings, "Strings that end the output. The text ends before the string.", Flag.REPEATED_TEXT
    )
    stop_token_ids: Sequence[int] = _param(
        (), _token_ids, "Tokens that end the output, beside the checkpoint's end tokens.", Flag.REPEATED_INTEGER
    )
    ignore_eos: bool = _param(False, boolean, "Goes on past the checkpoint's end tokens and stop strings.")

    # What is returned.
    include_stop_str_in_output: bool = _param(
        False, boolean, "Keeps the stop string, or the text of the stop token, at the end of the text."
    )
    skip_special_tokens: bool = _param(True, boolean, "Leaves special tokens out of the text.")
    logprobs_mode: str = _param(
        "raw",
        Choice(("raw", "processed", "unnormalized")),
        "Whether log-probabilities are the model's, those of the distribution that was sampled, or the model's after "
        "the biases, penalties and bans with no second softmax, as beam search ranks them.",
        Flag.NONE,
    )
    return_logits: bool = _param(
        False, boolean, "Returns the model's logits for each generated token. A step then decodes one token.", Flag.NONE
    )
    prompt_logprobs: bool = _param(
        False,
        _prompt_logprobs,
        "Returns the prompt's log-probabilities. The prompt is computed even if it is cached.",
        Flag.NONE,
    )
    top_logprobs: int = _param(
        0,
        Integer(0, MAX_TOP_LOGPROBS),
        f"Returns this many of the likeliest tokens at each position, up to {MAX_TOP_LOGPROBS}.",
        Flag.NONE,
    )
    hidden_states: Sequence[int] | int | bool = _param(
        (),
        hook_params.layers,
        "Returns the hidden states of these layers, or with True of all, for each token that the model runs. Layer 0 "
        "is the embeddings and the last is after the final norm, as in transformers. A step then decodes one token.",
        Flag.NONE,
    )
    capture: Sequence[str] | str = _param(
        (),
        hook_params.sites,
        "Returns the activations at these sites, such as `layers.3.resid_post`, or what a hook there reports.",
        Flag.NONE,
    )
    capture_positions: Sequence[int] | int | str | None = _param(
        None,
        hook_params.positions,
        "Limits `capture` and `hidden_states` to these positions, of which -1 is the prompt's last. `output` stands "
        "for those that give the output tokens.",
        Flag.NONE,
    )
    return_routed_experts: bool = _param(
        False, boolean, "Returns the experts that each token was routed to, in a mixture of experts.", Flag.NONE
    )

    # Interventions.
    lora: str | None = _param(None, _name, "The name of a LoRA adapter that `add_lora` was given.", Flag.NONE)
    steering: Mapping[int, Any] | None = _param(
        None,
        hook_params.steering,
        "A dict from layers to vectors. Each is added to that layer's hidden state at every position.",
        Flag.NONE,
        raw=True,
        hash=False,
        repr=False,
    )
    patch: Mapping[str, Any] | None = _param(
        None,
        hook_params.patch,
        "Replaces activations: `{site: {position: value}}`, with `(position, head)` for one head, or "
        "`{site: values}` for the positions from 0.",
        Flag.NONE,
        raw=True,
        hash=False,
        repr=False,
    )
    hook_args: Mapping[str, Mapping[str, Any] | None] | None = _param(
        None,
        hook_params.hook_args,
        "Keyword arguments for the engine's `hooks`, by their sites. None turns one off.",
        Flag.NONE,
        raw=True,
        hash=False,
        repr=False,
    )
    processor_args: Sequence[float] = _param(
        (), _processor_args, f"Up to {MAX_PROCESSOR_ARGS} numbers for the engine's `logits_processor`.", Flag.NONE
    )

    # Structured output. A request has at most one of these.
    json_schema: Mapping[str, Any] | str | type | None = _param(
        None,
        checked,
        "The output is JSON that meets this schema: a dict, JSON text or a pydantic model class.",
        Flag.TEXT_OR_FILE,
        raw=True,
    )
    regex: str | None = _param(None, checked, "The whole output matches this regular expression.")
    grammar: str | None = _param(None, checked, "The output follows this Lark or GBNF grammar.", Flag.TEXT_OR_FILE)
    choices: Sequence[str] | None = _param(None, checked, "The output is one of these strings.", Flag.REPEATED_TEXT)

    def __post_init__(self) -> None:
        constraints = [kind for kind in KINDS if getattr(self, kind) is not None]
        if len(constraints) > 1:
            raise InvalidArgumentError(f"{' and '.join(constraints)} each constrain the output; give one of them")
        check_fields(self, PARAM_FIELDS)
        fits = self.max_tokens is None or self.min_tokens <= self.max_tokens
        require("min_tokens", self.min_tokens, fits, f"at most max_tokens ({self.max_tokens})")

    @property
    def constrained(self) -> bool:
        """Whether a schema, a regex, a grammar or choices constrain the output."""
        return not (self.json_schema is None and self.regex is None and self.grammar is None and self.choices is None)

    @property
    def has_penalties(self) -> bool:
        """Whether any penalty is on, so that the sampler needs the request's earlier tokens."""
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def has_bias(self) -> bool:
        """Whether some tokens are banned or biased at every position."""
        return bool(self.logit_bias or self.allowed_token_ids)

    @property
    def has_rules(self) -> bool:
        """Whether a ban or a bias depends on a token's position, or on the tokens before it."""
        by_position = self.begin_suppress_tokens or self.forced_bos_token_id or self.forced_eos_token_id
        return bool(by_position or self.sequence_bias or self.no_repeat_ngram_size or self.encoder_no_repeat_ngram_size)

    def first_stop(self, prompt_length: int) -> int:
        """The first position at which a stop token may be sampled."""
        return prompt_length + self.min_tokens if self.min_tokens else max(prompt_length, self.min_length or 0)


PARAM_FIELDS: Mapping[str, ParamDeclaration] = declarations(SamplingParams)
