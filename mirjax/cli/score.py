"""Prints the log-probabilities of continuations after a context, as JSON Lines."""

from absl import flags

from mirjax.cli.batch_flags import define_batch, is_batch, run_batch
from mirjax.cli.config_flags import define_model, load_engine
from mirjax.cli.files import json_line, stdin_lines
from mirjax.cli.lora_flags import define_lora, read_loras
from mirjax.tools.batch import Scores
from mirjax.types.errors import InvalidArgumentError

_PRINTED = ("total", "is_greedy", "token_ids", "token_logprobs", "error")


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_string("prompt", [""], "The context; one, or one for each continuation.", flag_values=values)
    flags.DEFINE_multi_string("continuation", None, "May be repeated. Else a line of stdin each.", flag_values=values)
    flags.DEFINE_float("temperature", 1.0, "Divides the logits.", flag_values=values)
    define_batch(values)
    define_lora(values)
    define_model(values)


def run(values: flags.FlagValues) -> int:
    lora = read_loras(values).default
    if is_batch(values, "continuation"):
        if len(values.prompt) > 1:
            raise InvalidArgumentError("with --input, give one --prompt, or a prompt in each row")
        return run_batch(values, Scores.COLUMNS, lambda llm: Scores(llm, values.prompt[0], values.temperature, lora))
    continuations = values.continuation or stdin_lines("--continuation")
    with load_engine(values) as llm:
        scores = llm.score(values.prompt, continuations, values.temperature, lora=lora)
    for score in scores:
        print(json_line(**{name: getattr(score, name) for name in _PRINTED}))
    return int(any(score.error for score in scores))
