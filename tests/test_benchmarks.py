"""A benchmark's figures mean something only if every side does the same work."""

import contextlib
import importlib
import json
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import transformers

from support.engines import SMALL, random_prompts

pytestmark = pytest.mark.slow
SHARED, *OWN = random_prompts(9, 3, 14, 1, 6, 11, seed=3)
PROMPTS, LENGTHS = [SHARED + OWN[0], OWN[1], SHARED + OWN[2], SHARED[:5] + OWN[3], OWN[4]], [5, 2, 6, 1, 4]


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "experiments/benchmarks")
    return importlib.import_module


@pytest.fixture(scope="module")
def source(tiny):
    pytest.importorskip("torch")
    return transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype="float32").eval()


@pytest.fixture(scope="module")
def wanted(source):
    """Greedy tokens, each from a dense pass."""
    torch, texts = importlib.import_module("torch"), [list(prompt) for prompt in PROMPTS]
    for text, length in zip(texts, LENGTHS, strict=True):
        for _ in range(length):
            text.append(int(source(torch.tensor([text])).logits[0, -1].argmax()))
    return [text[len(prompt) :] for text, prompt in zip(texts, PROMPTS, strict=True)]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return tmp_path_factory.mktemp("converted")


@pytest.mark.parametrize(("kind", "size"), [("StaticBatches", 2), ("StaticBatches", 8), ("ContinuousBatches", 16)])
def test_transformers_batches_give_the_dense_tokens_cold_and_warm(load, source, wanted, kind, size):
    peer = getattr(load("peers.transformers_peer"), kind)(source, size)
    assert [peer.generate(PROMPTS, LENGTHS) for _ in range(2)] == [wanted, wanted]


@pytest.mark.peers
@pytest.mark.parametrize("unified", [False, True])
def test_llama_cpp_gives_the_dense_tokens_from_slots_that_it_reuses(load, tiny, wanted, unified, tmp_path):
    module = load("peers.llama_cpp_peer")
    peer = module.LlamaCppPeer(module.LlamaCppModel(str(tiny), "float32", tmp_path), 2, 32, unified=unified)
    assert [peer.generate(PROMPTS, LENGTHS) for _ in range(2)] == [wanted, wanted]


@pytest.mark.peers
def test_openvino_in_float32_gives_the_dense_tokens(load, tiny, wanted, converted):
    with contextlib.closing(load("peers.openvino_peer").OpenVinoPeer(str(tiny), "float32", converted, 2, 32)) as peer:
        assert [peer.generate(PROMPTS, LENGTHS) for _ in range(2)] == [wanted, wanted]


@pytest.mark.peers
@pytest.mark.parametrize("name", ["llama.cpp:float32", "openvino:float32+16"])
def test_a_peer_in_float32_scores_as_a_dense_pass_does(load, tiny, source, converted, name):
    tokens = importlib.import_module("torch").tensor(PROMPTS[0] + PROMPTS[2])
    dense = source(tokens[None]).logits[0].detach().log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    with contextlib.closing(load("peers.modes").PeerSetting.parse(name).start(str(tiny), converted, 1, 64)) as peer:
        np.testing.assert_allclose(peer.score(tokens.tolist()), dense, atol=1e-3)


@pytest.mark.parametrize(("before", "after"), [(None, "0"), ("0", "0"), ("1", "1")])
def test_openvino_telemetry_is_turned_off_unless_the_user_chose(load, monkeypatch, tmp_path, before, after):
    consent, python = tmp_path / "intel/openvino_telemetry", tmp_path / "bin/python"
    for path, text in ((consent, before), (python, "")):
        if text is not None:
            path.parent.mkdir()
            path.write_text(text)
    for name in ("HOME", "OPENVINO_VENV"):
        monkeypatch.setenv(name, str(tmp_path))
    assert load("peers.openvino_peer")._program("python") == python
    assert consent.read_text() == after


@pytest.mark.parametrize("text", ["vllm:int8", "openvino", "openvino:Q8_0", "openvino:int8+flash", "llama.cpp:Q8_0+64"])
def test_a_setting_that_a_peer_lacks_is_refused(load, text):
    with pytest.raises(ValueError, match=r"(one|any) of"):
        load("peers.modes").PeerSetting.parse(text)


def test_the_limit_counts_the_operations_that_torch_counts(load, source):
    limit, torch = load("machine_limit"), importlib.import_module("torch")
    with importlib.import_module("torch.utils.flop_counter").FlopCounterMode(display=False) as counter:
        source(torch.zeros((3, 7), dtype=int), logits_to_keep=1)
    counts = counter.get_flop_counts()["Global"]
    costs = limit.costs_of(source.config, 0, 0, integer=True)
    assert limit.least_seconds(costs, limit.Peaks(1, np.inf, 1), 3, 7, 1) == counts[torch.ops.aten.mm]


def test_each_step_of_the_limit_is_bound_by_memory_or_by_arithmetic(load):
    limit = load("machine_limit")
    costs = limit.Costs(weight_bytes=100, token_bytes=1, layers=20, head=5, attention=1, integer=False)
    prefill, decodes = 2 * (4 * 20 + 5 + 10), (100 + 2 * 5) + (100 + 2 * 6)
    assert limit.least_seconds(costs, limit.Peaks(1, 1, np.inf), 2, 4, 3) == prefill + decodes


def test_a_comparison_counts_equal_tokens_and_refuses_a_short_output(load, llm, wanted, monkeypatch):
    class Peer:
        def __init__(self, outputs):
            self.name, self.generate, self.clear = "the peer", lambda *_: outputs, lambda: None

    def compare(*outputs):
        peers = list(map(Peer, outputs))
        return contest.compare(ours, peers, PROMPTS, LENGTHS, tokens=1, cold=True, repeats=1, seconds=0)

    contest = load("peers.contest")
    monkeypatch.setattr(contest, "wait_until_idle", lambda: None)  # Other tests' threads may be at work.
    (ours := contest.Mirjax(llm)).generate(PROMPTS, LENGTHS)
    cached = 2 * llm.stats().cached_tokens
    assert [row.same for row in compare(wanted, [[-1] * 5, *wanted[1:]])] == [18, 18, 13]
    assert llm.stats().cached_tokens == cached, "a cold run found the last one's pages"
    with pytest.raises(RuntimeError, match="the peer gave outputs of"):
        compare([wanted[0][1:], *wanted[1:]])


@pytest.mark.parametrize(("seconds", "rounds"), [(0, 2), (27, 3), (28, 4), (1000, 5)])
def test_runs_take_turns_for_as_many_rounds_as_fit(load, monkeypatch, seconds, rounds):
    timing, spent = load("timing"), []
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: sum(spent)))
    runs = {"a": lambda: spent.append(2), "b": lambda: spent.append(3)}
    assert timing.take_turns(runs, 5, lambda _: spent.append(1), seconds) == {"a": [2] * rounds, "b": [3] * rounds}
    assert spent == [1, 2, 1, 3] * rounds


@pytest.mark.redundant
@pytest.mark.parametrize("client", ["aiohttp", "openai"])
def test_the_http_benchmark_gets_the_texts_of_generate(tiny, client):
    script = Path(__file__).parents[1] / "experiments/benchmarks/http_benchmark.py"
    flags = [f"--model={tiny}", f"--config={json.dumps(SMALL)}", f"--client={client}", "--clients=6", "--repeats=1"]
    flags += ["--prompt_tokens=9", "--new_tokens=7"]
    printed = subprocess.run([sys.executable, script, *flags], capture_output=True, text=True, check=True).stdout
    assert "100% of the texts are the same" in printed
