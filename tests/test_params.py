import math

import numpy as np
import pytest

import mirjax


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 0},
        {"max_tokens": 2.5},
        {"min_tokens": 9, "max_tokens": 8},
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": "hot"},
        {"top_k": -2},
        {"top_p": 0},
        {"top_p": 1.1},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"frequency_penalty": math.inf},
        {"penalty_window": 0},
        {"logit_bias": {-1: 0.0}},
        {"logit_bias": {1: math.inf}},
        {"n": True},
        {"stop": [""]},
        {"stop_token_ids": ["a"]},
        {"logprobs_mode": "cooked"},
        {"ignore_eos": "no"},
    ],
    ids=str,
)
def test_an_invalid_parameter_is_named_when_it_is_built(fields):
    with pytest.raises(ValueError, match=f"^{next(iter(fields))} must be .*, but is "):
        mirjax.SamplingParams(**fields)


def test_numpy_values_from_a_sweep_become_plain_ones():
    params = mirjax.SamplingParams(max_tokens=np.int64(3), top_p=np.float32(0.5), stop="END")
    assert (type(params.max_tokens), type(params.top_p), params.stop) == (int, float, ("END",))


@pytest.mark.parametrize("fields", [{}, {"text": "a", "token_ids": [1]}, {"token_ids": [1.5]}, {"text": b"a"}])
def test_a_prompt_is_text_or_integers(fields):
    with pytest.raises(mirjax.InvalidArgumentError):
        mirjax.Prompt(**fields)


def test_a_misspelt_parameter_suggests_the_nearest():
    with pytest.raises(ValueError, match="did you mean 'max_tokens'"):
        mirjax.SamplingParams(max_new_tokens=3)
