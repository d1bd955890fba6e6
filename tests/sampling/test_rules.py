"""Bans and biases by position and by sequence, against transformers' processors."""

import math

import jax
import numpy as np

from mirjax import Prompt, SamplingParams
from mirjax.frontend.generation_config import GenerationConfig
from mirjax.frontend.inputs import Input
from mirjax.sampling import OPTIONS, Options, Slots, options_row, slot_contents
from mirjax.sampling.options import MAX_INT
from mirjax.sampling.sample import adjust_with_rules
from mirjax.types.request import Request, frozen_ints
from support.generation import processed_logits

VOCAB, END, ROWS = 12, 2, 200
SHAPES = Slots.shapes(1, 1500, VOCAB)
adjust = jax.jit(adjust_with_rules)


def adjusted(requests, outputs, logits, context=MAX_INT):
    """The requests' rows of logits, repeated to fill one shape."""
    tokens = [frozen_ints(request.prompt, output) for request, output in zip(requests, outputs, strict=True)]
    contents = [slot_contents(*pair, SHAPES, context) for pair in zip(requests, tokens, strict=True)]
    row = np.arange(ROWS, dtype=np.int32) % len(requests)
    slots = jax.tree.map(lambda *rows: np.concatenate(rows)[row], *contents)
    records = np.array(list(map(options_row, requests)), OPTIONS)[row]
    options = Options(**{name: records[name] for name in Options._fields})
    return np.asarray(adjust(logits[row], options, slots, row, np.int32(list(map(len, tokens)))[row]))[: len(requests)]


def request_of(prompt, params, source=None):
    encodings = Input.of(Prompt(token_ids=source), params, source).as_source(prompt).request.encodings if source else ()
    return Request(0, frozen_ints(prompt), params, (END,), encodings=encodings)


def random_case(random):
    """Few tokens make up the text, so that sequences often match. A long text or table takes several blocks."""
    long = random.random() < 0.15

    def tokens(count, below=4):
        return random.integers(below, size=count).tolist()

    def size():
        return int(random.integers(5, 9) if long else random.integers(1, 5))

    source = tokens(1200 if long else 9) if random.random() < 0.4 else None
    prompt = tokens(1 if source or random.random() < 0.3 else 1100 if long else random.integers(2, 9))
    output = tokens(random.integers(300) if long else random.integers(3) ** 2)
    length = len(prompt + output)
    choices = {
        "suppress_tokens": [9, VOCAB + 3],
        "begin_suppress_tokens": tokens(2, 7),
        "bad_words_ids": [[END], [8], *(tokens(size()) + tokens(1, 7) for _ in range(300 if long else 6))],
        "sequence_bias": [[tokens(random.integers(1, 4)), float(random.normal() * 3)] for _ in range(12)],
        "no_repeat_ngram_size": size(),
        "encoder_no_repeat_ngram_size": size(),
        "repetition_penalty": 1.5,
        "min_length": length + int(random.integers(2)),
        "forced_bos_token_id": 8,
        "forced_eos_token_id": [END, 9, 10],
    }
    settings = {key: value for key, value in choices.items() if random.random() < 0.4}
    return settings | {"eos_token_id": END, "max_length": length + int(random.integers(1, 4))}, prompt, output, source


def test_random_settings_in_one_batch_give_the_logits_that_transformers_does():
    random = np.random.default_rng(0)
    cases = [random_case(random) for _ in range(ROWS)]
    logits, requests = random.standard_normal((ROWS, VOCAB)).astype(np.float32), []
    for settings, prompt, _, source in cases:
        generation = GenerationConfig(settings, {}, VOCAB)
        requests.append(request_of(prompt, generation.for_request(generation.default_params(), len(prompt)), source))
    found = adjusted(requests, [output for _, _, output, _ in cases], logits)
    for index, (row, expected) in enumerate(zip(found, processed_logits(cases, logits), strict=True)):
        if np.isfinite(expected).any():
            np.testing.assert_allclose(row, expected, atol=1e-5, err_msg=f"case {index}: {cases[index]!s:.900}")
        assert np.isfinite(row).any()


def test_a_row_with_no_rules_is_adjusted_to_the_bit_as_it_is_alone():
    logits = np.random.default_rng(1).standard_normal((2, VOCAB)).astype(np.float32)
    params = SamplingParams(repetition_penalty=1.3, presence_penalty=0.7, frequency_penalty=0.1, logit_bias={1: 0.3})
    requests = [request_of([1, 3], params), request_of([1, 3], SamplingParams(no_repeat_ngram_size=1))]
    outputs = [[4, 4, 4, 5]] * 2
    np.testing.assert_array_equal(adjusted(requests, outputs, logits)[:1], adjusted(requests[:1], outputs[:1], logits))


def test_bans_that_would_leave_no_token_give_way_and_logit_bias_does_not():
    logits = np.arange(VOCAB, dtype=np.float32)[None]
    params = SamplingParams(no_repeat_ngram_size=1, logit_bias={0: -math.inf})
    (row,) = adjusted([request_of(range(1, VOCAB), params)], [[]], logits)
    assert row.tolist() == [-math.inf, *range(1, VOCAB)]


def test_where_the_context_slides_n_grams_are_those_of_its_latest_tokens():
    """The text is longer than the history's ring. 5 follows 1 within the context, and 6 just before it."""
    request = request_of([0], SamplingParams(no_repeat_ngram_size=2, penalty_window=1))
    output = [0] * 1527 + [1, 6, 1, 5] + [0] * 7 + [1]
    for context, banned in ((11, [5]), (12, [5, 6])):
        (row,) = adjusted([request], [output], np.zeros((1, VOCAB), np.float32), context)
        assert np.flatnonzero(row).tolist() == banned


def test_no_token_is_forced_against_a_constraint():
    params = SamplingParams(max_tokens=1, forced_bos_token_id=3, forced_eos_token_id=END, regex="a+")
    assert not adjusted([request_of([1], params)], [[]], np.zeros((1, VOCAB), np.float32)).any()
