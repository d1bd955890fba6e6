"""The recipe for sequential Monte Carlo samples from the distribution that its reward defines."""

import importlib.util
import itertools

import numpy as np
from scipy.special import softmax

from support.checkpoints import make_checkpoint
from support.engines import assert_idle, engine
from support.notebooks import ROOT
from support.oracle import sequence_logprobs


def test_the_weighted_particles_have_the_mean_that_enumeration_gives(tmp_path):
    spec = importlib.util.spec_from_file_location("smc", ROOT / "experiments/recipes/smc.py")
    spec.loader.exec_module(recipe := importlib.util.module_from_spec(spec))
    ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    model, prompt = make_checkpoint(tmp_path, tokenizer=False, vocab_size=4, num_hidden_layers=1, **ids), [1, 2]
    outputs = list(itertools.product(range(4), repeat=3))
    logprobs = np.array([sequence_logprobs(model, [*prompt, *out])[range(1, 4), out].sum() for out in outputs])
    counts = np.array([np.bincount(out, minlength=4) for out in outputs])
    token = (softmax(logprobs) @ counts).argmax()
    plain, wanted = (softmax(logprobs - strength * counts[:, token]) @ counts[:, token] for strength in (0, 1.5))

    def reward(completion):
        return -1.5 * completion.token_ids.count(token)

    llm = engine(model)
    completions, weights = recipe.smc(llm, prompt, reward, particles=600, max_tokens=3, every=1)
    assert abs(weights @ list(map(reward, completions)) / -1.5 - wanted) < 0.15 < (plain - wanted) / 3
    assert llm.stats().computed_tokens <= 4 + 600 * 3  # The first four run the whole prompt.
    assert_idle(llm)
