"""Compares a model's perplexity in int8 with that in full precision, on pieces of Python's reference manual.

python experiments/studies/int8_perplexity.py
"""

import math
from pydoc_data import topics

import numpy as np
from absl import app, flags

import mirjax

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-360M-Instruct", "A hub id or a folder.")
PIECES = flags.DEFINE_integer("pieces", 8, "How many pieces to score, spread evenly over the manual.")
LENGTH = flags.DEFINE_integer("length", 512, "The tokens in each.")


def losses(quantization: str | None) -> np.ndarray:
    """The mean negative log-probability of each piece."""
    with mirjax.LLM(MODEL.value, quantization=quantization, scan_layers=True, max_num_seqs=2) as llm:
        tokens = llm.tokenizer("\n".join(dict.fromkeys(topics.topics.values())), verbose=False).input_ids
        starts = np.linspace(0, len(tokens) - LENGTH.value, PIECES.value, dtype=int)
        pieces = [tokens[start : start + LENGTH.value] for start in starts]
        scores = llm.score([piece[:1] for piece in pieces], [piece[1:] for piece in pieces])
    return np.array([-np.mean(score.token_logprobs) for score in scores])


def main(_: list[str]) -> None:
    exact, rounded = losses(None), losses("int8")
    rises = np.expm1(rounded - exact)
    print(f"perplexity {math.exp(exact.mean()):.3f} in full precision and {math.exp(rounded.mean()):.3f} in int8")
    print(f"a rise of {math.expm1((rounded - exact).mean()):.2%}; by piece, {rises.min():.2%} to {rises.max():.2%}")


if __name__ == "__main__":
    app.run(main)
