"""The example of reinforcement learning learns, and the engine follows its trainer."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from absl import flags
from flax import nnx

import mirjax
from support.engines import engine

pytestmark = pytest.mark.slow


@pytest.mark.redundant
def test_the_reward_rises_and_the_engine_agrees_with_the_trainer(tiny):
    before = set(flags.FLAGS)
    script = runpy.run_path(str(Path(__file__).parents[2] / "experiments/studies/rl_rollouts.py"))
    flags.FLAGS.remove_flag_values({"model", "steps", "group", "max_tokens", "learning_rate", "output"} - before)
    model = mirjax.load_model(tiny, progress=False)
    with engine(tiny, seed=0) as llm:
        rewards = list(script["train"](llm, model, steps=12, group=8, max_tokens=6, learning_rate=1e-2))
        completions = llm.generate(list(script["PROMPTS"]), mirjax.SamplingParams(n=4, max_tokens=6, temperature=1))
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.15, rewards
    assert {each.weights_version for each in completions} == {12}
    tokens, sampled = script["batch_of"](completions, 6)
    expected = np.asarray(nnx.jit(script["token_logprobs"])(model, tokens))[sampled[:, 1:]]
    np.testing.assert_allclose(np.concatenate([each.logprobs for each in completions]), expected, atol=1e-4, rtol=0)
