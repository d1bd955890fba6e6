"""English text that every Python has, so that benchmarks need no data set."""

import pydoc_data.topics

import numpy as np


def manual_words() -> list[str]:
    """The words of Python's reference manual."""
    return [word for word in " ".join(pydoc_data.topics.topics.values()).split() if word.strip(".,").isalpha()]


def passages(count: int, median: int, most: int, seed: int = 0) -> list[str]:
    """Their lengths in words are log-normal."""
    generator, words = np.random.default_rng(seed), manual_words()
    lengths = (median * generator.lognormal(0, 0.9, count)).astype(int).clip(2, most)
    starts = generator.integers(len(words) - most, size=count)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]
