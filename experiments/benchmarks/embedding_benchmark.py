"""Measures `embed` and `classify` against sentence-transformers on texts of mixed length, tokenizing included."""

from collections.abc import Callable

import numpy as np
import torch
from absl import app, flags
from sentence_transformers import CrossEncoder, SentenceTransformer
from timing import summary, take_turns, usable_cores, wait_until_idle
from workloads import passages

import mirjax

EMBEDDERS = flags.DEFINE_list(
    "embedders",
    ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"],
    "Hub ids or folders of embedding models.",
)
RERANKERS = flags.DEFINE_list("rerankers", ["cross-encoder/ms-marco-MiniLM-L6-v2"], "The same of cross-encoders.")
TEXTS = flags.DEFINE_integer("texts", 1000, "Their median length is 30 words. A reranker reads each after a query.")
REPEATS = flags.DEFINE_integer("repeats", 3, "Rounds to take the median of, after one that compiles.", 1)


def compare(title: str, llm: mirjax.LLM, ours: Callable[[], np.ndarray], theirs: Callable[[], np.ndarray]) -> None:
    found: dict[str, np.ndarray] = {}
    runs = {"ours": lambda: found.update(ours=ours()), "theirs": lambda: found.update(theirs=theirs())}
    rounds = take_turns(runs, 1 + REPEATS.value, before=lambda _: wait_until_idle())
    times = {name: np.array(samples[1:]) for name, samples in rounds.items()}
    difference = np.abs(found["ours"].ravel() - found["theirs"].ravel()).max()
    print(f"{title}: {TEXTS.value} texts, {llm.stats().computed_tokens // (1 + REPEATS.value)} tokens")
    print(f"  largest difference {difference:.1e}")
    print(f"  mirjax {summary(times['ours'], 2)} s, sentence-transformers {summary(times['theirs'], 2)} s")
    print(f"  Measured: {summary(times['theirs'] / times['ours'], 2)} times as fast", flush=True)


def embed(model: str, texts: list[str]) -> None:
    peer = SentenceTransformer(model, device="cpu")
    with mirjax.LLM(model, dtype="float32", progress=False) as llm:
        runs = (lambda: llm.embed(texts)), (lambda: peer.encode(texts, show_progress_bar=False))
        compare(f"Embedding with {model}", llm, *runs)


def rerank(model: str, texts: list[str]) -> None:
    pairs = list(zip(passages(len(texts), 6, 20, seed=1), texts, strict=True))
    peer = CrossEncoder(model, device="cpu", activation_fn=torch.nn.Identity())
    with mirjax.LLM(model, dtype="float32", progress=False) as llm:
        runs = (lambda: llm.classify(pairs, truncate=True)), (lambda: peer.predict(pairs, show_progress_bar=False))
        compare(f"Reranking with {model}", llm, *runs)


def main(_: list[str]) -> None:
    torch.set_num_threads(usable_cores())
    texts = passages(TEXTS.value, 30, 180)
    for model in EMBEDDERS.value:
        embed(model, texts)
    for model in RERANKERS.value:
        rerank(model, texts)


if __name__ == "__main__":
    app.run(main)
