"""Results go to stdout, all else to stderr, and bad input gets one line with no traceback."""

import io
import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mirjax.cli.main import main
from mirjax.tools.planning.targets import TARGETS
from support.engines import SMALL, greedy

pytestmark = pytest.mark.slow
CONFIGS = sorted(path for path in (Path(__file__).parents[2] / "configs").glob("*.py") if "sweep_" not in path.name)
GREEDY = ["--max_tokens=8", "--temperature=0", "--ignore_eos"]


@pytest.fixture
def run(tiny, capsys, monkeypatch):
    def run(command, *arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        small = [f"--model={tiny}", *(f"--config.{name}={value}" for name, value in SMALL.items())]
        code = main([command, *small * (command != "simulate"), *arguments])
        return code, *capsys.readouterr()

    return run


def test_generate_prints_only_the_text(run, llm):
    text = llm.generate("Hi", greedy())[0].text + "\n"
    assert run("generate", "--prompt=Hi", *GREEDY) == run("generate", *GREEDY, stdin=b"Hi") == (0, text, "")
    code, out, err = run("generate", "--prompt=Hi", "--prompt=", "--n=2", *GREEDY, "--config.progress")
    assert (code, out) == (1, text * 2 + "\n\n")
    assert "prompt 1 failed: the prompt is empty" in err and "Loading weights" in err and "Compiling" in err


def test_chat_keeps_the_turns(run, llm):
    messages = [{"role": "system", "content": "Be brief"}]
    for turn in ("Hi", "Why?"):
        messages.append({"role": "user", "content": turn})
        messages.append({"role": "assistant", "content": llm.chat(messages, greedy())[0].text})
    expected = "".join(message["content"] + "\n" for message in messages[2::2])
    assert run("chat", "--system=Be brief", *GREEDY, stdin=b"Hi\r\n\nWhy?") == (0, expected, "")


def test_doctor_says_which_kernel_and_why(run):
    code, out, _ = run("doctor", "--config.attention=xla")
    assert code == 0 and "xla, as it was asked for by name" in out
    assert all(word in out for word in ("jaxlib", "device 0", "matmul", "128 pages of 4 tokens"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target=h101"], "unknown target 'h101'; use one of h100"),
        (["--dump=hlo"], "--dump does nothing without --target"),
        (["--target=h100", "--batch_sizes=0"], "batch_sizes must be positive integers"),
    ],
)
def test_doctor_refuses_flags_that_make_no_plan(run, flags, message):
    code, out, err = run("doctor", *flags)
    assert (code, out) == (2, "") and message in err


@pytest.mark.skipif(not TARGETS["v5e"].missing_compiler(), reason="libtpu is installed")
def test_doctor_with_no_compiler_prints_the_plan_and_what_to_install(tiny):
    command = [sys.executable, "-m", "mirjax", "doctor", f"--model={tiny}", "--target=v5e"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "install mirjax[tpu]" in done.stderr and "15.72 GiB: weights" in done.stdout


def test_bench_records_steps_that_the_simulator_fits(run, tmp_path):
    steps, report = tmp_path / "steps.jsonl", tmp_path / "report.json"
    code, out, _ = run("bench", "--batch_sizes=1,3", "--prompt_tokens=40", "--max_tokens=9", f"--record_steps={steps}")
    rows = [line.split() for line in out.splitlines()[2:]]
    assert code == 0 and [row[0] for row in rows] == ["1", "3"] and all(float(row[2]) > 0 for row in rows)
    code, out, _ = run("simulate", "--limit=5", f"--fit={steps}", f"--output={report}", "--config.policy=latency")
    saved = json.loads(report.read_text())
    assert code == 0 and "simulated" in out.lower()
    assert (saved["completed"], saved["config"]["policy"]) == (5, "latency")


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_each_shipped_config_loads_and_flags_override_it(run, path):
    code, out, _ = run("simulate", "--limit=2", "--json", f"--config={path}", "--config.decode_steps=3")
    given = runpy.run_path(str(path))["get_config"]().to_dict() | {"decode_steps": 3}
    given.pop("cache_bytes", None)
    assert code == 0 and json.loads(out)["config"].items() >= given.items()


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["generate", "--prompt="], 1, "the prompt is empty"),
        (["generate", "--prompt=" + "a" * 300], 1, "the prompt has 301 tokens"),
        (["generate", "--prompt=a", "--top_p=2"], 2, "top_p must be"),
        (["generate", "--prompt=a", "--max_tokens=many"], 2, "max_tokens"),
        (["generate", "--prompt=a", "--config.num_page=3"], 2, "config field 'num_page'; did you mean 'num_pages'"),
        (["generate", "--prompt=a", "--config.page_size=big"], 2, "page_size must be an integer"),
        (["generate", "--prompt=a", "--config=absent.py"], 2, "no config file absent.py"),
        (["generate", "--prompt=a", "--model=./absent"], 1, "no folder ./absent"),
        (["generate", "--prompt=a", "--config.num_pages=1000000000000"], 1, "too little memory"),
        (["generate", "--promt=a"], 2, "did you mean 'prompt'"),
        (["generate", "--prompt", "a", "b"], 2, "'b' belongs to no flag"),
        (["generat"], 2, "did you mean 'generate'"),
        (["bench", "--batch_sizes=0"], 2, "batch_sizes must be"),
        (["simulate", "--trace=absent.csv"], 2, "absent.csv"),
    ],
)
def test_bad_input_gets_one_line(run, arguments, code, message):
    result = run(*arguments)
    assert result[:2] == (code, "") and message in result[2] and result[2].count("\n") == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def get_config():\n    return {'page_sise': 4}", "did you mean 'page_size'"),
        ("def get_config(:", "raised SyntaxError"),
        ("page_size = 4", "must define get_config()"),
    ],
)
def test_a_bad_config_file_is_explained(run, tmp_path, source, message):
    (tmp_path / "config.py").write_text(source)
    code, _, err = run("doctor", f"--config={tmp_path / 'config.py'}")
    assert code == 2 and message in err


def test_help_lists_the_flags(run):
    code, out, _ = run("generate", "--help")
    assert code == 0 and all(word in out for word in ("--prompt", "--top_p", "--config.FIELD", "num_pages"))
    assert "max_num_seqs The most requests that run at once." in " ".join(out.split())


WITHOUT_TORCH = """
import importlib.machinery, runpy
find = importlib.machinery.PathFinder.find_spec
importlib.machinery.PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)
runpy.run_module("mirjax", run_name="__main__")
"""


def test_the_command_runs_where_torch_cannot_be_imported(tiny, llm):
    arguments = ["generate", f"--model={tiny}", "--prompt=Hi", *GREEDY, "--config.dtype=float32"]
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, *arguments, "--config.compilation_cache=False"], capture_output=True
    )
    assert (done.returncode, done.stdout.decode()) == (0, llm.generate("Hi", greedy())[0].text + "\n"), done.stderr


def test_embed_prints_a_line_for_each_text_or_writes_a_numpy_file(run, llm, tmp_path):
    expected = llm.embed(["Hi", "There"], pooling="mean")
    code, out, err = run("embed", "--pooling=mean", stdin=b"\xef\xbb\xbfHi\r\n\xff\r\nThere")
    rows = [json.loads(line) for line in out.splitlines()]
    assert (code, rows[1]["embedding"], "not valid Unicode" in rows[1]["error"] and "failed" in err) == (1, None, True)
    np.testing.assert_allclose([rows[0]["embedding"], rows[2]["embedding"]], expected, atol=1e-6)
    assert run("embed", "--prompt=There", "--truncate=3", f"--output={tmp_path}/v.npy")[:2] == (0, "")
    np.testing.assert_allclose(np.load(tmp_path / "v.npy"), llm.embed("Th"), atol=1e-6)
    assert run("embed", "--prompt=Hi", f"--output={tmp_path}/v.npy", "--overwrite")[:2] == (0, "")
    np.testing.assert_allclose(np.load(tmp_path / "v.npy"), llm.embed("Hi"), atol=1e-6)


def test_score_prints_a_line_for_each_continuation(run, llm):
    code, out, _ = run("score", "--prompt=Hi", "--continuation= you", "--continuation=!", "--temperature=2")
    totals = [json.loads(line)["total"] for line in out.splitlines()]
    assert code == 0 and totals == pytest.approx([each.total for each in llm.score("Hi", [" you", "!"], 2)], abs=1e-5)
    assert run("score", "--prompt=Hi")[0] == 2
