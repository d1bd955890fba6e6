"""A decoder whose config makes it bidirectional embeds as in transformers, and does not generate."""

import shutil

import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax

import mirjax
from mirjax.engine.build import blueprint
from mirjax.models import Settings
from mirjax.models.layers import dense_memory
from mirjax.runtime import Placement
from support.checkpoints import WINDOW_FAMILIES, edit_json, make_checkpoint
from support.encoder_checkpoints import encoder_hidden, rename_tensors
from support.engines import assert_idle, engine, greedy, random_prompts
from support.families import make_family
from support.oracle import sequence_logprobs

# The longest is over four windows, and together they fill one step.
PROMPTS = random_prompts(1, 40, 9, 14)
STEP = {"max_num_batched_tokens": 64}
HALF_WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


@pytest.fixture(scope="module")
def qwen2(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("qwen2"), "Qwen2", tokenizer=False, is_causal=False, **HALF_WINDOWED)


def assert_embeds_as_transformers(folder, **fields):
    llm = engine(folder, **STEP | fields)
    expected = [encoder_hidden(folder, prompt).mean(0) for prompt in PROMPTS]
    np.testing.assert_allclose(llm.embed(PROMPTS, pooling="mean"), expected, atol=1e-4, rtol=0)
    assert_idle(llm)
    return llm


def test_is_causal_false_embeds_in_both_directions_and_does_not_generate(qwen2):
    llm = assert_embeds_as_transformers(qwen2)
    with pytest.raises(mirjax.InvalidArgumentError, match="cannot generate"):
        llm.generate(PROMPTS, greedy())
    with pytest.raises(mirjax.InvalidArgumentError, match="cannot score"):
        llm.score([[1, 2]], [[3]])


def test_embedding_gemma_sees_half_of_its_window_on_each_side(tmp_path):
    make_checkpoint(tmp_path, "Gemma3", tokenizer=False, **WINDOW_FAMILIES["gemma3"][1])
    rename_tensors(tmp_path, lambda name: [name.removeprefix("model.")])
    edit_json(tmp_path / "config.json", architectures=["Gemma3TextModel"], use_bidirectional_attention=True)
    assert_embeds_as_transformers(tmp_path, scan_layers=True)


@pytest.mark.redundant
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("qwen3-moe", {"tensor_parallel_size": 2}),
        ("mistral", {"data_parallel_size": 2}),
        ("gemma3", {"deterministic": True}),
        ("gemma2", {}),
        ("gpt2", {}),
    ],
)
def test_is_causal_false_holds_in_other_families_and_engines(tmp_path, name, fields):
    assert_embeds_as_transformers(make_family(tmp_path, name, is_causal=False), **fields)


@pytest.mark.redundant
def test_an_engine_takes_new_weights_from_a_trainers_model(qwen2, tmp_path):
    other = make_checkpoint(tmp_path, "Qwen2", seed=1, tokenizer=False, is_causal=False, **HALF_WINDOWED)
    llm = engine(qwen2, **STEP)
    llm.update_weights(mirjax.load_model(other, progress=False))
    np.testing.assert_allclose(
        llm.embed(PROMPTS[1], pooling="first")[0], encoder_hidden(other, PROMPTS[1])[0], atol=1e-4
    )


def test_a_trainers_model_attends_in_both_directions_within_each_segment(qwen2, monkeypatch):
    monkeypatch.setattr(dense_memory, "_QUERIES", 12)
    tokens, segments = np.concatenate(PROMPTS), np.repeat(np.arange(4), list(map(len, PROMPTS)))
    logits = nnx.jit(lambda model: model(tokens, segment_ids=segments))(mirjax.load_model(qwen2, progress=False))
    expected = np.concatenate([sequence_logprobs(qwen2, prompt) for prompt in PROMPTS])
    np.testing.assert_allclose(log_softmax(logits, -1), expected, atol=1e-4)


def test_a_draft_model_must_be_causal(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", is_causal=False)
    with pytest.raises(mirjax.InvalidArgumentError, match="draft model must be causal"):
        engine(tiny, speculation=str(tmp_path))


def test_a_long_context_fits_with_the_defaults():
    """The sizes are gte-Qwen2-1.5B's. A step of twice its context would take 29 GiB."""
    values = {"model_type": "qwen2", "is_causal": False, "max_position_embeddings": 131072, "num_hidden_layers": 28}
    values |= {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
    config = blueprint(Settings(values), mirjax.EngineConfig(), Placement.default(), free=16 * 2**30).config
    assert config.max_model_len == 131072 and 8192 <= config.max_num_batched_tokens < 131072
