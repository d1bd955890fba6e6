"""Measures `embed` against sentence-transformers on texts of mixed length, tokenizing included."""

import numpy as np
from absl import app, flags
from sentence_transformers import SentenceTransformer
from timing import median_seconds
from workloads import passages

import mirjax

MODEL = flags.DEFINE_string("model", "sentence-transformers/all-MiniLM-L6-v2", "A hub id or a folder.")
TEXTS = flags.DEFINE_integer("texts", 1000, "Their median length is 30 words.")
REPEATS = flags.DEFINE_integer("repeats", 3, "Runs to take the median of, after one that compiles.")


def main(_: list[str]) -> None:
    texts, vectors = passages(TEXTS.value, 30, 180), {}
    llm, peer = mirjax.LLM(MODEL.value, dtype="float32", progress=False), SentenceTransformer(MODEL.value)
    runs = {
        "mirjax": lambda: vectors.update(ours=llm.embed(texts)),
        "peer": lambda: vectors.update(theirs=peer.encode(texts, show_progress_bar=False)),
    }
    times = median_seconds(runs, REPEATS.value)
    print(f"{len(texts)} texts, {llm.stats().computed_tokens // (1 + REPEATS.value)} tokens")
    print(f"largest difference {np.abs(vectors['ours'] - vectors['theirs']).max():.1e}")
    print(f"mirjax {times['mirjax']:.2f} s, sentence-transformers {times['peer']:.2f} s")
    print(f"Measured: {times['peer'] / times['mirjax']:.2f} times as fast")


if __name__ == "__main__":
    app.run(main)
