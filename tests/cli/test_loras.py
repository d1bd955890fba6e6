"""`--lora`, and the rows of a file that pick an adapter, give the answers of transformers with peft."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mirjax.cli.main import main
from support import hub
from support.adapters import make_adapter
from support.checkpoints import WINDOW_FAMILIES, edit_json, make_checkpoint
from support.encoder_checkpoints import make_t5_checkpoint
from support.engines import SMALL, engine, greedy
from support.fixed_checkpoint import make_fixed_checkpoint
from support.loras import assert_as_with_peft, peft_logprobs, transformers_routing

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cli.test_commands")]
GREEDY = ["--max_tokens=4", "--temperature=0", "--ignore_eos"]
# What the two adapters get by default. With this, engines that have only one of them share the programs.
ROOM = {"max_loras": 2, "max_lora_rank": 20}
ROOM_FLAGS = [f"--config.{name}={value}" for name, value in ROOM.items()]
FORMAT_1 = Path(__file__).parents[1] / "tools" / "batch" / "format_1"


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """The rank of `High` is above the engine's default, and its path has a `=`."""
    root = tmp_path_factory.mktemp("adapters")
    make_adapter(root / "low", tiny)
    make_adapter(root / "lr=0.1", tiny, seed=1, r=20, lora_alpha=30)
    return {"low": root / "low", "High": root / "lr=0.1"}


@pytest.fixture
def named(adapters):
    return [f"--lora={name}={folder}" for name, folder in adapters.items()]


@pytest.fixture
def run(tiny, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, *arguments, rows=None):
        if rows is not None:
            Path("rows").write_text(rows)
            arguments += ("--input=rows",)
        small = (f"--config.{name}={value}" for name, value in SMALL.items())
        capsys.readouterr()
        return main([command, f"--model={tiny}", *small, *arguments]), *capsys.readouterr()

    return run


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def test_each_row_picks_its_adapter_and_an_unknown_name_fails_alone(run, tiny, adapters, named):
    code, out, err = run("generate", *GREEDY, *named, rows="prompt,lora\nHi,High\nHi,\nHi,loww\nHi,low\n")
    high, base, unknown, low = records = parsed(out)
    assert code == 1 and "line 4: there is no adapter 'loww'; did you mean 'low'?" in err
    assert [record["lora"] for record in records] == ["High", None, "loww", "low"] and list(unknown) == list(low)
    for record in (high, base, low):
        assert_as_with_peft(tiny, adapters.get(record["lora"]), SimpleNamespace(**record))
    assert len({tuple(record["logprobs"]) for record in records}) == 4


def test_an_adapter_with_no_name_is_for_the_rows_that_pick_none(run, tiny, adapters):
    rows = '{"prompt": "Hi"}\n{"prompt": "Hi", "lora": "low"}\n'
    code, out, err = run("chat", *GREEDY, f"--lora={adapters['High']}", f"--lora=low={adapters['low']}", rows=rows)
    assert (code, [record["lora"] for record in parsed(out)]) == (0, ["default", "low"]) and "mirjax" not in err
    for record, name in zip(parsed(out), ["High", "low"], strict=True):
        assert_as_with_peft(tiny, adapters[name], SimpleNamespace(**record))


def test_scores_and_embeddings_follow_each_rows_adapter(run, tiny, adapters, named):
    names = ["low", None, "High", "low"]
    rows = "".join(json.dumps({"text": "ab", "lora": name}) + "\n" for name in [*names, "absent"])
    with engine(tiny, **ROOM) as llm:
        for name, folder in adapters.items():
            llm.add_lora(name, folder)
        tokens, vectors = llm.tokenizer.encode("Hiab"), [llm.embed("ab", lora=name)[0] for name in names]

    code, out, _ = run("score", "--prompt=Hi", *named, rows=rows)
    *scores, failed = parsed(out)
    assert code == 1 and "no adapter 'absent'" in failed["error"]
    for name, record in zip(names, scores, strict=True):
        wanted = peft_logprobs(tiny, adapters.get(name), tokens)[0][-2:]
        np.testing.assert_allclose(record["token_logprobs"], wanted, atol=1e-4)
    code, out, _ = run("embed", *named, rows=rows)
    assert code == 1 and np.abs(vectors[0] - vectors[1]).max() > 1e-2
    np.testing.assert_allclose([record["embedding"] for record in parsed(out)[:-1]], vectors, atol=1e-5)


def test_without_a_file_the_one_adapter_applies_named_or_not(run, tiny, adapters, tmp_path, monkeypatch):
    with engine(tiny, **ROOM) as llm:
        llm.add_lora("a", adapters["High"])
        text, base = (llm.generate("Hi", greedy(4, lora=name))[0].text for name in ("a", None))
        total, vector = llm.score("Hi", "ab", lora="a")[0].total, llm.embed("Hi", lora="a")[0]
    assert text != base
    with hub.serving(monkeypatch, tmp_path / "cache") as served:
        flags = ["--prompt=Hi", *ROOM_FLAGS, f"--lora={served.publish('owner/adapter', adapters['High'])}"]
        assert run("generate", *GREEDY, *flags)[:2] == (0, text + "\n")
    flags[-1] = f"--lora=a={adapters['High']}"
    assert parsed(run("score", "--continuation=ab", *flags)[1])[0]["total"] == pytest.approx(total, abs=1e-5)
    np.testing.assert_allclose(parsed(run("embed", *flags)[1])[0]["embedding"], vector, atol=1e-5)


def test_a_named_adapter_that_no_row_uses_gets_a_warning(run, named):
    code, _, err = run("score", *named, rows="continuation,lora\nab,low\n")
    assert code == 0 and "no row used the adapter 'High'" in err


def test_a_job_resumes_only_under_adapters_with_the_same_contents(run, adapters, tmp_path):
    def resume(*loras, rows="ab\ncd\n"):
        return run("score", "--output=out.jsonl", "--resume", *ROOM_FLAGS, *loras, rows=rows)

    folder, output = shutil.copytree(adapters["low"], tmp_path / "copy"), tmp_path / "out.jsonl"
    assert resume(f"--lora={adapters['low']}", rows="ab\n")[0] == 0
    first = output.read_bytes()
    edit_json(folder / "adapter_config.json", lora_alpha=4)
    for loras in ([f"--lora={folder}"], [f"--lora=default={adapters['low']}"], []):
        code, _, err = resume(*loras)
        assert code == 2 and "made with other settings" in err and output.read_bytes() == first
    edit_json(folder / "adapter_config.json", lora_alpha=3)
    assert resume(f"--lora={folder}")[0] == 0
    assert output.read_bytes().startswith(first) and len(parsed(output.read_text())) == 2


@pytest.mark.redundant
def test_a_deterministic_job_is_tied_to_the_rank_that_its_adapters_are_padded_to(run, adapters):
    flags = ["--output=out.jsonl", "--resume", "--config.deterministic", f"--lora={adapters['low']}"]
    codes = [run("score", *flags, f"--config.max_lora_rank={rank}", rows="ab\n")[0] for rank in (16, 8, 16)]
    assert codes == [0, 2, 0]


def test_output_in_format_1_does_not_resume_under_an_adapter(run, adapters, tmp_path):
    model, output = make_fixed_checkpoint(tmp_path / "fixed"), shutil.copy(FORMAT_1 / "score.jsonl", tmp_path)
    flags = [f"--model={model}", f"--input={FORMAT_1}/rows.csv", f"--output={output}", "--resume"]
    assert run("score", *flags)[0] == 0
    code, _, err = run("score", *flags, *ROOM_FLAGS, f"--lora={adapters['low']}")
    assert code == 2 and "made with other settings" in err


def test_a_rank_limit_that_the_user_set_holds(run, adapters):
    Path("limit.py").write_text("def get_config():\n    return {'max_lora_rank': 16}")
    for flag in ("--config.max_lora_rank=16", "--config=limit.py"):
        code, _, err = run("score", "--continuation=a", f"--lora={adapters['High']}", flag)
        assert code == 2 and "rank 20, but max_lora_rank is 16" in err


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--lora=./a", "--lora=./b", "--input=rows"], 2, "only one --lora can apply to every prompt"),
        (["--lora=a=./a", "--lora=a=./b", "--input=rows"], 2, "two --lora flags have the name 'a'"),
        (["--lora=a=./a", "--lora=b=./b", "--prompt=Hi"], 2, "only the rows of --input can pick"),
        (["--lora=a=", "--prompt=Hi"], 2, "--lora must be a folder, a hub id or NAME=FOLDER"),
        (["--lora=./lr=1", "--prompt=Hi"], 1, "there is no folder ./lr=1"),
        (["--lora=.", "--prompt=Hi"], 1, "has no adapter_config.json"),
    ],
)
def test_a_bad_adapter_flag_is_found_before_the_model_loads(run, flags, code, message):
    found, out, err = run("generate", "--model=./absent", *flags)
    assert (found, out, message in err, err.count("\n")) == (code, "", True, 1)


def test_a_model_that_keeps_no_adapter_apart_says_how_to_merge(run, adapters, tmp_path):
    model = make_t5_checkpoint(tmp_path / "t5")
    code, _, err = run("embed", f"--model={model}", "--prompt=Hi", f"--lora={adapters['low']}")
    assert code == 2 and "give it as the model" in err


@pytest.mark.redundant
def test_an_adapter_of_experts_and_the_routed_experts_of_the_rows_that_ask(run, tmp_path):
    settings = WINDOW_FAMILIES["qwen3-moe"][1] | {"use_sliding_window": False}
    model, adapter = make_checkpoint(tmp_path / "moe", "Qwen3Moe", **settings), tmp_path / "adapter"
    make_adapter(adapter, model, r=20, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    rows = "prompt,return_routed_experts,lora\nHi,yes,\nHi,,a\n"
    code, out, _ = run("generate", f"--model={model}", f"--lora=a={adapter}", *GREEDY, rows=rows)
    routed, adapted = parsed(out)
    assert code == 0 and "routed_experts" not in adapted
    wanted = transformers_routing(model, routed["prompt_token_ids"] + routed["token_ids"][:-1])
    np.testing.assert_array_equal(np.sort(routed["routed_experts"], -1), wanted)
    assert_as_with_peft(model, adapter, SimpleNamespace(**adapted))
