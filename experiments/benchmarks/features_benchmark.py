"""Measures what a grammar, drafts and shared contexts cost or save, each against the same engine without them."""

import functools
import json

import numpy as np
from absl import app, flags
from timing import median_seconds
from workloads import manual_words, passages

import mirjax

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
PARTS = flags.DEFINE_list("parts", ["grammar", "drafts", "scoring"], "What to measure.")
SPECULATION = flags.DEFINE_string("speculation", "ngram", "Or a draft model.")
REPEATS = flags.DEFINE_integer("repeats", 3, "Runs to take the median of, after one that compiles.")

_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}}
_PEOPLE = {"type": "array", "minItems": 20, "items": {"properties": _PERSON, "required": [*_PERSON], "type": "object"}}
_CODE = '''def read_table(path, separator=","):
    """Reads a file of numbers, one row to a line."""
    rows = []
    with open(path, encoding="utf-8") as file:
        for line in file:
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            rows.append([float(cell) for cell in line.split(separator)])
    if not rows:
        raise ValueError(f"{path} holds no numbers")
    return rows
'''


def engine(**fields: object) -> mirjax.LLM:
    return mirjax.LLM(MODEL.value, dtype="float32", progress=False, **fields)


def grammar() -> None:
    """Eight requests of 64 tokens. The schema asks for more than that, so both runs make as many."""
    llm = engine()
    chats = [[{"role": "user", "content": f"List people from country {n} as JSON."}] for n in range(8)]

    def run(**fields: object) -> None:
        completions = llm.chat(chats, mirjax.SamplingParams(max_tokens=64, temperature=0.8, seed=0, **fields))
        assert all(len(completion.token_ids) == 64 for completion in completions)

    runs = {"free": functools.partial(run, ignore_eos=True), "schema": functools.partial(run, json_schema=_PEOPLE)}
    times = median_seconds(runs, REPEATS.value)
    print(f"Measured: a JSON schema at batch 8 keeps {times['free'] / times['schema']:.2f} of the throughput")


def drafts() -> None:
    """One request at a time. Both engines have the prompt cached, so the time is that of the output."""
    engines = {"plain": engine(), "drafts": engine(speculation=SPECULATION.value)}
    edit = f"```python\n{_CODE}```\n\nThe same function, with `rows` renamed to `table`:\n\n```python\n"
    tasks = {
        "copy and edit": (
            edit + _CODE[: _CODE.index("rows")] + "table",
            mirjax.SamplingParams(temperature=0, stop="```"),
        ),
        "a sampled story": ("Once upon a time", mirjax.SamplingParams(max_tokens=160, seed=0, ignore_eos=True)),
    }
    for task, (prompt, params) in tasks.items():
        before = engines["drafts"].stats()
        runs = {name: functools.partial(llm.generate, prompt, params) for name, llm in engines.items()}
        times, after = median_seconds(runs, REPEATS.value), engines["drafts"].stats()
        (plain,), (drafted,) = (run() for run in runs.values())
        assert plain.token_ids == drafted.token_ids
        accepted, checked = (after[name] - before[name] for name in ("accepted_drafts", "drafts"))
        print(
            f"{task}: {len(plain.token_ids)} tokens, {accepted} of {checked} drafts accepted: {json.dumps(plain.text)}"
        )
        print(f"Measured: with drafts, {task} is {times['plain'] / times['drafts']:.2f} times as fast")


def scoring() -> None:
    """Four contexts of 512 tokens, each with four continuations of 8, from an empty cache."""
    engines = {"shared": engine(), "full passes": engine(enable_prefix_caching=False)}
    tokenizer = engines["shared"].tokenizer
    contexts = np.reshape(tokenizer.encode(" ".join(manual_words()[:3000]))[:2048], (4, 512)).repeat(4, 0)
    continuations = [tokenizer.encode(text)[:8] for text in passages(16, 1000, 20)]

    def run(llm: mirjax.LLM) -> None:
        llm.clear_cache()
        llm.score(contexts, continuations)

    times = median_seconds({name: functools.partial(run, llm) for name, llm in engines.items()}, REPEATS.value)
    print(f"Measured: scoring is {times['full passes'] / times['shared']:.2f} times as fast as four full passes")


def main(_: list[str]) -> None:
    for part in PARTS.value:
        {"grammar": grammar, "drafts": drafts, "scoring": scoring}[part]()


if __name__ == "__main__":
    app.run(main)
