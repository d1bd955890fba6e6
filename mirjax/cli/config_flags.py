"""`--model`, `--config=FILE` and `--config.FIELD=VALUE`, and the flag parsing that commands share."""

import ast
import dataclasses
import re
from typing import Any

from absl import flags

from mirjax.cli.lora_flags import read_loras
from mirjax.config import CONFIG_FIELDS, EngineConfig, config_of
from mirjax.config.files import read_config_file
from mirjax.llm import LLM
from mirjax.tools.loras import engine_with_loras
from mirjax.types.errors import InvalidArgumentError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def define_model(values: flags.FlagValues, default: str = DEFAULT_MODEL) -> None:
    """Defines `--model` and `--revision`, and the config's flags."""
    flags.DEFINE_string("model", default, "A Hugging Face hub id, or a folder.", flag_values=values)
    flags.DEFINE_string("revision", None, "A branch, tag or commit on the hub.", flag_values=values)
    define_config(values)


def define_config(values: flags.FlagValues) -> None:
    """Defines `--config`, and `--config.FIELD` for each field of `EngineConfig`."""
    flags.DEFINE_string("config", None, "A Python file whose get_config() gives engine settings.", flag_values=values)
    for field in dataclasses.fields(EngineConfig):
        define: Any = flags.DEFINE_boolean if field.type in (bool, bool | None) else flags.DEFINE_string
        text = CONFIG_FIELDS[field.name].description
        if field.default is not None:
            text += f" (default: {field.default})"
        define(f"config.{field.name}", None, text, flag_values=values)


def load_engine(values: flags.FlagValues) -> LLM:
    """The engine that the flags describe, with any adapters of `--lora`."""
    return engine_with_loras(values.model, values.revision, read_loras(values).locations, **read_settings(values))


def read_config(values: flags.FlagValues) -> EngineConfig:
    """The settings of the `--config` file, overridden by the `--config.FIELD` flags."""
    return EngineConfig(**read_settings(values))


def read_settings(values: flags.FlagValues) -> dict[str, Any]:
    """Those fields of `read_config` that the user set. In a file's `EngineConfig`, a default counts as not set."""
    in_file = {} if values.config is None else read_config_file(values.config)
    overrides = config_overrides(values)
    settings = config_of(in_file).replace(**overrides).to_dict()
    named = set(overrides)
    if not isinstance(in_file, EngineConfig):
        named.update(in_file.to_dict() if hasattr(in_file, "to_dict") else in_file)
    return {
        name: value for name, value in settings.items() if name in named or value is not CONFIG_FIELDS[name].default
    }


def config_overrides(values: flags.FlagValues) -> dict[str, Any]:
    """The value of each `--config.FIELD` flag that was given, by field."""
    given = (name for name in values if name.startswith("config.") and values[name].present)
    return {name.removeprefix("config."): literal(values[name].value) for name in given}


def read_batch_sizes(values: flags.FlagValues) -> list[int]:
    if not values.batch_sizes or not all(size.isdecimal() and int(size) for size in values.batch_sizes):
        raise InvalidArgumentError(f"batch_sizes must be positive integers such as 1,8,32, but is {values.batch_sizes}")
    return list(map(int, values.batch_sizes))


def refuse_flags(values: flags.FlagValues, names: tuple[str, ...], when: str) -> None:
    """Raises if any of these flags was given. `when` names the mode in which they have no effect."""
    if name := next((name for name in names if values[name].present), None):
        raise InvalidArgumentError(f"--{name} does nothing {when}; leave it out")


def literal(text: Any) -> Any:
    """Parses a flag's text as a Python literal. Text that is no literal stays a string."""
    if not isinstance(text, str):
        return text
    try:
        spelt = re.sub(r"-inf\b", "-1e999", text)
        return ast.literal_eval(spelt.title() if text.lower() in ("true", "false", "none") else spelt)
    except (ValueError, SyntaxError, TypeError):
        return text
