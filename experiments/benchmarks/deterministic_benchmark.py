"""Measures what `deterministic=True` costs, against the same engine without it."""

import functools

import numpy as np
from absl import app, flags
from timing import median_seconds

import mirjax

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
DTYPE = flags.DEFINE_string("dtype", "float32", "Of both engines.")
BATCH_SIZES = flags.DEFINE_list("batch_sizes", ["1", "8", "32"], "Requests that decode together.")
CONTEXT = flags.DEFINE_integer("context", 128, "Tokens in each of their prompts.")
NEW_TOKENS = flags.DEFINE_integer("new_tokens", 32, "Tokens that each of them decodes.")
PREFILLS = flags.DEFINE_list("prefills", ["512"], "Lengths of prompts to prefill.")
REPEATS = flags.DEFINE_integer("repeats", 5, "Runs to take the median of, after one that compiles.")


def decode(llm: mirjax.LLM, prompts: np.ndarray) -> None:
    """The first run caches the prompts, so the others only decode."""
    llm.generate(prompts.tolist(), mirjax.SamplingParams(max_tokens=NEW_TOKENS.value, seed=0, ignore_eos=True))


def prefill(llm: mirjax.LLM, prompts: np.ndarray) -> None:
    llm.clear_cache()
    llm.generate(prompts.tolist(), mirjax.SamplingParams(max_tokens=1))


def main(_: list[str]) -> None:
    build = functools.partial(mirjax.LLM, MODEL.value, dtype=DTYPE.value, progress=False)
    engines = {flag: build(deterministic=flag) for flag in (False, True)}
    cases = [(f"decode at batch {n}", decode, (int(n), CONTEXT.value)) for n in BATCH_SIZES.value]
    cases += [(f"a prefill of {n} tokens", prefill, (1, int(n))) for n in PREFILLS.value]
    for seed, (name, run, shape) in enumerate(cases):
        prompts = np.random.default_rng(seed).integers(engines[True].vocab_size, size=shape)
        runs = {flag: functools.partial(run, llm, prompts) for flag, llm in engines.items()}
        times, tokens = median_seconds(runs, REPEATS.value), shape[0] * NEW_TOKENS.value if run is decode else shape[1]
        print(
            f"Measured: {name} takes {times[True] / times[False]:.2f} times as long "
            f"({tokens / times[True]:.0f} tokens a second against {tokens / times[False]:.0f})"
        )


if __name__ == "__main__":
    app.run(main)
