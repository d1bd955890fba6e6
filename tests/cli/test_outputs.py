"""No command writes over a file that it reads, or over one of the user's. Each replaces its earlier output."""

import os
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import mirjax
from mirjax.cli.main import main
from mirjax.simulation import Step, read_steps, write_steps

ROWS = "Hi\nThere\n"
TRACE = '{"timestamp": 0, "input_length": 9, "output_length": 2, "hash_ids": [0]}\n'
CACHED = "hub/models--owner--adapter/snapshots/0a/adapter_model.safetensors"
BATCH = ["generate", "--model=./absent", "--overwrite"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mirjax.SweepResults, "_picture", lambda self: None)
    Path("rows.txt").write_text(ROWS)
    Path("trace.jsonl").write_text(TRACE)
    Path("settings.py").write_text("def get_config(text=None):\n    return {}")
    Path("mine.png").write_bytes(b"\x89PNG of the user's")
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    for folder in ("adapter", "hub/models--owner--adapter/snapshots/0a"):
        Path(folder).mkdir(parents=True)
        Path(folder, "adapter_config.json").write_text("{}")
        Path(folder, "adapter_model.safetensors").write_text("weights")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    os.link("rows.txt", "hard.txt")
    os.symlink("rows.txt", "soft.txt")


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refusal(arguments, capsys):
    before = contents()
    assert main(arguments) == 2
    assert contents() == before
    return capsys.readouterr().err


@pytest.mark.parametrize("output", ["rows.txt", "hard.txt", "soft.txt"])
def test_the_output_is_not_the_file_on_stdin(output, monkeypatch, capsys):
    with open("rows.txt") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert "--output is the input" in refusal([*BATCH, "--input=-", f"--output={output}"], capsys)


@pytest.mark.parametrize("piped", [ROWS, "Hi\n", "Other\n"])
def test_the_output_is_not_the_file_that_a_pipe_brings(piped, monkeypatch, capsys):
    out, into = os.pipe()
    os.write(into, piped.encode())
    os.close(into)
    with open(out) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        main([*BATCH, "--input=-", "--output=rows.txt"])
    assert ("no folder ./absent" if piped == "Other\n" else "--output is the input") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ([*BATCH, "--input=soft.txt"], "rows.txt"),
        (["simulate", "--trace=trace.jsonl"], "trace.jsonl"),
        (["score", "--model=./absent", "--lora=adapter"], "adapter/adapter_config.json"),
    ],
)
def test_stdout_is_not_appended_to_an_input(arguments, name, monkeypatch, capsys):
    with open(name, "a") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        assert "stdout is a file that is also an input" in refusal(arguments, capsys)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([*BATCH, "--input=rows.txt", "--output=hard.txt"], "is the input"),
        ([*BATCH, "--input=rows.txt", "--config=settings.py:a", "--output=settings.py"], "is the input"),
        ([*BATCH, "--input=rows.txt", "--image=mine.png", "--output=mine.png"], "is the input"),
        ([*BATCH, "--input=rows.txt", "--model=model", "--output=model/config.json"], "is the input"),
        ([*BATCH, "--input=rows.txt", "--lora=adapter", "--output=adapter/adapter_config.json"], "is the input"),
        (
            [*BATCH, "--input=rows.txt", "--lora=a=adapter", "--output=adapter/adapter_model.safetensors"],
            "is the input",
        ),
        ([*BATCH, "--input=rows.txt", "--lora=a=owner/adapter", f"--output={CACHED}"], "is the input"),
        ([*BATCH, "--input=rows.txt", "--output=model"], "is a folder"),
        (["simulate", "--trace=trace.jsonl", "--output=trace.jsonl"], "no simulation's report"),
        (["simulate", "--trace=trace.jsonl", "--perfetto=trace.jsonl"], "no timeline's trace"),
        (["simulate", "--limit=1", "--config=settings.py", "--output=settings.py"], "no simulation's report"),
        (["simulate", "--limit=1", "--plot=mine.png"], "nothing marks it as a timeline's plot"),
        (["simulate", "--limit=1", "--output=run.json", "--perfetto=./run.json"], "both name"),
        (["simulate", "--limit=1", "--output=absent/run.json"], "there is no folder"),
        (["bench", "--model=./absent", "--record_steps=trace.jsonl"], "holds no measured steps"),
        (["bench", "--model=./absent", "--record_steps=absent/steps.jsonl"], "there is no folder"),
    ],
)
def test_a_file_of_the_users_is_refused_before_the_work(arguments, cause, capsys):
    assert cause in refusal(arguments, capsys)


@pytest.mark.parametrize(
    "arguments",
    [
        [*BATCH, "--input=rows.txt", "--output=gs://bucket/run"],
        ["sweep", "--config=study.py", "--output=gs://bucket/run"],
        ["sweep", "--output=s3://bucket/run"],
        ["simulate", "--limit=1", "--output=gs://bucket/run"],
        ["simulate", "--limit=1", "--plot=gs://bucket/run.png"],
        ["simulate", "--limit=1", "--perfetto=gs://bucket/run"],
        ["bench", "--model=./absent", "--record_steps=gs://bucket/run"],
    ],
)
def test_an_address_is_refused_and_makes_no_local_folder(arguments, capsys):
    Path("study.py").write_text("def get_config():\n    return {'target': lambda: 1}")
    assert "is the address" in refusal(arguments, capsys)


@pytest.mark.parametrize("name", ["results.jsonl", "results.csv", "results.png", "sweep.json", "runs"])
@pytest.mark.parametrize("beside_a_sweep", [False, True])
def test_a_sweep_replaces_no_file_of_the_users(name, beside_a_sweep):
    Path("out").mkdir()
    if beside_a_sweep and name != "runs":
        mirjax.sweep(lambda: 1, "out")
    Path("out", name).write_text('{"format_version": 1, "accuracy": 0.9}\n')
    before = contents()
    with pytest.raises(mirjax.InvalidArgumentError, match=name):
        mirjax.sweep(lambda: 2, "out")
    assert main(["sweep", "--output=out"]) == 2
    assert contents() == before


def test_a_sweep_keeps_what_its_function_writes_under_the_name_of_its_table():
    with pytest.raises(mirjax.InvalidArgumentError, match=r"results\.csv exists"):
        mirjax.sweep(lambda: Path("out/results.csv").write_text("mine"), "out")
    assert Path("out/results.csv").read_text() == "mine" and mirjax.read_sweep("out")[0]["value"] == 4


def test_earlier_output_is_replaced():
    for limit in (1, 2):
        assert main(["simulate", f"--limit={limit}", "--output=report.json", "--perfetto=run.json"]) == 0
        write_steps("steps.jsonl", [Step(1, 2, 3, 4, 5)] * limit)
    assert '"completed": 2' in Path("report.json").read_text() and "request 1" in Path("run.json").read_text()
    assert len(read_steps("steps.jsonl")) == 2


@pytest.mark.parametrize("name", [f"run.{form}" for form in ("png", "svg", "svgz", "pdf", "jpg", "tif", "webp")])
def test_a_plot_replaces_a_timelines_and_no_other_figure(name, monkeypatch):
    monkeypatch.setattr("mirjax.timeline.plot.draw", lambda *_: Figure(figsize=(1, 1)))
    timeline = mirjax.simulate("synthetic", limit=1, timeline=True).timeline
    Figure(figsize=(10, 4.5), dpi=100).savefig(name)
    with pytest.raises(mirjax.InvalidArgumentError, match="nothing marks it as a timeline's plot"):
        timeline.plot(name)
    Path(name).write_bytes(b"")
    for _ in range(2):
        os.utime(name, ns=(0, 0))
        timeline.plot(name)
        assert Path(name).stat().st_mtime_ns > 0
