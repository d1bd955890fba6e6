"""Stores the activations of a file's texts, as safetensors shards."""

from absl import flags

from mirjax.cli.batch_flags import define_batch, is_batch, run_batch
from mirjax.cli.config_flags import define_model
from mirjax.cli.lora_flags import define_lora, read_loras
from mirjax.output_guard import output_folder
from mirjax.tools.batch.activations import INDEX, Activations, holds_activations
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.params import SamplingParams


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_string("site", None, "A site such as layers.3.resid_post; may be repeated.", flag_values=values)
    position = "A position to keep, of which -1 is the last; may be repeated. Else all."
    flags.DEFINE_multi_integer("position", None, position, flag_values=values)
    flags.DEFINE_integer("truncate", None, "Cuts each text to so many tokens.", 1, flag_values=values)
    flags.DEFINE_enum(
        "save_dtype", "float32", ["float32", "bfloat16"], "That of the stored floats.", flag_values=values
    )
    flags.DEFINE_integer("shard_bytes", 2**28, "About the size of a shard.", 1, flag_values=values)
    define_batch(values, output=f"A folder for the shards, and for {INDEX}, which says where each row is.")
    define_lora(values)
    define_model(values)


def run(values: flags.FlagValues) -> int:
    if missing := [name for name in ("site", "input", "output") if values[name].value is None]:
        raise InvalidArgumentError(
            f"--{missing[0]} is missing; give --site=layers.N.NAME, --input=FILE and --output=FOLDER"
        )
    is_batch(values, None)
    lora = read_loras(values).default
    params = SamplingParams(max_tokens=1, capture=values.site, capture_positions=values.position, lora=lora)
    folder = output_folder("--output", values.output, reuses=holds_activations)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidArgumentError(f"cannot make {values.output}: {error.strerror}; check the path") from None
    options = {"truncate": values.truncate, "dtype": values.save_dtype, "shard_bytes": values.shard_bytes}
    return run_batch(
        values, Activations.COLUMNS, lambda llm: Activations(llm, params, folder, **options), str(folder / INDEX)
    )
