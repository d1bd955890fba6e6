"""Measures how much sooner a second question about one image has its first token."""

import time

import numpy as np
from absl import app, flags

import mirjax

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolVLM-256M-Instruct", "A hub id or a folder.")
IMAGE = flags.DEFINE_string("image", None, "A file. By default, 640 by 480 random pixels.")


def first_token_s(llm: mirjax.LLM, image: object, question: str) -> float:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    started = time.perf_counter()
    (completion,) = llm.chat([{"role": "user", "content": parts}], mirjax.SamplingParams(max_tokens=1, temperature=0))
    seconds = time.perf_counter() - started
    print(f"{seconds:7.2f} s, {completion.cached_tokens} of {len(completion.prompt_token_ids)} tokens cached")
    return seconds


def main(_: list[str]) -> None:
    image = IMAGE.value or np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)
    with mirjax.LLM(MODEL.value, progress=False) as llm:
        for _ in ("compiles", "counts"):
            llm.clear_cache()
            first, second = (first_token_s(llm, image, text) for text in ("What is this?", "Which colours are in it?"))
    print(f"Measured: the second question has its first token {first / second:.0f} times sooner")


if __name__ == "__main__":
    app.run(main)
