"""Commands over the rows of a file, with a real engine."""

import concurrent.futures
import dataclasses
import io
import json
import os
import signal
import sys

import numpy as np
import pytest

import mirjax
from mirjax.cli.main import main
from mirjax.tools.batch import Generation, Output, read_rows, run_rows
from support.engines import SMALL, eventually, greedy
from support.processes import child

# These tests need the programs that those of the other commands compile.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cli.test_commands")]
GREEDY = ["--max_tokens=8", "--temperature=0", "--ignore_eos"]
MESSAGES = [{"role": "user", "content": "Why?"}]


@pytest.fixture
def small(tiny):
    return [f"--model={tiny}", *(f"--config.{name}={value}" for name, value in SMALL.items())]


@pytest.fixture
def run(small, capsys, monkeypatch):
    def run(command, *arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        code = main([command, *small, *arguments])
        out, err = capsys.readouterr()
        return code, parsed(out), err

    return run


def parsed(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def lines_of(*rows):
    return "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)


def column(records, name):
    return [record[name] for record in records]


def test_each_row_runs_with_its_own_parameters_over_the_flags(run, llm):
    rows = lines_of(
        {"id": "a", "prompt": "Hi"},
        {"id": 7, "messages": MESSAGES, "max_tokens": 3, "priority": 1},
        {"token_ids": [5, 6], "n": 2, "temperature": 1, "seed": 4, "logit_bias": {"9": 2}},
    )
    code, records, err = run("generate", "--input=-", *GREEDY, "--config.max_waiting=1", stdin=rows)
    expected = [
        *llm.generate("Hi", greedy()),
        *llm.chat(MESSAGES, greedy(3)),
        *llm.generate([5, 6], greedy(n=2, temperature=1, seed=4, logit_bias={9: 2})),
    ]
    assert (code, err) == (0, "")
    for name in ("text", "token_ids", "prompt_token_ids", "finish_reason", "sample_index"):
        assert column(records, name) == [getattr(each, name) for each in expected]
    assert (column(records, "id"), column(records, "prompt_index")) == (["a", 7, None, None], [0, 1, 2, 2])
    fields = {field.name for field in dataclasses.fields(mirjax.Completion)}
    never = {"prompt", "prompt_version", "token_versions", "recomputed_at", "beam_score"}
    assert fields - records[0].keys() == never | {"routed_experts", "activations", "message"}
    assert records[1]["message"] == expected[1].message
    assert "lora" not in records[0]


def test_a_bad_row_gets_a_record_and_a_message_and_the_rest_run(run, llm):
    bad = {
        "it is not JSON": '{"prompt": "Hi"',
        "top_p must be": {"prompt": "Hi", "top_p": 2},
        "the prompt has 301 tokens": {"prompt": "a" * 300},
        "outside the vocabulary": {"token_ids": [10**30]},
        "not valid Unicode": {"prompt": "\ud800"},
        "4096 samples at most": {"prompt": "Hi", "n": 10**12},
        "tools goes with messages": {"prompt": "Hi", "tools": []},
        "chat_template_kwargs must be": {"messages": MESSAGES, "chat_template_kwargs": 5},
        "longer than 500 characters": {"prompt": "a" * 500},
        "stop must be": {"prompt": "Hi", "stop": [1]},
    }
    rows = lines_of("", *bad.values(), {"prompt": "Hi"})
    code, records, err = run("generate", "--input=-", "--max_row_chars=500", *GREEDY, stdin=rows)
    for line, (cause, record) in enumerate(zip(bad, records, strict=False), start=2):
        assert (record["line"], record["finish_reason"], cause in record["error"]) == (line, "error", True)
        assert f"stdin, line {line}: {record['error']}" in err and list(record) == list(records[-1])
    assert (code, len(err.splitlines())) == (1, len(bad) + 1) and "10 of 11 rows failed" in err
    assert records[-1]["token_ids"] == llm.generate("Hi", greedy())[0].token_ids


def test_chat_answers_each_row_alone(run, llm):
    table = "Prompt;System\r\nWhy?;\r\nWhy?;Be odd\r\n"
    code, records, _ = run("chat", "--input=-", "--system=Be brief", *GREEDY, stdin=table)
    expected = llm.chat([[{"role": "system", "content": text}, *MESSAGES] for text in ("Be brief", "Be odd")], greedy())
    assert code == 0 and column(records, "prompt_token_ids") == [each.prompt_token_ids for each in expected]
    assert column(records, "text") == [each.text for each in expected]


def test_embed_and_score_read_rows_too(run, llm):
    code, records, _ = run("embed", "--input=-", "--pooling=mean", stdin="id,text\na,Hi\nb,\nc,There\n")
    assert (code, column(records, "id"), records[1]["embedding"]) == (1, ["a", "b", "c"], None)
    np.testing.assert_allclose(column(records[::2], "embedding"), llm.embed(["Hi", "There"], pooling="mean"), atol=1e-6)
    code, records, _ = run("score", "--input=-", "--prompt=Hi", stdin="prompt,continuation\n, you\nHo,!\n")
    totals = [each.total for each in llm.score(["Hi", "Ho"], [" you", "!"])]
    assert code == 0 and column(records, "total") == pytest.approx(totals, abs=1e-5)


def test_rows_are_read_as_needed_and_keep_the_batch_full_behind_a_long_one(llm, tmp_path, monkeypatch):
    (tmp_path / "in.jsonl").write_text(lines_of({"prompt": "Hi", "max_tokens": 200}, *[{"prompt": "Ho"}] * 40))
    rows, read, seen, step = read_rows(tmp_path / "in.jsonl", Generation.COLUMNS), [], [], llm.step
    counted = rows._replace(iterator=(read.append(row) or row for row in rows.iterator))
    monkeypatch.setattr(llm, "step", lambda **how: seen.append((len(read), len(llm.state.requests))) or step(**how))
    with Output(str(tmp_path / "out.jsonl")) as output:
        run_rows(counted, Generation(llm, greedy(4)), output)
    assert seen[0] == (8, 8) and {held for count, held in seen if count < 41} == {8}
    assert column(parsed((tmp_path / "out.jsonl").read_text()), "prompt_index") == list(range(41))


def test_a_silent_pipe_holds_back_no_output(small, tmp_path, monkeypatch):
    path, (out, into) = tmp_path / "out.jsonl", os.pipe()
    with open(out) as stdin, concurrent.futures.ThreadPoolExecutor() as pool:
        monkeypatch.setattr(sys, "stdin", stdin)
        with open(into, "w", buffering=1) as writer:
            running = pool.submit(main, ["generate", *small, *GREEDY, "--input=-", f"--output={path}"])
            for count in (1, 2):
                writer.write("Hi\n")
                eventually(lambda count=count: path.exists() and path.read_bytes().count(b"\n") == count)
        assert running.result() == 0


def command(*arguments):
    main(arguments)


def test_a_killed_run_resumes_to_the_results_of_an_unbroken_one(run, small, tmp_path):
    rows = [{"id": index, "prompt": "Hi", "n": 1 + index % 2, "max_tokens": 5 + index % 7} for index in range(16)]
    rows[1] = "not a row"
    rows[5]["max_tokens"] = 200
    source, path = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(lines_of(*rows))
    sampled = ["--temperature=1", "--ignore_eos", "--config.seed=3", f"--output={path}"]
    # Its input never ends, so it cannot finish before it is killed.
    with child(command, "generate", *small, *sampled, "--input=-") as killed:
        print(lines_of(*rows[:10]), end="", file=killed.process.stdin, flush=True)
        eventually(lambda: killed.process.poll() or (path.exists() and path.read_bytes().count(b"\n") >= 5), 400)
        killed.process.kill()
        assert killed.process.wait() == -signal.SIGKILL
    path.write_bytes(before := path.read_bytes()[:-20])
    sampled.append(f"--input={source}")
    for other in ("--resume=false", "--temperature=0.9", "--config.seed=4"):
        assert run("generate", *sampled, "--resume", other)[0] == 2 and path.read_bytes() == before

    assert run("generate", *sampled, "--resume")[0] == 1
    assert path.read_bytes().startswith(b"".join(before.splitlines(keepends=True)[:3]))
    resumed = parsed(path.read_text())
    assert run("generate", *sampled, "--overwrite")[0] == 1
    unbroken = parsed(path.read_text())
    for name in ("id", "line", "sample_index", "seed", "text", "token_ids", "finish_reason", "error"):
        assert column(resumed, name) == column(unbroken, name)
    assert len(resumed) == len({tuple(tokens[:5]) for tokens in column(resumed, "token_ids")}) == 23


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--input=absent.csv"], "cannot read absent.csv"),
        (["--input=-", "--prompt=Hi"], "give one of them"),
        (["--input=-", "--resume"], "name it with --output"),
        (["--input=-", "--input_encoding=ansii"], "no encoding 'ansii'"),
        (["--input=-", "--output=absent/out.jsonl"], "cannot write absent/out.jsonl"),
        (["--input=-", "--output=out.csv"], "is JSON Lines, not .csv"),
        (["--input=in.txt", "--output=./in.txt", "--overwrite"], "--output is the input"),
        (["--prompt=Hi", "--output=out.jsonl"], "--output goes with --input"),
    ],
)
def test_bad_flags_are_found_before_the_model_loads(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("Hi")
    code, records, err = run("generate", "--model=./absent", *arguments, stdin="Hi")
    assert (code, records, message in err, err.count("\n")) == (2, [], True, 1)
