"""The sampling flags of `generate` and `chat`, which follow from the declarations in `SamplingParams`."""

import dataclasses
from collections.abc import Callable
from typing import Any

from absl import flags

from mirjax.cli.config_flags import literal
from mirjax.cli.files import text_or_file
from mirjax.cli.lora_flags import read_loras
from mirjax.llm import LLM
from mirjax.types.errors import CheckpointError
from mirjax.types.params import PARAM_FIELDS, Flag, SamplingParams

_Define = Callable[..., Any]
_DEFINE_BY_TYPE: dict[Any, _Define] = {
    **dict.fromkeys([int, int | None], flags.DEFINE_integer),
    **dict.fromkeys([float, float | None], flags.DEFINE_float),
    **dict.fromkeys([bool, bool | None], flags.DEFINE_boolean),
    **dict.fromkeys([str, str | None], flags.DEFINE_string),
}
# The function that defines each other kind of flag, and what it adds to the help.
_DEFINE_BY_KIND: dict[Flag, tuple[_Define, str]] = {
    Flag.LITERAL: (flags.DEFINE_string, " Give it as a Python literal."),
    Flag.TEXT_OR_FILE: (flags.DEFINE_string, " Give its text, or a file."),
    Flag.REPEATED_TEXT: (flags.DEFINE_multi_string, " Repeat the flag for each."),
    Flag.REPEATED_INTEGER: (flags.DEFINE_multi_integer, " Repeat the flag for each."),
}


def define_sampling(values: flags.FlagValues) -> None:
    """Defines a flag for each sampling parameter that declares one. None has a default, as the checkpoint gives it."""
    for field in dataclasses.fields(SamplingParams):
        declared = PARAM_FIELDS[field.name]
        if declared.flag is Flag.BY_TYPE:
            _DEFINE_BY_TYPE[field.type](field.name, None, declared.description, flag_values=values)
        elif declared.flag is not Flag.NONE:
            define, usage = _DEFINE_BY_KIND[declared.flag]
            define(field.name, None, declared.description + usage, flag_values=values)


def check_sampling(values: flags.FlagValues) -> None:
    """Raises for an invalid flag, before the model is loaded."""
    read_sampling(values, SamplingParams(max_tokens=None))


def sampling_for(values: flags.FlagValues, llm: LLM) -> SamplingParams:
    """The checkpoint's generation config, overridden by the flags.

    If mirjax cannot honour that config, `--temperature` lets the flags stand alone.
    """
    try:
        defaults = llm.default_params
    except CheckpointError:
        if not values["temperature"].present:
            raise
        defaults = SamplingParams()
    return dataclasses.replace(read_sampling(values, defaults), lora=read_loras(values).default)


def read_sampling(values: flags.FlagValues, defaults: SamplingParams) -> SamplingParams:
    """The `defaults`, overridden by the flags. A length from a flag wins over a default that conflicts with it."""
    given = {
        name: _read_flag(name, declared.flag, values[name].value)
        for name, declared in PARAM_FIELDS.items()
        if declared.flag is not Flag.NONE and values[name].present
    }
    if "max_tokens" in given:
        given.setdefault("min_tokens", min(defaults.min_tokens, given["max_tokens"]))
    elif defaults.max_tokens is not None:
        given["max_tokens"] = max(defaults.max_tokens, given.get("min_tokens", 0))
    return dataclasses.replace(defaults, **given)


def _read_flag(name: str, kind: Flag, value: Any) -> Any:
    if kind is Flag.LITERAL:
        return literal(value)
    if kind is Flag.TEXT_OR_FILE:
        return text_or_file(name, value)
    return value
