"""English text that every Python has, so that benchmarks need no data set."""

import pydoc_data.topics
from collections.abc import Sequence
from typing import Any

import numpy as np


def manual_words() -> list[str]:
    """The words of Python's reference manual."""
    return [word for word in " ".join(pydoc_data.topics.topics.values()).split() if word.strip(".,").isalpha()]


def passages(count: int, median: int, most: int, seed: int = 0) -> list[str]:
    """Passages of the manual, whose lengths in words are log-normal."""
    generator, words = np.random.default_rng(seed), manual_words()
    lengths = (median * generator.lognormal(0, 0.9, count)).astype(int).clip(2, most)
    starts = generator.integers(len(words) - most, size=count)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def token_prompts(tokenizer: Any, lengths: Sequence[int]) -> list[list[int]]:
    """Tokenized passages of exactly these lengths. Repeated sentences are dropped, so none share a prefix."""
    sentences = dict.fromkeys(" ".join(manual_words()).split(". "))
    tokens = tokenizer(". ".join(sentences), add_special_tokens=False, verbose=False).input_ids
    if sum(lengths) > len(tokens):
        raise ValueError(f"the prompts need {sum(lengths)} tokens, but the manual has {len(tokens)}; ask for fewer")
    return [tokens[end - length : end] for end, length in zip(np.cumsum(lengths), lengths, strict=True)]
