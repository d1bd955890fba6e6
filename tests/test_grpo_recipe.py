"""The GRPO recipe learns, resumes to the same bits, exports what peft loads, and leaves a user's files alone."""

import importlib
import math
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from absl import app

from support.checkpoints import make_checkpoint
from support.loras import peft_logprobs
from support.marks import redundant

RECIPES = Path(__file__).parents[1] / "experiments/recipes"


@pytest.fixture
def recipe(monkeypatch):
    monkeypatch.syspath_prepend(RECIPES)
    parts = {name: importlib.import_module(f"grpo_{name}") for name in ("config", "plot", "run", "task")}
    return types.SimpleNamespace(grpo=importlib.import_module("grpo"), **parts)


@pytest.fixture
def config(recipe):
    return recipe.config.get_config()


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved_run(recipe, config, folder, accuracies):
    history = [{"step": step, "accuracy": accuracy} for step, accuracy in enumerate(accuracies)]
    recipe.run.RunFolder(folder, config.to_dict()).save({"weights": np.ones(2)}, history)
    return folder


def test_held_out_pairs_are_not_trained_on_in_either_order(recipe):
    training, held_out = recipe.task.split(100)
    assert len(set(held_out)) == 200
    assert len(set(training)) == 90 * 89 - 200
    assert not set(map(frozenset, training)) & set(map(frozenset, held_out))
    first_copied = [str(problem.first) for problem in held_out]
    assert recipe.task.metrics(held_out, first_copied) == {"accuracy": 0.5, "copied": 1}


def test_only_the_first_whole_number_is_judged(recipe):
    problem = recipe.task.Problem(72, 10)
    assert [recipe.task.reward(problem, text) for text in (" 10", "10.", "\nIt is 10, not 72", " 10.0")] == [1] * 4
    assert [recipe.task.reward(problem, text) for text in (" 100", "-10", "10.5", "72 10", "")] == [0] * 5


def test_minibatches_have_one_shape_and_no_group_without_signal(recipe):
    def sample(token):
        return types.SimpleNamespace(prompt_token_ids=[7, 8], token_ids=[token], logprobs=[-token])

    groups = [[sample(1), sample(2)], [sample(3), sample(4)], [sample(5), sample(6)]]
    first, last = recipe.grpo.minibatches(groups, np.array([[1.0, 0], [1, 1], [0, 1]]), rows=3, length=4)
    assert first.tokens.tolist() == [[7, 8, 1, 0], [7, 8, 2, 0], [7, 8, 5, 0]]
    assert first.advantages.tolist() == [[1], [-1], [-1]]
    assert last.sampler_logprobs.tolist() == [[0, 0, -6, 0], [0] * 4, [0] * 4]
    assert last.is_sampled.tolist() == (last.sampler_logprobs != 0).tolist()


def test_a_token_has_no_gradient_once_its_ratio_has_moved_past_the_clip(recipe):
    ratios = np.array([[0.5, 1.1, 1.5, 9]] * 2, np.float32)
    batch = recipe.grpo.Batch(None, ratios < 9, np.zeros_like(ratios), np.array([[1.0], [-1.0]]))
    gradient, error = jax.jit(jax.grad(recipe.grpo.clipped_loss, has_aux=True))(np.log(ratios), batch, 0.2)
    np.testing.assert_allclose(gradient, np.array([[-0.5, -1.1, 0, 0], [0, 1.1, 1.5, 0]]) / 6, atol=1e-6)
    assert error == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lora.rank": 4, "seed": 1}, "lora.rank was 8 and is now 4, seed was 0 and is now 1; resume"),
        ({"steps": 1}, "is at step 2, but steps is 1"),
        ({"group_size": 1}, "group_size must be at least 2"),
        ({"learning_rate": math.nan}, "learning_rate must be a finite number"),
    ],
)
def test_a_run_does_not_resume_with_another_config(recipe, config, tmp_path, change, message):
    before = contents(saved_run(recipe, config, tmp_path, [0, 0, 0]))
    config.update_from_flattened_dict(change)
    with pytest.raises(app.UsageError, match=message):
        recipe.grpo.train(config, tmp_path)
    assert contents(tmp_path) == before


def test_a_run_may_be_given_more_steps_and_keeps_the_exports_that_it_has(recipe, config, tmp_path):
    saved_run(recipe, config, tmp_path, [0, 0.5])
    config.steps += 1
    folder = recipe.run.RunFolder(tmp_path, config.to_dict())
    state, history = folder.restore({"weights": np.zeros(2)})
    assert (state["weights"].tolist(), history[-1]) == ([1, 1], {"step": 1, "accuracy": 0.5})

    for name in ("adapter-1", "merged-1"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("edited")
    before = contents(tmp_path)
    folder.export(None, 1)
    assert contents(tmp_path) == before


def test_a_users_files_are_never_written_over(recipe, config, tmp_path):
    (mine := tmp_path / "mine.png").write_bytes(b"mine")
    for output in (tmp_path, mine):
        with pytest.raises(app.UsageError, match="is not a run of this recipe"):
            recipe.grpo.train(config, output)
    with pytest.raises(app.UsageError, match="must be a new"):
        recipe.plot.report([tmp_path], mine)
    with pytest.raises(app.UsageError, match="has no checkpoint"):
        recipe.plot.report([tmp_path], tmp_path / "new.png")
    assert list(tmp_path.iterdir()) == [mine]
    assert mine.read_bytes() == b"mine"


def test_the_report_gives_the_gain_and_its_spread_over_runs(recipe, config, tmp_path, capsys):
    runs = [saved_run(recipe, config, tmp_path / str(last), [0.1, 1, last]) for last in (0.4, 0.6, 0.8)]
    recipe.plot.report(runs, tmp_path / "plot.png")
    assert "mean gain 0.500, with a standard deviation of 0.200" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("deterministic", "dtype"), [(False, "float32"), redundant(True, "float32"), redundant(True, "bfloat16")]
)
def test_a_stopped_run_resumes_to_the_same_bits_and_its_exports_load(
    recipe, config, tmp_path, monkeypatch, deterministic, dtype
):
    base = make_checkpoint(tmp_path / "base", num_hidden_layers=1)
    config.update(model=str(base), steps=3, prompts=3, group_size=4, held_out_pairs=2, evaluate_every=2)
    config.update(temperature=0.8, learning_rate=0.01, deterministic=deterministic, dtype=dtype)
    config.lora.targets = ".*(q|v|down)_proj"
    config.engine.update(max_num_seqs=2, max_num_batched_tokens=32, cache_bytes=1 << 20)
    # A random model is never right, so it is paid for something that it sometimes does.
    monkeypatch.setattr(recipe.task, "reward", lambda problem, text: float(sum(map(ord, text)) % 3))

    whole, resumed, roll_out, steps_run = tmp_path / "whole", tmp_path / "resumed", recipe.grpo.roll_out, []

    def watched(llm, problems, config, step):
        steps_run.append(step)
        if steps_run == [1, 2]:
            shutil.copytree(whole, resumed)  # What a process that is killed here leaves behind.
        return roll_out(llm, problems, config, step)

    monkeypatch.setattr(recipe.grpo, "roll_out", watched)
    history = recipe.grpo.train(config, whole)
    assert [record["step"] for record in history if "accuracy" in record] == [0, 2, 3]
    assert [record["updates"] for record in history[1:]] == [2, 2, 2]
    assert max(record["ratio_error"] for record in history[1:]) <= (0 if deterministic else 1e-4)

    assert recipe.grpo.train(config, resumed) == history
    assert steps_run == [1, 2, 3, 2, 3]
    assert contents(resumed / "adapter-3") == contents(whole / "adapter-3")

    tokens = list(range(20, 40))
    untrained, adapted = (peft_logprobs(base, adapter, tokens)[0] for adapter in (None, resumed / "adapter-3"))
    assert np.abs(adapted - untrained).max() > 0.5
    if dtype == "float32":
        np.testing.assert_allclose(peft_logprobs(resumed / "merged-3", None, tokens)[0], adapted, atol=1e-4)


@pytest.mark.slow
@pytest.mark.redundant
@pytest.mark.real_model
def test_a_short_run_of_the_script_raises_held_out_accuracy(recipe, tmp_path):
    settings = ["steps=6", "held_out_pairs=30", "evaluate_every=6", "export_merged=False"]
    command = [sys.executable, RECIPES / "grpo.py", f"--output={tmp_path / 'run'}"]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "programs")}
    subprocess.run([*command, *(f"--config.{setting}" for setting in settings)], env=environment, check=True)
    first, *_, last = recipe.run.read_history(tmp_path / "run")
    assert last["accuracy"] > first["accuracy"] + 0.25
