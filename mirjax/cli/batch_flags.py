"""The flags for batch inference, such as `--input`, `--output` and `--resume`, and the run over a file's rows."""

import logging
import os
from collections.abc import Callable

from absl import flags

from mirjax.cli.config_flags import read_settings
from mirjax.cli.files import input_files
from mirjax.cli.lora_flags import read_loras
from mirjax.config import EngineConfig
from mirjax.formats.lines import MOST_CHARS, decode
from mirjax.llm import LLM
from mirjax.tools.batch import FORMATS, Columns, Job, Output, format_1, read_rows, run_rows
from mirjax.tools.batch.rows import Row, Rows
from mirjax.tools.loras import engine_with_loras
from mirjax.types.errors import InvalidArgumentError

logger = logging.getLogger("mirjax")
_NEED_INPUT = ("input_format", "input_encoding", "max_row_chars", "resume")


def define_batch(values: flags.FlagValues, output: str = "With --input, a file of JSON Lines. Else stdout.") -> None:
    flags.DEFINE_string("input", None, "A file of text lines, JSON Lines or CSV; - is stdin.", flag_values=values)
    format_help = "The format of --input. By default it is inferred from the extension or the content."
    flags.DEFINE_enum("input_format", None, FORMATS, format_help, flag_values=values)
    flags.DEFINE_string(
        "input_encoding", "utf-8", "The encoding of an input with no byte-order mark.", flag_values=values
    )
    flags.DEFINE_integer("max_row_chars", MOST_CHARS, "A longer row is refused.", 1, 2**30, flag_values=values)
    flags.DEFINE_string("output", None, output, flag_values=values)
    flags.DEFINE_boolean("resume", False, "Skips the rows that --output already has.", flag_values=values)
    flags.DEFINE_boolean("overwrite", False, "Replaces an --output that exists.", flag_values=values)


def is_batch(values: flags.FlagValues, inline_flag: str | None, *, standalone_output: bool = False) -> bool:
    """Whether the command runs over a file. It raises for flags that conflict with the answer.

    Args:
        inline_flag: The flag that gives texts on the command line, in place of a file, if there is one.
        standalone_output: `--output` has a use without `--input`.
    """
    if values.input is None:
        for name in _NEED_INPUT if standalone_output else (*_NEED_INPUT, "output", "overwrite"):
            if values[name].present:
                raise InvalidArgumentError(f"--{name} goes with --input; give --input=FILE, or --input=- for stdin")
        return False
    if inline_flag is not None and values[inline_flag].present:
        raise InvalidArgumentError(f"--input and --{inline_flag} both say what to run; give one of them")
    if values.resume and values.overwrite:
        raise InvalidArgumentError("--resume keeps the output and --overwrite replaces it; give one of them")
    return True


def run_batch(
    values: flags.FlagValues, columns: Columns, job_for: Callable[[LLM], Job], file: str | None = None
) -> int:
    """Runs a job over the rows of `--input`, and returns the exit status. Files are checked before the model loads.

    The records go to `file`, or by default to `--output`.
    """
    source, target = (None if path == "-" else path for path in (values.input, file or values.output))
    settings, loras = read_settings(values), read_loras(values)
    settings["max_waiting"] = None  # The job bounds the queue itself, and a limit would fail valid rows.
    rows = read_rows(source, columns, values.input_format, values.input_encoding, values.max_row_chars)
    picked = {loras.default}

    def note_lora(row: Row) -> Row:
        picked.add(row.fields.get("lora"))
        return row

    rows = rows._replace(iterator=map(note_lora, rows.iterator))
    with Output(target, resume=values.resume, overwrite=values.overwrite, inputs=input_files(values)) as output:
        if values.overwrite and rows.pipe and target is not None:
            _refuse_piped_output(rows, target, values.input_encoding)
        if output.began_in_format_1:
            config = format_1.engine_config(EngineConfig(**settings), values.model, values.revision)
            settings["max_model_len"] = config.max_model_len
        with engine_with_loras(values.model, values.revision, loras.locations, **settings) as llm:
            if output.began_in_format_1:
                format_1.use_generation_config(llm)
            run_rows(rows, job_for(llm), output)
    if unused := [name for name in loras.locations if name not in picked]:
        advice = "name it in a row's `lora`, or give --lora=FOLDER with no name to apply it to every row"
        logger.warning("no row used the adapter %s; %s", " or ".join(map(repr, unused)), advice)
    if output.failed:
        logger.warning("%d of %d rows failed; see `error` in each", output.failed, output.rows)
    return int(output.failed > 0)


def _refuse_piped_output(rows: Rows, target: str, encoding: str) -> None:
    """Refuses `cat F | mirjax ... --output=F`, by comparing the pipe's first lines with the output file's."""
    if "\n" in rows.start and os.path.isfile(path := os.path.expanduser(target)):
        with open(path, "rb") as file:
            start = "".join(decode([file.read(4 * len(rows.start) + 4)], encoding))
        if start.startswith(rows.start):
            raise InvalidArgumentError(f"--output is the input {target}, or starts just as it does; name another file")
