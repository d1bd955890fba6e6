"""Measures how much sooner a batch with one long prefix gets its first tokens with the prefix cache on.

Each run starts from an empty cache, so the prefix is computed once within the batch.
"""

import statistics

import numpy as np
from absl import app, flags

import mirjax

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
PROMPTS = flags.DEFINE_integer("prompts", 32, "Prompts that arrive together.")
SHARED = flags.DEFINE_integer("shared", 1024, "Tokens that all of them start with.")
OWN = flags.DEFINE_integer("own", 32, "Tokens that each adds.")
REPEATS = flags.DEFINE_integer("repeats", 1, "Runs to take the median of, after one that compiles.")


def last_first_token_s(enable_prefix_caching: bool) -> float:
    with mirjax.LLM(MODEL.value, enable_prefix_caching=enable_prefix_caching, progress=False) as llm:
        prompts = np.random.default_rng(0).integers(llm.vocab_size, size=(PROMPTS.value, SHARED.value + OWN.value))
        prompts[:, : SHARED.value] = prompts[0, : SHARED.value]
        times, runs = [], 1 + REPEATS.value
        for _ in range(runs):
            llm.clear_cache()
            completions = llm.generate(prompts, mirjax.SamplingParams(max_tokens=1, temperature=0))
            times.append(max(completion.timings.first_token_s for completion in completions))
        seconds = statistics.median(times[1:])
        computed = llm.stats().computed_tokens // runs
        print(f"cache {enable_prefix_caching!s:5}  {seconds:7.2f} s  {computed} tokens computed")
        return seconds


def main(_: list[str]) -> None:
    on, off = last_first_token_s(True), last_first_token_s(False)
    print(f"Measured: every prompt has its first token {off / on:.1f} times sooner")


if __name__ == "__main__":
    app.run(main)
