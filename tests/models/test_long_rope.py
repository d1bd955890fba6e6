"""Under LongRoPE, `max_model_len` picks the factors. The judge is transformers, held to those."""

import shutil

import numpy as np
import pytest
from flax import nnx

import mirjax
from mirjax.models import Settings, model_config
from support.checkpoints import SIZES, edit_json
from support.engines import engine, greedy, random_prompts
from support.families import make_family
from support.oracle import assert_same_answer, sequence_logprobs

SHORT, LONG, ORIGINAL = [1.0, 1.1, 1.3], [1.5, 4.0, 9.0], 32


def scaling(short, long):
    return {"rope_type": "longrope", "short_factor": short, "long_factor": long}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The model, and copies that have its short factors or its long ones at every length."""
    folder = tmp_path_factory.mktemp("phi3")
    model = make_family(folder / "both", "phi3", original_max_position_embeddings=ORIGINAL, num_hidden_layers=1)
    folders = [model, *(shutil.copytree(model, folder / name) for name in ("short", "long"))]
    for each, factors in zip(folders, [(SHORT, LONG), (SHORT, SHORT), (LONG, LONG)], strict=True):
        edit_json(each / "config.json", "rope_parameters", rope_scaling=scaling(*factors))
    return folders


def test_engines_that_share_weights_take_the_factors_of_their_own_context(models):
    model, short, long = models
    prompts = random_prompts(9, ORIGINAL - 2)  # The second grows past the original context.
    with engine(model, max_num_seqs=1) as llm, llm.fork(max_model_len=ORIGINAL) as fork:
        completions = llm.generate(prompts, greedy(6))
        assert_same_answer(long, completions)
        (first,) = fork.generate(prompts[0], greedy(6))
        assert_same_answer(short, [first])
        assert first.logprobs != pytest.approx(completions[0].logprobs, abs=1e-3)
        assert llm._core.replicas.fingerprint != fork._core.replicas.fingerprint


@pytest.mark.parametrize(("max_model_len", "held"), [(ORIGINAL, 1), (ORIGINAL + 1, 2), (None, 2)])
def test_a_trainer_takes_the_factors_of_the_engine_that_it_names(models, max_model_len, held):
    (tokens,) = random_prompts(20)
    model = mirjax.load_model(models[0], max_model_len=max_model_len, progress=False)
    expected = sequence_logprobs(models[held], tokens)[np.arange(19), tokens[1:]]
    np.testing.assert_allclose(nnx.jit(lambda each: each.logprobs(tokens))(model)[1:], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("factors", [None, [1.0] * 5, [1.0] * 5 + [0], "1.0", [1.0] * 5 + ["2"]])
def test_bad_factors_are_refused_by_name(factors):
    with pytest.raises(mirjax.CheckpointError, match="long_factor must be a list of 6 positive numbers"):
        model_config(Settings(SIZES | {"model_type": "phi3", "rope_scaling": scaling([1.0] * 6, factors)}))


@pytest.mark.parametrize(("given", "window"), [(255, 255), (256, None), (262144, None)])
def test_a_window_as_long_as_the_context_is_none_so_that_the_context_can_slide(given, window):
    config = model_config(Settings(SIZES | {"model_type": "phi3", "sliding_window": given}))
    assert {layer.window for layer in config.layers} == {window}
