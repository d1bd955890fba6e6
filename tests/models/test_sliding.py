"""The model's half of a sliding context: exact angles, and queries that meet the kept keys from nearby."""

import jax
import numpy as np
import pytest

from mirjax.models import Settings, model_config
from mirjax.models.layers.rope import rotation
from support.checkpoints import GPT_OSS_20B, WINDOW_FAMILIES, make_checkpoint
from support.engines import random_prompts
from support.oracle import sequence_logprobs


def test_exact_angles_hold_to_the_last_position():
    rope = model_config(Settings(GPT_OSS_20B)).layers[0].rope
    positions = np.array([0, 1, 4097, 10**6, 2**24 + 1, 10**9, 2**31 - 1], np.int32)
    expected = rope.scale * np.exp(1j * positions[:, None, None] * np.array(rope.frequencies))
    cos, sin = jax.jit(lambda positions: rotation(rope, positions, exact=True))(positions)
    np.testing.assert_allclose(cos + 1j * sin, expected, atol=3e-6, rtol=0)


@pytest.mark.parametrize("name", ["gpt-oss", "gemma3"])
def test_a_far_query_meets_the_kept_keys_as_if_nothing_lay_between(tmp_path, load, logprobs, name):
    """With one full layer, and a window of one after it, transformers can judge the last token on these 24 alone."""
    family, settings = WINDOW_FAMILIES[name]
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"], "sliding_window": 1}
    model = load(make_checkpoint(tmp_path, family, tokenizer=False, **settings | layers))
    (tokens,), positions = random_prompts(24), np.r_[:4, 10**6 : 10**6 + 20]
    found = logprobs(model, tokens, positions, positions.clip(max=23), keep_tokens=4)
    np.testing.assert_allclose(found[-1], sequence_logprobs(tmp_path, tokens)[-1], atol=1e-4, rtol=0)
