"""The sampler against transformers' logit processors, and against the distribution that it should draw from."""

import itertools
import math

import jax
import numpy as np
import pytest
from scipy import special, stats

from mirjax import SamplingParams
from mirjax.request import Request, frozen_ints
from mirjax.sampling import OPTIONS, Options, Slots, options_row, sample, slot_contents
from mirjax.sampling.sample import distribution
from mirjax.sampling.slots import adjust
from support.oracle import processed_logprobs

VOCAB, STOP = 700, 5
RANDOM = np.random.default_rng(0)
LOGITS = (2 * RANDOM.standard_normal(VOCAB)).astype(np.float32)
PROMPT, OUTPUT = RANDOM.integers(200, size=290).tolist(), RANDOM.integers(100, 300, size=280).tolist()


def inputs(all_params, keys=None):
    """`sample`'s arguments, with a row for each of the params."""
    tokens, shapes = frozen_ints(PROMPT, OUTPUT), Slots.shapes(1, 600, VOCAB)
    keys = keys or [(0, row) for row in range(len(all_params))]
    requests = [Request(0, frozen_ints(PROMPT), own, (STOP,), key) for own, key in zip(all_params, keys, strict=True)]
    records = np.array([options_row(request) for request in requests], OPTIONS)
    slots = jax.tree.map(lambda *rows: np.concatenate(rows), *(slot_contents(r, tokens, shapes) for r in requests))
    rows = np.arange(len(requests), dtype=np.int32)
    options = Options(**{name: records[name] for name in Options._fields})
    return np.tile(LOGITS, (len(rows), 1)), options, slots, rows, np.full_like(rows, len(tokens))


CASES = [
    SamplingParams(**fields)
    for fields in (
        {},
        {"temperature": 0.4},
        {"top_k": 1},
        {"top_k": 17, "temperature": 3.0},
        {"top_k": 5000},
        {"top_p": 0.8},
        {"min_p": 0.05, "temperature": 1.5},
        {"top_k": 40, "top_p": 0.7, "min_p": 0.1, "temperature": 0.9},
        {"repetition_penalty": 1.7},
        {"presence_penalty": 0.6, "frequency_penalty": -0.3},
        {"repetition_penalty": 0.6, "frequency_penalty": 0.4, "penalty_window": 30},
        {"repetition_penalty": 1.4, "presence_penalty": 1.0, "penalty_window": 300},
        {"logit_bias": {3: 4.0, 150: -math.inf}, "repetition_penalty": 1.2, "top_p": 0.9},
        {"min_tokens": len(OUTPUT) + 1, "max_tokens": None},
        {"min_tokens": len(OUTPUT), "max_tokens": None},
    )
]


@pytest.mark.parametrize("part", [None, VOCAB // 4, 128], ids=["whole", "even parts", "a shorter last part"])
def test_every_option_in_one_batch_gives_the_distribution_that_transformers_does(monkeypatch, part):
    if part:
        monkeypatch.setattr("mirjax.sampling.slots._PART", part)
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arrays, tpu, default: tpu(*arrays))
    arguments = inputs(CASES)
    weights = np.asarray(
        jax.jit(lambda x, options, *rest: distribution(adjust(x, options, *rest), options))(*arguments)
    )
    for params, row in zip(CASES, weights, strict=True):
        expected = np.exp(processed_logprobs(params, LOGITS, PROMPT, OUTPUT, STOP))
        assert ((row > 0) == (expected > 0)).all(), params
        np.testing.assert_allclose(row / row.sum(), expected, rtol=1e-4, err_msg=str(params))


@pytest.mark.parametrize("vary", ["key", "position"])
def test_draws_follow_the_distribution(vary):
    count, params = 20_000, SamplingParams(top_k=60, temperature=1.3, logprobs_mode="processed")
    logits, options, slots, *_ = inputs([params])
    logits, options = jax.tree.map(lambda row: np.repeat(row, count, 0), (logits, options))
    zeros, numbers = np.zeros(count, np.int32), np.arange(count, dtype=np.int32)
    options.key[:, 1] = numbers if vary == "key" else 0
    drawn = jax.jit(sample)(logits, options, slots, zeros, zeros if vary == "key" else numbers)

    expected = processed_logprobs(params, LOGITS, PROMPT, OUTPUT, STOP)
    counts, kept = np.bincount(drawn.token, minlength=VOCAB), np.isfinite(expected)
    assert counts[~kept].sum() == 0
    assert stats.chisquare(counts[kept], count * np.exp(expected[kept])).pvalue > 1e-3
    np.testing.assert_allclose(drawn.logprob, expected[np.asarray(drawn.token)], atol=1e-5)


def test_a_row_draws_the_same_whatever_is_beside_it():
    together = jax.jit(sample)(*inputs(CASES))
    for row in (0, 7, 12):
        assert jax.jit(sample)(*inputs([CASES[row]], [(0, row)])).token[0] == together.token[row]
    raw = special.log_softmax(LOGITS)
    np.testing.assert_allclose(together.logprob, raw[np.asarray(together.token)], atol=1e-5)


def test_the_most_extreme_values_give_a_valid_token():
    small, large = 5e-324, 1.7e308
    extremes = {
        "temperature": (0, small, large),
        "top_k": (0, 10**30),
        "top_p": (small, 1),
        "min_p": (0, 1),
        "repetition_penalty": (small, large),
        "presence_penalty": (-large, large),
        "frequency_penalty": (-large, large),
        "logit_bias": ({150: large, 151: -large, 0: -math.inf}, dict.fromkeys(range(VOCAB - 1), -math.inf)),
    }
    cases = [dict(zip(extremes, values, strict=True)) for values in itertools.product(*extremes.values())]
    cases = [SamplingParams(**fields, logprobs_mode="processed", penalty_window=10**30) for fields in cases]
    drawn = jax.device_get(jax.jit(sample)(*inputs(cases)))
    assert np.isfinite(drawn.logprob).all() and (drawn.logprob <= 0).all()
    for params, token in zip(cases, drawn.token.tolist(), strict=True):
        assert 0 <= token < VOCAB and params.logit_bias.get(token) != -math.inf


def test_a_tiny_top_p_and_a_top_k_of_one_are_greedy_at_any_temperature():
    cases = [SamplingParams(temperature=t, **own) for t in (1e-40, 1, 1e40) for own in ({"top_k": 1}, {"top_p": 1e-50})]
    assert jax.jit(sample)(*inputs(cases)).token.tolist() == [LOGITS.argmax()] * len(cases)


def test_a_row_that_is_not_finite_is_flagged_and_harms_no_other():
    logits, *rest = inputs(CASES)
    clean = jax.jit(sample)(logits, *rest)
    logits = logits.copy()
    logits[1, 9], logits[5, 600] = np.nan, np.inf
    drawn, others = jax.jit(sample)(logits, *rest), ~np.isin(np.arange(len(CASES)), [1, 5])
    assert drawn.finite.tolist() == others.tolist()
    assert drawn.token[others].tolist() == clean.token[others].tolist()
