"""Measures what adapters cost: the throughput of a batch that has several, and the time to swap one.

    python experiments/benchmarks/lora_benchmark.py

Every adapter changes every projection of the blocks. One engine serves both sides, which take turns. A swap is the
extra time that a batch takes if one of its adapters is first replaced from a live model, up to the batch's first token.
"""

import functools
import itertools
import time
from collections.abc import Sequence

import jax
import numpy as np
from absl import app, flags, logging
from flax import nnx
from timing import summary, take_turns

import mirjax

_MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
_DTYPE = flags.DEFINE_string("dtype", "float32", "The engine's.")
_ADAPTERS = flags.DEFINE_integer("adapters", 8, "Adapters in the batch.", lower_bound=1)
_RANK = flags.DEFINE_integer("rank", 16, "Their rank.", lower_bound=1)
_BATCH = flags.DEFINE_integer("batch", 32, "Requests in the batch.", lower_bound=1)
_PROMPT = flags.DEFINE_integer("prompt_tokens", 32, "In each request.", lower_bound=1)
_OUTPUT = flags.DEFINE_integer("output_tokens", 65, "In each request.", lower_bound=2)
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Turns that each side takes.", lower_bound=2)


def train_a_little(model: nnx.Module, seed: int) -> None:
    generator = np.random.default_rng(seed)
    adapter = nnx.state(model, nnx.LoRAParam)
    adapter = jax.tree.map(lambda values: values + generator.normal(0, 0.01, values.shape).astype(np.float32), adapter)
    nnx.update(model, jax.block_until_ready(adapter))


def generate(llm: mirjax.LLM, names: Sequence[str | None], prompt_tokens: int, output_tokens: int) -> float:
    """Runs a batch with nothing cached. Returns the seconds from when every request had a token to the end."""
    llm.clear_cache()
    prompts = np.random.default_rng(0).integers(llm.vocab_size, size=(_BATCH.value, prompt_tokens)).tolist()
    params = [
        mirjax.SamplingParams(max_tokens=output_tokens, temperature=0, ignore_eos=True, lora=name)
        for name, _ in zip(itertools.cycle(names), prompts)
    ]
    completions = llm.generate(prompts, params)
    if error := next((completion.error for completion in completions if completion.error), None):
        raise RuntimeError(error)
    timings = [completion.timings for completion in completions]
    return max(timing.total_s for timing in timings) - max(timing.first_token_s or 0 for timing in timings)


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"unexpected arguments: {argv[1:]}")
    logging.set_verbosity(logging.WARNING)
    model = mirjax.load_model(_MODEL.value, lora=mirjax.LoRA(_RANK.value), progress=False)
    sizes = {"max_loras": _ADAPTERS.value, "max_lora_rank": _RANK.value, "max_num_seqs": _BATCH.value}
    llm = mirjax.LLM(_MODEL.value, dtype=_DTYPE.value, progress=False, **sizes)
    names, seeds = [f"adapter {number}" for number in range(_ADAPTERS.value)], itertools.count()
    for name in names:
        train_a_little(model, next(seeds))
        llm.add_lora(name, model)

    sides: dict[str, Sequence[str | None]] = {"base": [None], "all": names, "one": names[:1]}
    runs = {side: functools.partial(generate, llm, own, _PROMPT.value, _OUTPUT.value) for side, own in sides.items()}
    times = {side: np.array(own[1:]) for side, own in take_turns(runs, 1 + _ROUNDS.value).items()}
    print(f"the base: {summary(_BATCH.value * _OUTPUT.value / times['base'], 0)} tokens a second")
    print(f"{len(names)} adapters keep {summary(times['base'] / times['all'], 2)} of that")
    print(f"one adapter keeps {summary(times['base'] / times['one'], 2)}")

    steps, swaps = [], []
    for _ in range(1 + _ROUNDS.value):
        steps.append(generate(llm, names, 1, 17) / 16)
        train_a_little(model, next(seeds))
        start = time.perf_counter()
        generate(llm, names, 1, 1)
        middle = time.perf_counter()
        llm.add_lora(names[0], model)
        generate(llm, names, 1, 1)
        swaps.append(time.perf_counter() - middle - (middle - start))
    ratios = np.array(swaps[1:]) / steps[1:]
    print(f"a swap: {summary(1e3 * np.array(swaps[1:]), 0)} ms, or {summary(ratios, 1)} times one token of the batch")


if __name__ == "__main__":
    app.run(main)
