"""`mirjax classify`, for prompts in flags and for the rows of a file."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mirjax.cli.main import main
from support.classifiers import class_logits, make_classifier_adapter, make_reward_model
from support.engines import SMALL

# The engines have the shapes of that file's, and so share its compiled steps.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("engine.test_classify")]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
ROWS = [
    {"id": "a", "text": "A cat"},
    {"prompt": "Who?", "text_pair": "A cat"},
    {"messages": CHAT, "text_pair": "x"},
    {"messages": CHAT},
    {"prompt": "a", "text_pair": 5},
    {"prompt": "a" * 300},
    {"token_ids": [3, 4]},
]


@pytest.fixture(scope="module")
def reward(tmp_path_factory):
    return make_reward_model(tmp_path_factory.mktemp("reward"))


@pytest.fixture
def run(reward, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))

    def run(*arguments, model=reward):
        small = (f"--config.{name}={value}" for name, value in SMALL.items())
        capsys.readouterr()
        return main(["classify", f"--model={model}", *small, *arguments]), *capsys.readouterr()

    return run


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_logits(records, expected):
    np.testing.assert_allclose([record["logits"] for record in records], expected, atol=1e-4, rtol=0)


def test_one_prompt_is_paired_with_every_second_text(run, reward):
    status, out, _ = run("--prompt=Who?", "--text_pair=A cat", "--text_pair=A dog that barks", "--truncate=12")
    assert status == 0 and [record["truncated_tokens"] for record in parsed(out)] == [0, 8]
    assert_logits(parsed(out), class_logits(reward, [("Who?", "A cat"), ("Who?", "A dog that barks")], max_length=12))
    assert run("--prompt=a", "--prompt=b", "--text_pair=c")[0] == run("--input=rows.jsonl", "--text_pair=c")[0] == 2


def test_each_row_of_a_file_gets_its_logits_or_its_own_error(run, reward):
    status, out, _ = run("--input=rows.jsonl")
    records = parsed(out)
    assert status == 1 and len({frozenset(record) for record in records}) == 1 and records[0]["id"] == "a"
    assert [record["line"] for record in records if record["error"] and record["logits"] is None] == [3, 5, 6]
    expected = class_logits(reward, ["A cat", ("Who?", "A cat"), CHAT, [3, 4]])
    assert_logits([record for record in records if not record["error"]], expected)
    Path("rows.csv").write_text("text,text_pair\nA cat,\nWho?,A cat\n")
    assert_logits(parsed(run("--input=rows.csv")[1]), expected[:2])


def test_a_run_resumes_only_with_the_same_head_and_flags_and_writes_over_nothing(run, reward, tmp_path):
    files, output = ("--input=rows.jsonl", "--output=out.jsonl"), Path("out.jsonl")
    assert run(*files)[0] == 1
    whole = parsed(output.read_text())
    output.write_text(start := "".join(output.read_text().splitlines(keepends=True)[:2]))

    other = shutil.copytree(reward, tmp_path / "other")
    tensors = load_file(other / "model.safetensors")
    save_file(tensors | {"score.weight": -tensors["score.weight"]}, other / "model.safetensors")
    assert run(*files, "--resume", model=other)[0] == run(*files, "--resume", "--truncate=9")[0] == 2
    assert run(*files)[0] == run("--input=rows.jsonl", "--output=rows.jsonl", "--overwrite")[0] == 2
    assert output.read_text() == start

    assert run(*files, "--resume")[0] == 1
    resumed = parsed(output.read_text())
    assert [record | {"logits": None} for record in resumed] == [record | {"logits": None} for record in whole]
    assert_logits(resumed[-1:], [whole[-1]["logits"]])


def test_a_model_with_no_head_is_refused(run, tiny):
    status, out, error = run("--input=rows.jsonl", model=tiny)
    assert (status, out) == (2, "") and "no classifier head" in error


@pytest.mark.redundant
def test_a_row_picks_an_adapter_that_has_the_head(run, tiny, tmp_path):
    adapter = make_classifier_adapter(tmp_path / "adapter", tiny)
    Path("rows.csv").write_text("prompt,lora\nA cat,judge\nA cat,\n")
    status, out, _ = run("--input=rows.csv", f"--lora=judge={adapter}", model=tiny)
    with_head, without = parsed(out)
    assert status == 1 and "no classifier head" in without["error"]
    assert_logits([with_head], class_logits(tiny, ["A cat"], adapter=adapter))
