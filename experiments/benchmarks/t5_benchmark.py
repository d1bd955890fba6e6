"""Measures Flan-T5 against transformers on requests whose sources and outputs both vary in length.

transformers gets its best of several batch sizes, with the requests sorted by their sources' length. Each of its
batches stops at the longest output that is asked of it.
"""

import functools

import numpy as np
import torch
import transformers
from absl import app, flags
from timing import median_seconds
from workloads import passages

import mirjax

MODEL = flags.DEFINE_string("model", "google/flan-t5-small", "A hub id or a folder.")
REQUESTS = flags.DEFINE_integer("requests", 64, "Sources have a median of 50 words, and outputs 4 to 64 tokens.")
REPEATS = flags.DEFINE_integer("repeats", 2, "Runs to take the median of, after one that compiles.")


def main(_: list[str]) -> None:
    texts = [f"Translate to German: {text}" for text in passages(REQUESTS.value, 50, 300)]
    counts = np.random.default_rng(0).integers(4, 65, len(texts)).tolist()
    llm = mirjax.LLM(MODEL.value, dtype="float32", progress=False)
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL.value, dtype="float32").eval()
    order, outputs = np.argsort([len(llm.tokenizer.encode(text)) for text in texts]).tolist(), {}

    def ours() -> None:
        llm.clear_cache()
        params = [mirjax.SamplingParams(max_tokens=n, min_tokens=n, temperature=0) for n in counts]
        outputs["ours"] = [completion.token_ids for completion in llm.generate(texts, params)]

    @torch.inference_mode()
    def theirs(size: int) -> None:
        for batch in (order[start : start + size] for start in range(0, len(order), size)):
            inputs = llm.tokenizer([texts[index] for index in batch], padding=True, return_tensors="pt")
            most = max(counts[index] for index in batch)
            rows = peer.generate(**inputs, max_new_tokens=most, min_new_tokens=most, do_sample=False).tolist()
            outputs.update({index: row[1 : 1 + counts[index]] for index, row in zip(batch, rows, strict=True)})

    times = median_seconds({0: ours, **{size: functools.partial(theirs, size) for size in (16, 32, 64)}}, REPEATS.value)
    same = sum(tokens == outputs[index] for index, tokens in enumerate(outputs["ours"]))
    print(f"{sum(counts)} new tokens; {same} of {len(texts)} outputs are equal")
    for size, seconds in times.items():
        print(f"{f'transformers in batches of {size}' if size else 'mirjax':32}{seconds:.2f} s")
    print(f"Measured: {min(times[size] for size in times if size) / times[0]:.2f} times as fast as the best of those")


if __name__ == "__main__":
    app.run(main)
