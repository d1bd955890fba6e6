"""Computes text embeddings, as JSON Lines or a NumPy file."""

from pathlib import Path

import numpy as np
from absl import flags

from mirjax.cli.batch_flags import define_batch, is_batch, run_batch
from mirjax.cli.config_flags import define_model, literal, load_engine
from mirjax.cli.files import input_files, json_line, require_writable, stdin_lines
from mirjax.cli.lora_flags import define_lora, read_loras
from mirjax.frontend.pooling import MODE_NAMES
from mirjax.output_guard import output_file
from mirjax.tools.batch import Embeddings
from mirjax.types.errors import InvalidArgumentError

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_string("prompt", None, "A text; may be repeated. Else a line of stdin each.", flag_values=values)
    flags.DEFINE_enum("pooling", None, list(MODE_NAMES), "Overrides the checkpoint's pooling.", flag_values=values)
    flags.DEFINE_boolean("normalize", None, "Scales each vector to length 1.", flag_values=values)
    flags.DEFINE_string("truncate", None, "A limit in tokens, or true or false.", flag_values=values)
    flags.DEFINE_string("prefix", None, "A text to put before each input.", flag_values=values)
    define_batch(values, output="A .npy file for the vectors, or with --input a file of JSON Lines. Else stdout.")
    define_lora(values)
    define_model(values, DEFAULT_MODEL)


def run(values: flags.FlagValues) -> int:
    options = {name: values[name].value for name in ("pooling", "normalize", "prefix")}
    options["truncate"] = literal(values.truncate)
    lora = read_loras(values).default
    if is_batch(values, "prompt", standalone_output=True):
        return run_batch(values, Embeddings.COLUMNS, lambda llm: Embeddings(llm, options, lora))
    file = None if values.output is None else _array_file(values)
    texts = values.prompt or stdin_lines("--prompt")
    with load_engine(values) as llm:
        results = llm.embed(texts, details=True, lora=lora, **options)
    if file is not None:
        np.save(file, np.array([result.vector for result in results]))
    else:
        for result in results:
            vector = None if result.error else result.vector.tolist()
            counts = {"tokens": result.tokens, "truncated_tokens": result.truncated_tokens}
            print(json_line(embedding=vector, **counts, error=result.error))
    return int(any(result.error for result in results))


def _array_file(values: flags.FlagValues) -> Path:
    """The checked path of the .npy output. Call it before the model loads, so that a bad path loses no work."""
    if not values.output.endswith(".npy"):
        raise InvalidArgumentError("--output must name a .npy file; for JSON Lines, give --input or redirect stdout")
    file = output_file(
        "--output",
        values.output,
        replaces=lambda _: values.overwrite,
        inputs=input_files(values),
        advice="name another file, or give --overwrite",
    )
    require_writable({"--output": file})
    return file
