"""Random outputs under a constraint, drawn from its masks with no model."""

import random

import numpy as np

from mirjax import SamplingParams
from mirjax.frontend.grammar import Grammars
from support.checkpoints import END, VOCAB, byte_tokenizer

BYTES = byte_tokenizer()
GRAMMARS = Grammars(BYTES, VOCAB)


def allowed(row):
    return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist()


def ids(text):
    return BYTES.encode(text, add_special_tokens=False)


# Tokens that end a value come early, so that outputs lie at the edges of what is allowed, and are short.
CLOSERS = {END, *ids('"]},')}


def outputs(count, **fields):
    """The texts of `count` seeded outputs, each of which ended as one with `stop` does."""
    constraint, texts = GRAMMARS.compile(SamplingParams(**fields), (END,)), []
    for seed in range(count):
        matcher, rng, tokens = constraint.start(), random.Random(seed), []
        while not tokens or not matcher.add(tokens[-1]):
            choices = allowed(matcher.masks()[0])
            assert matcher.error is None and len(tokens) < 5000, BYTES.decode(tokens)
            if rng.random() < 0.5:
                choices = sorted(CLOSERS.intersection(choices)) or choices
            tokens.append(rng.choice([choices[0], choices[-1], rng.choice(choices), rng.choice(choices)]))
        texts.append(BYTES.decode(tokens, skip_special_tokens=True))
    return texts


def accepts(text, **fields):
    matcher = GRAMMARS.compile(SamplingParams(**fields), (END,)).start()
    for token in ids(text):
        matcher.add(token)
    return matcher.add(END)
