"""Writes a checkpoint's weights as orbax, in a folder that loads as any model does."""

from absl import flags

from mirjax.checkpoints import convert
from mirjax.errors import InvalidArgumentError


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("model", None, "A Hugging Face hub id, or a folder.", flag_values=values)
    flags.DEFINE_string("revision", None, "A branch, tag or commit on the hub.", flag_values=values)
    flags.DEFINE_string("output", None, "A new or empty folder.", flag_values=values)
    flags.DEFINE_string("dtype", None, "float32, bfloat16 or float16. Else as it is stored.", flag_values=values)


def run(values: flags.FlagValues) -> int:
    if not values.model or not values.output:
        raise InvalidArgumentError("convert needs both --model=ID and --output=FOLDER")
    print(convert(values.model, values.output, revision=values.revision, dtype=values.dtype))
    return 0
