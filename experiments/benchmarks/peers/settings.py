"""The flags that the benchmarks against peers and floors share."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags, logging
from timing import usable_cores

import mirjax
from mirjax_kernels.files import cache_home

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A Llama checkpoint with plain RoPE.")
DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16", "float16"], "Of all engines' weights and K/V.")
CONFIG = flags.DEFINE_string("config", "{}", "Fields of mirjax's config, as JSON.")
REPEATS = flags.DEFINE_integer("repeats", 9, "The most rounds of a case. Each side runs once in a round.", 1)
MIN_REPEATS = flags.DEFINE_integer("min_repeats", 2, "The rounds that a case takes however long they are.", 1)
SECONDS = flags.DEFINE_float("seconds", 30, "A case takes no further round that would end after so long.", 0)
CONVERTED = flags.DEFINE_string("converted_dir", str(cache_home() / "peers"), "Keeps the peers' converted weights.")
flags.DEFINE_alias("gguf_dir", "converted_dir")
logging.set_verbosity(logging.WARNING)


def define_numbers(name: str, default: str, meaning: str) -> flags.FlagHolder:
    holder = flags.DEFINE_list(name, default, f"{meaning} It may be empty.")
    message = "it takes whole numbers above zero, with commas between"
    flags.register_validator(holder, lambda values: all(value.isdecimal() and int(value) for value in values), message)
    return holder


def define_choices(name: str, default: Sequence[str], choices: Sequence[str]) -> flags.FlagHolder:
    holder = flags.DEFINE_list(name, list(default), message := f"It takes any of {', '.join(choices)}.")
    flags.register_validator(holder, lambda values: set(values) <= set(choices), message)
    return holder


def rounds() -> dict[str, Any]:
    return {"repeats": REPEATS.value, "seconds": SECONDS.value, "least": MIN_REPEATS.value}


def converted_folder() -> Path:
    return Path(CONVERTED.value)


def load_mirjax(**fields: Any) -> mirjax.LLM:
    return mirjax.LLM(MODEL.value, json.loads(CONFIG.value), dtype=DTYPE.value, progress=False, **fields)


def print_setting(llm: mirjax.LLM) -> None:
    print(
        f"{MODEL.value} in {DTYPE.value}, measured on {usable_cores()} threads, with {llm.config.attention} attention."
    )
    print("Each figure is the median over the rounds, with the least and the most.")
