"""A checkpoint's `generation_config.json`, read as transformers' `generate` reads it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mirjax.frontend.inputs import outside_vocabulary
from mirjax.types.errors import CheckpointError, InvalidArgumentError
from mirjax.types.params import SamplingParams
from mirjax.types.prompt import Prompt
from mirjax.types.values import as_float, is_integer

# Every field of transformers' `GenerationConfig` is in one of these three. Like transformers, we ignore other keys.
HONOURED = frozenset(
    {
        *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "num_return_sequences"),
        *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings"),
        *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"),
        *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "forced_bos_token_id", "forced_eos_token_id"),
        *("bos_token_id", "eos_token_id", "decoder_start_token_id"),
    }
)
HARMLESS = frozenset(
    {
        # How transformers computes, and what it returns beside the tokens.
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
        *("compile_config", "disable_compile", "continuous_batching_config", "pad_token_id", "renormalize_logits"),
        *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
        *("_from_model_config", "transformers_version"),
        # It acts only on logits that are not finite, for which a request here fails with `not_finite`.
        "remove_invalid_values",
        # These act only in beam search.
        *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty"),
        # Speculative decoding that keeps the distribution.
        *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit"),
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("assistant_lookbehind", "target_lookbehind"),
    }
)
# Each key maps to a test of whether transformers would act on it, given its value and all the others.
UNSUPPORTED: Mapping[str, Callable[[Any, Mapping[str, Any]], object]] = {
    "num_beams": lambda value, _: value != 1,
    "penalty_alpha": lambda value, others: value and not others.get("do_sample") and others.get("top_k") not in (0, 1),
    "typical_p": lambda value, others: others.get("do_sample") and as_float(value) < 1,
    "epsilon_cutoff": lambda value, others: others.get("do_sample") and 0 < as_float(value) < 1,
    "eta_cutoff": lambda value, others: others.get("do_sample") and 0 < as_float(value) < 1,
    "top_h": lambda _, others: others.get("do_sample"),
    "assistant_ensemble_weight": lambda _, others: others.get("use_mtp") or "assistant_early_exit" in others,
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty"), lambda value, _: value != 1),
    **dict.fromkeys(("token_healing", "is_assistant"), lambda value, _: value),
    **dict.fromkeys(("constraints", "force_words_ids", "dola_layers"), lambda *_: True),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), lambda *_: True),
}

# Fields of `SamplingParams` in which None stands for the checkpoint's value.
_INHERITED = (
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)
_NESTED = ("decoder", "generator", "text_config")


class GenerationConfig:
    """Gives the default `SamplingParams`, and adds the checkpoint's bans and stops to every request.

    Only the EOS tokens are validated at load, so a model with an unusable value can still embed and score.

    Args:
        generation: `generation_config.json`.
        config: `config.json`, whose keys are read instead if there is no such file.

    Attributes:
        values: The keys that are set.
    """

    def __init__(self, generation: Mapping[str, Any], config: Mapping[str, Any], vocab_size: int) -> None:
        from_config = _config_keys(config)
        self._file = "generation_config.json" if generation else "config.json"
        self._vocab_size = vocab_size
        self.values = _set_keys(generation) if generation else from_config
        if self.values.get("_from_model_config") and self.values.get("force_bos_token_to_be_generated"):
            self.values["forced_bos_token_id"] = self.values.get("bos_token_id")

        ends = self.values.get("eos_token_id", from_config.get("eos_token_id", []))
        self._end_tokens = ends if isinstance(ends, list) else [ends]
        if not all(map(is_integer, self._end_tokens)):
            raise CheckpointError(
                f"the checkpoint's eos_token_id must be an integer or a list of them, but is {ends!r:.80}"
            )

    @property
    def has_rules(self) -> bool:
        """Whether its bans need the step programs that are compiled with sampling rules."""
        return self._rules.has_rules

    def end_tokens(self, prompt: Sequence[int], tokenizer_end: int | None) -> list[int]:
        """The checkpoint's EOS tokens, plus the tokenizer's if there are none or the prompt has it, as chats do."""
        tokens = list(self._end_tokens)
        if tokenizer_end is not None and (not tokens or (tokenizer_end not in tokens and tokenizer_end in prompt)):
            tokens.append(tokenizer_end)
        return [token for token in tokens if 0 <= token < self._vocab_size]

    def start_token(self, default: int) -> int:
        """The first decoder token of an encoder-decoder."""
        key = "decoder_start_token_id" if "decoder_start_token_id" in self.values else "bos_token_id"
        token = self.values.get(key, default)
        with self._reading():
            _require(key, token, is_integer(token) and 0 <= token < self._vocab_size, "a token of the vocabulary")
        return token

    def with_timeout(self, prompt: Prompt) -> Prompt:
        """The prompt, with `max_time` as its `timeout_s` if it has none."""
        if prompt.timeout_s is not None or (seconds := self.values.get("max_time")) is None:
            return prompt
        with self._reading():
            _require("max_time", seconds, 0 <= as_float(seconds) < math.inf, "a number of seconds")
        return dataclasses.replace(prompt, timeout_s=seconds)

    def default_params(self, **overrides: Any) -> SamplingParams:
        """The checkpoint's default sampling parameters. `overrides` replace its values, under transformers' names."""
        values, rules = self.values | overrides, self._rules
        refused = [key for key, acts in UNSUPPORTED.items() if key in values and acts(values[key], values)]
        if refused:
            named = " and ".join(f"{key}={values[key]!r:.80}" for key in refused)
            raise CheckpointError(
                f"{self._file} sets {named}, which mirjax does not support; to generate without it, give your own "
                "SamplingParams, or --temperature on the command line"
            )
        with self._reading(", or give SamplingParams"):
            fields = _sampling(values) | _lengths(values)
            if "min_new_tokens" in values and not rules.stop:
                # `min_tokens` would hold back stop strings too. With those, `for_request` sets a `min_length`.
                fields |= {"min_tokens": values["min_new_tokens"], "min_length": 0}
                if "max_new_tokens" in values:
                    fields["min_tokens"] = min(values["min_new_tokens"], values["max_new_tokens"])
                elif "max_length" not in values:
                    fields["max_tokens"] = max(values["min_new_tokens"], SamplingParams.max_tokens or 0)
            return dataclasses.replace(rules, **fields)

    def for_request(self, params: SamplingParams, prompt_length: int) -> SamplingParams:
        """The params with the checkpoint's bans and stops, and with `max_length` turned into `max_tokens`.

        It raises `InvalidArgumentError` if the prompt leaves no room for output.
        """
        rules = self._rules
        fields = {name: getattr(rules, name) for name in _INHERITED if getattr(params, name) is None}
        if rules.logit_bias:
            fields["logit_bias"] = {**rules.logit_bias, **(params.logit_bias or {})}
        if rules.sequence_bias:
            fields["sequence_bias"] = (*rules.sequence_bias, *params.sequence_bias)
        if rules.stop and not params.ignore_eos:
            fields["stop"] = tuple(dict.fromkeys([*rules.stop, *params.stop]))
        if params.min_length is None and not params.min_tokens:
            min_new_tokens = self.values.get("min_new_tokens")
            fields["min_length"] = prompt_length + min_new_tokens if min_new_tokens else rules.min_length
        if params.max_tokens is None and params.max_length is not None:
            if prompt_length >= params.max_length:
                raise InvalidArgumentError(
                    f"max_length is {params.max_length}, which leaves no room for output after a prompt of "
                    f"{prompt_length} tokens; give max_tokens"
                )
            fields["max_tokens"] = params.max_length - prompt_length
            fields["min_tokens"] = min(params.min_tokens, fields["max_tokens"])
        changed = {name: value for name, value in fields.items() if value != getattr(params, name)}
        return dataclasses.replace(params, **changed) if changed else params

    @functools.cached_property
    def _rules(self) -> SamplingParams:
        """The bans, biases and stops that apply to every request."""
        values = self.values
        with self._reading():
            suppressed, biases = self._suppressed("suppress_tokens"), self._biases()
            biases |= {(token,): -math.inf for token in suppressed}
            min_new_tokens = values.get("min_new_tokens", 0)
            _require(
                "min_new_tokens",
                min_new_tokens,
                is_integer(min_new_tokens) and min_new_tokens >= 0,
                "an integer of at least 0",
            )
            return SamplingParams(
                logit_bias={tokens[0]: bias for tokens, bias in biases.items() if len(tokens) == 1} or None,
                sequence_bias={tokens: bias for tokens, bias in biases.items() if len(tokens) > 1},
                begin_suppress_tokens=self._suppressed("begin_suppress_tokens") or None,
                no_repeat_ngram_size=values.get("no_repeat_ngram_size") or None,
                encoder_no_repeat_ngram_size=values.get("encoder_no_repeat_ngram_size") or None,
                forced_bos_token_id=self._forced("forced_bos_token_id", suppressed),
                forced_eos_token_id=self._forced("forced_eos_token_id", suppressed),
                min_length=None if "min_new_tokens" in values else values.get("min_length") or None,
                stop=values.get("stop_strings", ()),
            )

    def _biases(self) -> dict[tuple[int, ...], float]:
        """Merges `sequence_bias` and `bad_words_ids`. A lone EOS token is never a bad word."""
        biases = {}
        for pair in self._list("sequence_bias"):
            valid = isinstance(pair, list) and len(pair) == 2 and as_float(pair[1]) < math.inf
            _require("sequence_bias", pair, valid, "pairs of token ids and a finite number or -inf")
            biases[self._sequence("sequence_bias", pair[0])] = pair[1]
        for word in self._list("bad_words_ids"):
            tokens = self._sequence("bad_words_ids", word)
            if len(tokens) > 1 or tokens[0] not in self._end_tokens:
                biases[tokens] = -math.inf
        return biases

    def _suppressed(self, key: str) -> list[int]:
        """The token ids under `key`, without any that are outside the vocabulary."""
        tokens = self._list(key)
        _require(key, tokens, all(map(is_integer, tokens)), "token ids")
        return [token for token in tokens if 0 <= token < self._vocab_size]

    def _forced(self, key: str, suppressed: Sequence[int]) -> list[int] | None:
        if (given := self.values.get(key)) is None:
            return None
        tokens = self._sequence(key, given if isinstance(given, list) else [given])
        allowed = [token for token in tokens if token not in suppressed]
        _require(key, given, bool(allowed), "a token that is not in suppress_tokens")
        return allowed

    def _list(self, key: str) -> list[Any]:
        items = self.values.get(key, [])
        _require(key, items, isinstance(items, list), "a list")
        return items

    def _sequence(self, key: str, tokens: Any) -> tuple[int, ...]:
        valid = isinstance(tokens, list) and bool(tokens) and all(map(is_integer, tokens))
        _require(key, tokens, valid, "made of lists of token ids")
        if problem := outside_vocabulary(key, tokens, self._vocab_size):
            raise InvalidArgumentError(problem)
        return tuple(tokens)

    @contextlib.contextmanager
    def _reading(self, other_fix: str = "") -> Iterator[None]:
        try:
            yield
        except InvalidArgumentError as error:
            raise CheckpointError(f"in {self._file}, {error}; repair it{other_fix}") from error


def _set_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _config_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """A nested text model's keys fill in what the outer config leaves out."""
    nested = [config[name] for name in _NESTED if config.get(name) and isinstance(config[name], Mapping)]
    return _set_keys(nested[0] if nested else {}) | _set_keys(config) | {"_from_model_config": True}


def _sampling(values: Mapping[str, Any]) -> dict[str, Any]:
    """The sampling fields.

    Decoding is greedy unless `do_sample` is set. Top-k, top-p and min-p are kept, for a caller who then raises the
    temperature.
    """
    samples = values.get("do_sample", False)
    _require("do_sample", samples, samples in (True, False), "true or false")
    fields = {key: values[key] for key in ("temperature", "top_k", "top_p", "min_p") if key in values}
    if as_float(fields.get("top_p")) > 1:
        del fields["top_p"]
    elif fields.get("top_p") == 0:  # transformers always keeps one token.
        fields |= {"top_p": 1, "top_k": 1}
    if not samples:
        fields = {key: value for key, value in fields.items() if _is_valid(key, value)} | {"temperature": 0}
    return fields | {"repetition_penalty": values.get("repetition_penalty", 1), "n": _count(values)}


def _count(values: Mapping[str, Any]) -> int:
    count = values.get("num_return_sequences", 1)
    _require("num_return_sequences", count, is_integer(count) and count > 0, "an integer of at least 1")
    return count


def _lengths(values: Mapping[str, Any]) -> dict[str, Any]:
    if (max_new_tokens := values.get("max_new_tokens")) is not None:
        _require(
            "max_new_tokens",
            max_new_tokens,
            is_integer(max_new_tokens) and max_new_tokens > 0,
            "an integer of at least 1",
        )
        return {"max_tokens": max_new_tokens}
    if "max_length" in values:
        return {"max_tokens": None, "max_length": values["max_length"]}
    return {}


def _is_valid(name: str, value: Any) -> bool:
    try:
        SamplingParams(**{name: value})
    except InvalidArgumentError:
        return False
    return True


def _require(key: str, value: Any, holds: bool, wanted: str) -> None:
    if not holds:
        raise InvalidArgumentError(f"{key} must be {wanted}, but has {value!r:.80}")
