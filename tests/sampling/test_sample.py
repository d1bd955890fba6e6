"""The sampler against transformers' logit processors, and against the distribution that it should draw from."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest
from scipy import special, stats

from mirjax import SamplingParams
from mirjax.sampling import OPTIONS, Options, Slots, options_row, sample, slot_contents
from mirjax.sampling.draw import SMALL_TOP_K, draw
from mirjax.sampling.noise import fold_in, gumbel
from mirjax.sampling.options import PROCESSED
from mirjax.sampling.reductions import in_blocks, top_k_values
from mirjax.sampling.slots import adjust
from mirjax.sampling.threshold import threshold
from mirjax.types.request import Request, frozen_ints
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


def test_every_option_in_one_batch_gives_the_distribution_that_transformers_does():
    logits, options, *rest = inputs(CASES)
    options.logprobs_mode[:] = PROCESSED
    x = np.asarray(jax.jit(adjust)(logits, options, *rest))
    drawn = jax.device_get(jax.jit(lambda x, *rest: draw(in_blocks(x), *rest))(x, options, rest[-1]))
    for params, row, token, logprob, least in zip(CASES, x, *drawn, strict=True):
        expected = np.exp(processed_logprobs(params, LOGITS, PROMPT, OUTPUT, STOP))
        found = np.where(row >= least, np.exp((row - row[token]) / params.temperature + logprob), 0)
        assert ((found > 0) == (expected > 0)).all(), params
        np.testing.assert_allclose(found, expected, rtol=1e-4, err_msg=str(params))


@pytest.mark.parametrize("part", [VOCAB // 4, 128], ids=["even parts", "a shorter last part"])
def test_a_tpu_adjusts_the_logits_alike_in_parts(monkeypatch, part):
    whole = jax.jit(adjust)(*inputs(CASES))
    monkeypatch.setattr("mirjax.sampling.slots._CHUNK", part)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arrays, tpu, default: tpu(*arrays))
    np.testing.assert_allclose(jax.jit(lambda *arguments: adjust(*arguments))(*inputs(CASES)), whole, atol=1e-5)


def test_top_k_keeps_what_a_sort_does_at_any_scale_and_with_ties():
    scaled = [LOGITS, LOGITS - 100, LOGITS * 1e30, LOGITS * 1e-30]
    tied = [LOGITS.round(), LOGITS * 0, -abs(LOGITS.round()), np.where(np.arange(VOCAB) % 50, -np.inf, LOGITS)]
    x, k = map(np.float32, zip(*itertools.product(scaled + tied, (1, 2, 14, 15, 350, VOCAB - 1)), strict=True))
    kept = jax.jit(lambda x: x >= threshold(in_blocks(x), np.float32(1), k, x.max(1), k > 0)[:, None])(x)
    np.testing.assert_array_equal(kept, x >= np.sort(x)[np.arange(len(x)), -k.astype(int), None])


@pytest.mark.parametrize(
    ("vary", "fields"),
    [
        ("key", {"top_k": 60, "temperature": 1.3}),
        ("position", {"top_p": 0.8}),
        ("key", {"top_p": 0.1, "temperature": 4.0}),
        ("position", {"min_p": 0.3, "top_p": 0.9, "temperature": 2.0}),
        ("key", {"top_k": 40, "top_p": 0.6, "temperature": 1.5}),
    ],
)
def test_draws_follow_the_distribution(vary, fields):
    count, params = 5000, SamplingParams(**fields)
    logits, options, slots, *_ = inputs([params])
    logits, options = jax.tree.map(lambda row: np.repeat(row, count, 0), (logits, options))
    zeros, numbers = np.zeros(count, np.int32), np.arange(count, dtype=np.int32)
    options.key[:, 1] = numbers if vary == "key" else 0
    drawn = jax.jit(sample)(logits, options, slots, zeros, zeros if vary == "key" else numbers)

    expected = processed_logprobs(params, LOGITS, PROMPT, OUTPUT, STOP)
    counts, kept = np.bincount(drawn.token, minlength=VOCAB), np.isfinite(expected)
    assert counts[~kept].sum() == 0
    assert stats.chisquare(counts[kept], count * np.exp(expected[kept])).pvalue > 1e-3


def test_the_noise_is_that_of_jax():
    def theirs(key, position):
        return jax.random.gumbel(jax.random.fold_in(jax.random.wrap_key_data(key), position), (300,))

    keys, positions = np.uint32([[0, 0], [1, 2**32 - 1], [2**31, 77]]), np.int32([0, 5, 2**30])
    ours = jax.jit(lambda key, position: gumbel(fold_in(key, position), 300))
    np.testing.assert_array_equal(ours(keys, positions), jax.jit(jax.vmap(theirs))(keys, positions))


def test_a_row_draws_the_same_whatever_is_beside_it():
    together = jax.jit(sample)(*inputs(CASES))
    for row in (0, 5, 6, 7, 12):
        assert jax.jit(sample)(*inputs([CASES[row]], [(0, row)])).token[0] == together.token[row]
    raw = special.log_softmax(LOGITS)
    np.testing.assert_allclose(together.logprob, raw[np.asarray(together.token)], atol=1e-5)


def test_the_form_with_few_syncs_draws_the_same_tokens():
    kinds = [{"temperature": 0}, {}, {"top_k": 20, "top_p": 0.95}, {"top_k": 64, "temperature": 3}, {"top_p": 0.3}]
    usual = [SamplingParams(**fields) for fields in [*kinds, {"min_p": 0.3}] * 20]
    plain, few_syncs = jax.jit(sample), jax.jit(functools.partial(sample, avoid_syncs=True))
    for first in ({"temperature": 0}, {"top_k": 65}, {"repetition_penalty": 2}, {"top_logprobs": 2}):
        arguments = inputs([SamplingParams(**first), *usual[1:]])
        expected, found = plain(*arguments), few_syncs(*arguments)
        assert found.token.tolist() == expected.token.tolist() and len(set(found.token.tolist())) > 20
        np.testing.assert_allclose(found.logprob, expected.logprob, atol=1e-6)
        np.testing.assert_array_equal(found.top_tokens, expected.top_tokens)


def test_a_usual_top_k_is_that_of_a_sort_even_if_all_lie_in_one_block_or_tie():
    wide = RANDOM.standard_normal((4, 30000)).astype(np.float32)
    wide[1, 512:600] += 10
    wide[2], wide[3, 5:] = wide[2].round(), -np.inf
    np.testing.assert_array_equal(top_k_values(in_blocks(wide), SMALL_TOP_K), -np.sort(-wide)[:, :SMALL_TOP_K])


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


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"top_p": 1e-50}, {"temperature": 0}])
def test_a_tiny_top_p_and_a_top_k_of_one_are_greedy_at_any_temperature(fields):
    cases = [SamplingParams(**{"temperature": t} | fields) for t in np.logspace(-40, 40, len(CASES)).tolist()]
    assert jax.jit(sample)(*inputs(cases)).token.tolist() == [LOGITS.argmax()] * len(cases)


def test_a_row_that_is_not_finite_is_flagged_and_harms_no_other():
    logits, *rest = inputs(CASES)
    clean = jax.jit(sample)(logits, *rest)
    logits = logits.copy()
    logits[1, 9], logits[5, 600] = np.nan, np.inf
    drawn, others = jax.jit(sample)(logits, *rest), ~np.isin(np.arange(len(CASES)), [1, 5])
    assert drawn.finite.tolist() == others.tolist()
    assert drawn.token[others].tolist() == clean.token[others].tolist()
