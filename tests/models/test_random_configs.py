"""A config with fields drawn at random gives transformers' answer, in every decoder family."""

import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax

import mirjax
from support.engines import engine, greedy, random_prompts
from support.marks import redundant
from support.oracle import assert_same_answer, sequence_logprobs
from support.random_configs import DRAWS, make_random_checkpoint

pytestmark = pytest.mark.slow
IN_CI = ("Gemma4", 0), ("DeepseekV3", 0), ("Phi3", 0)
CASES = [(family, seed) for family in DRAWS for seed in range(6)]


@pytest.mark.parametrize(("family", "seed"), [case if case in IN_CI else redundant(*case) for case in CASES])
def test_drawn_fields_give_the_answer_of_transformers(tmp_path, family, seed):
    print(f"seed {seed}: {make_random_checkpoint(tmp_path, family, seed)}")
    (prompt,) = random_prompts(45, seed=seed)
    logits = nnx.jit(lambda model: model(prompt))(mirjax.load_model(tmp_path, progress=False))
    np.testing.assert_allclose(log_softmax(logits, -1), sequence_logprobs(tmp_path, prompt), atol=1e-4, rtol=0)
    if seed == 1:  # An engine takes several times as long to compile.
        assert_same_answer(tmp_path, engine(tmp_path, max_num_seqs=1).generate(prompt, greedy(4)))
