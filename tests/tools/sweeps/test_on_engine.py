"""Sweeps on a real engine."""

import numpy as np
import pytest

import mirjax
from mirjax.engine import load
from mirjax.simulation import Synthetic
from mirjax.tools.sweeps.engines import by_weights
from support.adapters import make_adapter
from support.engines import SMALL, engine, greedy, random_prompts
from support.loras import peft_logprobs

# One slot leaves the fewest programs to compile.
NARROW = SMALL | {"max_num_seqs": 1}


@pytest.fixture
def loads(monkeypatch):
    calls, load_weights = [], load.load_weights

    def counted(*arguments, **options):
        calls.append(None)
        return load_weights(*arguments, **options)

    monkeypatch.setattr(load, "load_weights", counted)
    return calls


def test_runs_load_the_weights_once_and_start_cold_and_compiled(tiny, loads, caplog):
    caplog.set_level("INFO", "mirjax")
    (prompt,) = random_prompts(21)
    runs = [{"policy": "latency"}, {"policy": "nonsense"}, {}, {"enable_prefix_caching": False}]
    results = mirjax.sweep(model=tiny, prompts=[prompt, prompt], sampling=greedy(6), runs=runs, **NARROW)
    assert len(loads) == 1
    assert [row["cached_tokens"] for row in results] == [20, None, 20, 0]
    assert not [message for message in caplog.messages if "fork" in message]
    for record in (each for each in results.records if each["status"] == "done"):
        metrics = record["metrics"]
        assert (metrics["timed_compilations"], metrics["completed"], metrics["output_tokens"]) == (0, 2, 12)
        assert record["resolved"]["attention"] != "auto" and record["resolved"]["sampling"]["top_p"] == 1
    assert [record["resolved"]["policy"] for record in results.records[::2]] == ["latency", "balanced"]


def test_a_trace_has_the_counts_on_the_engine_that_it_has_in_the_simulator(tiny):
    trace = Synthetic(count=6, rate=200, turns=3, turn_gap_s=0.001, prefix_tokens=9, prompt_tokens=7, output_tokens=5)
    (row,) = mirjax.sweep(model=tiny, trace=trace, **NARROW)
    report = mirjax.simulate(trace, **NARROW)
    for name in ("completed", "prompt_tokens", "cached_tokens", "output_tokens", "computed_tokens"):
        assert row[name] == getattr(report, name) > 0
    assert row["duration_s"] >= report.trace_s


@pytest.mark.redundant
def test_drafts_are_counted(tiny):
    sampling = {"max_tokens": 24, "logit_bias": {7: 100.0}}
    (row,) = mirjax.sweep(
        model=tiny, prompts=[[7] * 12], sampling=sampling, speculation="ngram", draft_tokens=3, **NARROW
    )
    assert row["drafts"] == row["accepted_drafts"] > 0
    assert (row["acceptance_rate"], row["timed_compilations"]) == (1, 0)


def test_a_function_gets_an_engine_on_the_shared_weights(tiny, loads):
    def last_token(llm, length):
        (completion,) = llm.generate(random_prompts(length), greedy(3))
        return {"token": completion.token_ids[-1], "cached": completion.cached_tokens, "used": llm.config.policy}

    results = mirjax.sweep(last_token, model=tiny, grid={"length": [5, 9], "policy": ["latency", "balanced"]}, **NARROW)
    assert len(loads) == 1
    with engine(tiny, **NARROW) as llm:
        for row in results:
            assert row["token"] == last_token(llm, row["length"])["token"]
            assert (row["cached"], row["used"]) == (0, row["policy"])


@pytest.mark.slow
@pytest.mark.redundant
def test_a_workload_runs_under_the_adapter_that_it_names(tiny, loads, tmp_path):
    """The adapter's first token is a stop token, so the length of the output shows which model ran."""
    make_adapter(adapter := tmp_path / "adapter", tiny, r=20, lora_alpha=40, target_modules="all-linear")
    (prompt,) = random_prompts(9)
    with engine(tiny, **NARROW, max_loras=1, max_lora_rank=20) as llm:
        llm.add_lora("a", adapter)
        stop = llm.generate(prompt, greedy(1, lora="a"))[0].token_ids
    for folder in (adapter, None):
        picked, best = peft_logprobs(tiny, folder, prompt + stop)
        assert (picked[-1] == best[-1]) == (folder is not None)

    named = {"sampling.lora": adapter}
    runs = [named, {}, named | {"max_lora_rank": 16}, {"sampling.lora": str(tmp_path / "absent")}]
    fields = {"model": tiny, "prompts": [prompt], "sampling": {"max_tokens": 2, "stop_token_ids": stop}, **NARROW}
    loads.clear()
    results = mirjax.sweep("engine", tmp_path / "out", runs=runs, **fields)
    assert [(row["output_tokens"], row["timed_compilations"]) for row in results[:2]] == [(1, 0), (2, 0)]
    assert "max_lora_rank is 16" in results[2]["error"] and "there is no folder" in results[3]["error"]
    assert len(loads) == 1
    assert mirjax.sweep("engine", tmp_path / "out", runs=runs, **fields).reused == 4
    make_adapter(adapter, tiny, r=20, seed=1)
    assert mirjax.sweep("engine", tmp_path / "out", runs=runs[:2], **fields).reused == 1


def test_an_adapter_that_a_function_adds_is_gone_in_the_next_run(tiny):
    module = "model.layers.0.self_attn.q_proj"

    def add(llm, name):
        llm.add_lora(name, {f"{module}.lora_A.weight": np.ones((1, 48)), f"{module}.lora_B.weight": np.ones((48, 1))})
        return {"names": list(llm.loras)}

    assert [row["names"] for row in mirjax.sweep(add, model=tiny, grid={"name": ["a", "b"]}, **NARROW)] == [
        ["a"],
        ["b"],
    ]


def test_runs_that_share_weights_go_together():
    half = {"dtype": "bfloat16"}
    changes = [{}, half, {"speculation": "ngram"}, {"model": "b"}, half, {"page_size": 8}]
    assert by_weights([{"model": "a"} | each for each in changes]) == [0, 2, 5, 1, 4, 3]
