"""Every RoPE type and key, in the old and the new spelling, gives transformers' frequencies and the right context."""

import numpy as np
import pytest

import mirjax
from mirjax.models import Settings, model_config
from support.checkpoints import SIZES, edit_json, make_checkpoint
from support.config_oracle import rope_of
from support.engines import engine, greedy, random_prompts
from support.oracle import assert_same_answer

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
BASE = SIZES | {"head_dim": 32, "rope_theta": 500.0}


@pytest.mark.parametrize(
    ("model_type", "settings", "context"),
    [
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, ORIGINAL: 256}}, 1024),
        ("qwen2", {"rope_parameters": YARN}, 1024),
        ("qwen3", {"rope_scaling": YARN | {ORIGINAL: 200}}, 800),
        ("qwen3", {"rope_scaling": YARN | {ORIGINAL: 64}}, 256),
        ("qwen3", {"rope_scaling": YARN | {ORIGINAL: 16}}, 256),
        ("qwen3", {"rope_scaling": YARN | {ORIGINAL: 64, "factor": None}}, 256),
        ("qwen3", {"rope_scaling": YARN | {"truncate": None}}, 1024),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.5, "beta_slow": 2.0}}, 1024),
        ("qwen3", {"rope_scaling": YARN, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}, 1024),
        ("qwen3_5_text", {"num_hidden_layers": 4, "rope_parameters": YARN}, 1024),
        ("llama", {"rope_scaling": YARN | {ORIGINAL: 32}, ORIGINAL: 128}, 256),
        ("llama", {"rope_scaling": LLAMA3, ORIGINAL: 64}, 256),
        ("llama", {"rope_scaling": LLAMA3}, 256),
        ("llama", {"rope_scaling": LLAMA3 | {ORIGINAL: 256}}, 256),
        ("llama", {"rope_scaling": YARN | {ORIGINAL: 512}}, 256),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.5}}, 256),
        ("llama", {"rope_scaling": {"type": "linear", "rope_type": "default", "factor": 2.0}}, 256),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 256),
        ("llama", {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2.0}}, 256),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, 256),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 8.0}}, 256),
        ("gemma3_text", {"rope_scaling": YARN | {"truncate": False}, ORIGINAL: 32}, 1024),
    ],
)
def test_frequencies_are_those_of_transformers_and_only_added_yarn_stretches_the_context(model_type, settings, context):
    values, gemma = BASE | {"model_type": model_type} | settings, model_type == "gemma3_text"
    if gemma:
        values["sliding_window_pattern"] = 2
    config = model_config(Settings(values))
    frequencies, scale = rope_of(values, "full_attention" if gemma else None)
    np.testing.assert_allclose(config.layers[-1].rope.frequencies, frequencies, rtol=1e-6)
    assert (config.layers[-1].rope.scale, config.context) == (pytest.approx(scale), context)


def test_yarn_added_as_qwens_cards_say_gives_four_times_the_context(tmp_path):
    make_checkpoint(tmp_path, "Qwen2", tokenizer=False, num_hidden_layers=1, max_position_embeddings=16)
    edit_json(tmp_path / "config.json", rope_scaling={"type": "yarn", "factor": 4.0, ORIGINAL: 16})
    llm = engine(tmp_path)
    assert llm.config.max_model_len == 64
    assert_same_answer(tmp_path, llm.generate(random_prompts(63), greedy(1)))
    with pytest.raises(mirjax.InvalidArgumentError, match="knows 64 positions"):
        engine(tmp_path, max_model_len=65)


_LLAMA3, _YARN = LLAMA3 | {ORIGINAL: 64}, YARN | {ORIGINAL: 64}
ROPES = {
    "theta": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "old theta": {"rope_theta": 50.0, "rope_scaling": None},
    "old linear": {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama3": {"rope_parameters": {"rope_theta": 500.0, **_LLAMA3}},
    "old llama3": {"rope_theta": 500.0, "rope_scaling": _LLAMA3},
    "yarn": {"rope_parameters": {"rope_theta": 500.0, **_YARN}},
    "yarn, not truncated": {"rope_theta": 500.0, "rope_scaling": {**_YARN, "truncate": False, "beta_fast": 4.0}},
    "yarn, mscale": {"rope_parameters": {"rope_theta": 500.0, **_YARN, "mscale": 2.0, "mscale_all_dim": 0.5}},
}


@pytest.mark.parametrize("rope", ROPES)
def test_rope_is_read_in_both_spellings(tmp_path, rope):
    model = make_checkpoint(tmp_path, tokenizer=False, num_hidden_layers=1)
    edit_json(model / "config.json", "rope_parameters", **ROPES[rope])
    assert_same_answer(model, engine(model).generate(random_prompts(30, 64, 94), greedy(1)))
