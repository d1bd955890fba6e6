"""Prints a reward model's or a reranker's logits, as JSON Lines."""

from absl import flags

from mirjax.cli.batch_flags import define_batch, is_batch, run_batch
from mirjax.cli.config_flags import define_model, literal, load_engine
from mirjax.cli.files import json_line, stdin_lines
from mirjax.cli.lora_flags import define_lora, read_loras
from mirjax.tools.batch import Classifications
from mirjax.types.errors import InvalidArgumentError

DEFAULT_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
_PRINTED = ("label", "tokens", "truncated_tokens", "error")


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_string("prompt", None, "A text; may be repeated. Else a line of stdin each.", flag_values=values)
    pair_help = "The second text of a pair; may be repeated. Give one --prompt for all of them, or one for each."
    flags.DEFINE_multi_string("text_pair", None, pair_help, flag_values=values)
    flags.DEFINE_string("truncate", None, "A limit in tokens, or true or false.", flag_values=values)
    define_batch(values)
    define_lora(values)
    define_model(values, DEFAULT_MODEL)


def run(values: flags.FlagValues) -> int:
    truncate, lora = literal(values.truncate), read_loras(values).default
    if is_batch(values, "prompt") and is_batch(values, "text_pair"):
        return run_batch(values, Classifications.COLUMNS, lambda llm: Classifications(llm, truncate, lora))
    texts = values.prompt or stdin_lines("--prompt")
    prompts = _pairs(texts, values.text_pair) if values.text_pair else texts
    with load_engine(values) as llm:
        results = llm.classify(prompts, truncate=truncate, details=True, lora=lora)
    for result in results:
        logits = None if result.error else result.logits.tolist()
        print(json_line(logits=logits, **{name: getattr(result, name) for name in _PRINTED}))
    return int(any(result.error for result in results))


def _pairs(firsts: list[str], seconds: list[str]) -> list[tuple[str, str]]:
    if len(firsts) not in (1, len(seconds)):
        raise InvalidArgumentError(
            f"there are {len(firsts)} prompts but {len(seconds)} --text_pair; give one prompt, or one for each"
        )
    return list(zip(firsts if firsts[1:] else firsts * len(seconds), seconds, strict=True))
