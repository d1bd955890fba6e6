"""Measures lm-evaluation-harness with mirjax against its transformers model, on few-shot tasks of arithmetic.

Both run on the CPU in float32 with every core, and transformers gets its best batch size. A time is that of a whole
`evaluate`, with an empty prefix cache and no loading or compiling. The shots are either the same for every question,
as in MMLU, or drawn anew for each, which is the harness's default.
"""

import itertools
import logging
import os
import random
import time
from typing import Any, NamedTuple

os.environ |= {"JAX_PLATFORMS": "cpu", "TQDM_DISABLE": "1"}

import datasets
import lm_eval
import numpy as np
import torch
from absl import app, flags
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM

from mirjax.evaluation import MirjaxLM

TASKS: dict[str, dict[str, Any]] = {
    "phrases": {
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "options",
        "doc_to_target": "gold",
    },
    "letters": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}\n{% for each in options %}{{'ABCD'[loop.index0]}}. {{each}}\n{% endfor %}Answer:",
        "doc_to_choice": list("ABCD"),
        "doc_to_target": "gold",
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "solution",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 32},
    },
}
SAMPLERS = {"fixed": "first_n", "random": "default"}

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
QUESTIONS = flags.DEFINE_integer("questions", 8, "In each task.")
SHOTS = flags.DEFINE_integer("shots", 5, "Examples before each question.")
NAMES = flags.DEFINE_list("tasks", list(TASKS), "Choices of a few tokens or of one letter, and worked answers.")
DRAWS = flags.DEFINE_list("draws", list(SAMPLERS), "How the shots are picked.")
BATCH_SIZES = flags.DEFINE_list("batch_sizes", ["2", "8"], "Those that transformers tries.")


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    score: float
    responses: list[Any]


def problems(count: int, seed: int) -> datasets.Dataset:
    draw, rows = random.Random(seed), []
    for _ in range(count):
        who, what = draw.choice(["Ada", "Omar", "Mei", "Tom"]), draw.choice(["pears", "books", "coins", "red pens"])
        had, more = draw.randint(2, 9), draw.randint(2, 9)
        totals = draw.sample([had + more + error for error in (-1, 0, 1, 2)], 4)
        rows.append(
            {
                "question": f"{who} has {had} {what} and gets {more} more. How many are there now?",
                "options": [f"{total} {what}" for total in totals],
                "gold": totals.index(had + more),
                "solution": f"{had} + {more} = {had + more}, so {who} has {had + more} {what}.",
            }
        )
    return datasets.Dataset.from_list(rows)


def run(model: Any, name: str, draws: str, limit: int | None = None) -> Run:
    data = datasets.DatasetDict(train=problems(100, 0), test=problems(QUESTIONS.value, 1))
    config = {"task": name, "custom_dataset": lambda **_: data, "test_split": "test", "fewshot_split": "train"}
    config |= {"num_fewshot": SHOTS.value, "fewshot_config": {"sampler": SAMPLERS[draws]}}
    task = ConfigurableTask(config=config | TASKS[name])
    task.set_fewshot_seed(1234)
    start, cpu_start = time.perf_counter(), time.process_time()
    found = lm_eval.evaluate(model, {"tasks": {name: task}, "groups": {}}, limit=limit, bootstrap_iters=0)
    times, metrics = (time.perf_counter() - start, time.process_time() - cpu_start), found["results"][name]
    responses = [response for sample in found["samples"][name] for response in sample["filtered_resps"]]
    return Run(*times, metrics.get("acc,none", metrics.get("exact_match,none")), responses)


def agreement(ours: list[Any], theirs: list[Any]) -> str:
    if isinstance(ours[0], str):
        return f"{sum(one == other for one, other in zip(ours, theirs, strict=True))} of {len(ours)} texts are equal"
    return f"log-likelihoods differ by at most {np.abs(np.subtract(ours, theirs))[:, 0].max():.0e}"


def main(_: list[str]) -> None:
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    ours = MirjaxLM(MODEL.value, dtype="float32", progress=False)
    theirs = HFLM(MODEL.value, dtype="float32", device="cpu")
    torch.set_num_threads(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
    run(theirs, NAMES.value[0], DRAWS.value[0], limit=1)

    def compiled(name: str, draws: str) -> tuple[Run, int]:
        while True:
            ours.llm.clear_cache()
            before, result, after = ours.llm.stats(), run(ours, name, draws), ours.llm.stats()
            if after.compilations == before.compilations:
                return result, after.computed_tokens - before.computed_tokens

    totals = np.zeros(2)
    for name, draws in itertools.product(NAMES.value, DRAWS.value):
        (our_run, tokens), peers = compiled(name, draws), {}
        for size in map(int, BATCH_SIZES.value):
            theirs.batch_size_per_gpu = size
            peers[size] = run(theirs, name, draws)
        size, peer = min(peers.items(), key=lambda entry: entry[1].seconds)
        totals += peer.seconds, our_run.seconds
        print(f"{name}, {draws} shots: {peer.seconds / our_run.seconds:.2f} times as fast")
        for label, side in {f"mirjax, {tokens} tokens computed": our_run, f"transformers, batch {size}": peer}.items():
            print(f"  {label:32}{side.seconds:6.2f} s{side.cpu_seconds:7.2f} s of CPU  score {side.score:.3f}")
        print(f"  {agreement(our_run.responses, peer.responses)}", flush=True)
    print(f"Measured: {totals[0] / totals[1]:.2f} times as fast over all of these")


if __name__ == "__main__":
    app.run(main)
