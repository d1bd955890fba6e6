"""Converts a checkpoint to orbax or safetensors shards, in a folder that loads as a model."""

from typing import Any

from absl import flags

from mirjax.checkpoints import convert
from mirjax.checkpoints.conversion import FORMATS
from mirjax.types.errors import InvalidArgumentError


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("model", None, "A Hugging Face hub id, or a folder.", flag_values=values)
    flags.DEFINE_string("revision", None, "A branch, tag or commit on the hub.", flag_values=values)
    flags.DEFINE_string("weights", None, "A folder or hub id whose weights replace the model's.", flag_values=values)
    flags.DEFINE_string("output", None, "A new or empty folder.", flag_values=values)
    flags.DEFINE_enum("format", "orbax", FORMATS, "transformers loads safetensors too.", flag_values=values)
    flags.DEFINE_string("dtype", None, "float32, bfloat16 or float16. Else as it is stored.", flag_values=values)


def run(values: flags.FlagValues) -> int:
    if not values.model or not values.output:
        raise InvalidArgumentError("convert needs both --model=ID and --output=FOLDER")
    options: dict[str, Any] = {name: values[name].value for name in ("weights", "format", "revision", "dtype")}
    print(convert(values.model, values.output, **options))
    return 0
