"""Measures what a shared prefix saves: in the time to the first token, and in decode.

`first_token` gives a batch with one long prefix to an engine with the prefix cache on, and to one with it off. Each run
starts from an empty cache, so the prefix is computed once within the batch. `decode` times the samples of a long prompt
against those of a short one. Attention that read the prompt once for each sample would make them several times slower.
"""

import functools
import statistics

import numpy as np
from absl import app, flags
from timing import summary, take_turns

import mirjax

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
MEASURE = flags.DEFINE_multi_enum("measure", ["first_token", "decode"], ["first_token", "decode"], "What to time.")
PROMPTS = flags.DEFINE_integer("prompts", 32, "Prompts that arrive together, or samples of one.")
SHARED = flags.DEFINE_integer("shared", 1024, "Tokens that all of them start with.")
OWN = flags.DEFINE_integer("own", 32, "Tokens that each adds.")
LENGTHS = flags.DEFINE_list("lengths", "16,2048", "The short and the long prompt, for decode.")
DECODED = flags.DEFINE_integer("decoded", 32, "Tokens that each sample decodes.")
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


def decode_step_ms() -> list[np.ndarray]:
    """For each prompt, the time of a step in each run. The prompts are cached, and the first token is not counted."""
    lengths, counts = list(map(int, LENGTHS.value)), (1, 1 + DECODED.value)
    with mirjax.LLM(MODEL.value, dtype="float32", progress=False) as llm:
        prompts = {length: np.random.default_rng(length).integers(llm.vocab_size, size=length) for length in lengths}

        def sample(length: int, max_tokens: int) -> None:
            params = mirjax.SamplingParams(n=PROMPTS.value, max_tokens=max_tokens, ignore_eos=True)
            llm.generate([prompts[length].tolist()], params)

        runs = {(length, count): functools.partial(sample, length, count) for length in lengths for count in counts}
        times = {name: np.array(seconds[1:]) for name, seconds in take_turns(runs, 1 + REPEATS.value).items()}
    return [1e3 * (times[length, counts[1]] - times[length, 1]) / DECODED.value for length in lengths]


def main(_: list[str]) -> None:
    if "first_token" in MEASURE.value:
        on, off = last_first_token_s(True), last_first_token_s(False)
        print(f"Measured: every prompt has its first token {off / on:.1f} times sooner")
    if "decode" in MEASURE.value:
        short, long = decode_step_ms()
        for length, steps in zip(LENGTHS.value, (short, long), strict=True):
            print(f"after {length:>5} tokens  {summary(steps, 1)} ms a step")
        print(f"Measured: {PROMPTS.value} samples take {summary(long / short, 2)} times as long after the long prompt")


if __name__ == "__main__":
    app.run(main)
