"""A flag for each field of `SamplingParams` that makes sense on a command line."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import flags

from mirjax.cli.config_flags import literal
from mirjax.llm import LLM
from mirjax.types.errors import CheckpointError, InvalidArgumentError
from mirjax.types.params import SamplingParams

_FLAGS: dict[str, tuple[Callable[..., Any], str]] = {
    "max_tokens": (flags.DEFINE_integer, "The most tokens to generate."),
    "min_tokens": (flags.DEFINE_integer, "Nothing stops the output before this many."),
    "min_length": (flags.DEFINE_integer, "The same for end tokens, with the prompt; 0 lifts the checkpoint's minimum."),
    "temperature": (flags.DEFINE_float, "Divides the logits; 0 is greedy."),
    "top_k": (flags.DEFINE_integer, "Keeps the k likeliest tokens."),
    "top_p": (flags.DEFINE_float, "Keeps the fewest tokens that hold this share of the probability."),
    "min_p": (flags.DEFINE_float, "Keeps tokens at least this share as likely as the likeliest."),
    "repetition_penalty": (flags.DEFINE_float, "Above 1, discourages tokens in the prompt or output."),
    "presence_penalty": (flags.DEFINE_float, "Is subtracted from the logits of tokens in the output."),
    "frequency_penalty": (flags.DEFINE_float, "Is subtracted for each time that a token is in the output."),
    "penalty_window": (flags.DEFINE_integer, "The penalties see only this many of the latest tokens."),
    "logit_bias": (flags.DEFINE_string, "Added to logits, as '{token id: bias}'."),
    "no_repeat_ngram_size": (flags.DEFINE_integer, "No run of this many tokens comes twice; 0 turns it off."),
    "encoder_no_repeat_ngram_size": (flags.DEFINE_integer, "The output repeats no run of this many from the prompt."),
    "seed": (flags.DEFINE_integer, "Makes the samples repeatable."),
    "stop": (flags.DEFINE_multi_string, "A string that ends the output; may be repeated."),
    "stop_token_ids": (flags.DEFINE_multi_integer, "A token that ends the output; may be repeated."),
    "ignore_eos": (flags.DEFINE_boolean, "Goes on past the checkpoint's end tokens."),
    "skip_special_tokens": (flags.DEFINE_boolean, "Leaves special tokens out of the text."),
    "json_schema": (flags.DEFINE_string, "The output meets this JSON schema: its text, or a file."),
    "regex": (flags.DEFINE_string, "The whole output matches this."),
    "grammar": (flags.DEFINE_string, "The output follows this Lark or GBNF grammar: its text, or a file."),
    "choices": (flags.DEFINE_multi_string, "A string that the output may be; repeat it for each."),
}


def define_sampling(values: flags.FlagValues) -> None:
    for name, (define, text) in _FLAGS.items():
        define(name, None, text, flag_values=values)


def check_sampling(values: flags.FlagValues) -> None:
    """Finds an invalid value before the model is loaded."""
    read_sampling(values, SamplingParams(max_tokens=None))


def sampling_for(values: flags.FlagValues, llm: LLM) -> SamplingParams:
    """The checkpoint's params under the flags. If those cannot be used, `--temperature` lets the flags stand alone."""
    try:
        defaults = llm.default_params
    except CheckpointError:
        if not values["temperature"].present:
            raise
        defaults = SamplingParams()
    return read_sampling(values, defaults)


def read_sampling(values: flags.FlagValues, defaults: SamplingParams) -> SamplingParams:
    """A length that a flag gives wins over a default that it would conflict with."""
    present = (name for name in (*_FLAGS, "n") if name in values and values[name].present)
    given = {name: _read(name, values[name].value) for name in present}
    if "max_tokens" in given:
        given.setdefault("min_tokens", min(defaults.min_tokens, given["max_tokens"]))
    elif defaults.max_tokens is not None:
        given["max_tokens"] = max(defaults.max_tokens, given.get("min_tokens", 0))
    return dataclasses.replace(defaults, **given)


def _read(name: str, value: Any) -> Any:
    if name == "regex":
        return value
    if name not in ("json_schema", "grammar"):
        return literal(value)
    # Every schema has a brace, and every grammar a colon.
    if not os.path.isfile(value) and ("{" in value or ":" in value):
        return value
    try:
        return Path(value).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"--{name} takes its text or a file, which cannot be read: {error}") from error
