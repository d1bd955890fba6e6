"""Serves a model over the OpenAI protocol."""

import dataclasses
import sys
from typing import Any

from absl import flags

from mirjax.cli.config_flags import define_model, read_settings
from mirjax.cli.files import text_or_file
from mirjax.cli.lora_flags import read_loras
from mirjax.server import ServerOptions, require_serve_extra
from mirjax.server.options import OPTION_FIELDS
from mirjax.tools.loras import engine_with_loras
from mirjax.types.errors import InvalidArgumentError

_DEFINERS: dict[Any, Any] = {int: flags.DEFINE_integer, float: flags.DEFINE_float}


def define(values: flags.FlagValues) -> None:
    for field in dataclasses.fields(ServerOptions):
        define_flag = _DEFINERS.get(field.type, flags.DEFINE_string)
        define_flag(field.name, field.default, OPTION_FIELDS[field.name].description, flag_values=values)
    flags.DEFINE_boolean("warmup", False, "Compiles the usual programs before listening.", flag_values=values)
    text = "A Jinja chat template, or a file that has one, in place of the checkpoint's."
    flags.DEFINE_string("chat_template", None, text, flag_values=values)
    text = "NAME=FOLDER or NAME=HUB_ID, a LoRA adapter that is served as the model NAME; may be repeated."
    flags.DEFINE_multi_string("lora", [], text, flag_values=values)
    define_model(values)


def run(values: flags.FlagValues) -> int:
    # All that can be checked is checked before the model loads.
    require_serve_extra()
    options: dict[str, Any] = {name: values[name].value for name in OPTION_FIELDS}
    ServerOptions(**options).bind().close()
    loras = read_loras(values).locations
    template = values.chat_template and text_or_file("chat_template", values.chat_template)

    with engine_with_loras(values.model, values.revision, loras, **read_settings(values)) as llm:
        if template:
            if llm.tokenizer is None:
                raise InvalidArgumentError("--chat_template needs a tokenizer, and the checkpoint has none; add one")
            llm.tokenizer.chat_template = template
        if values.warmup:
            llm.warmup()
        server = llm.serve(**options)
        server.wait(ready=lambda: print(f"mirjax: serving {server.model} at {server.url}", file=sys.stderr, flush=True))
    return 0
