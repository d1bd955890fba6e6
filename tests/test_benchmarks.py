"""A benchmark's figures mean something only if every side does the same work."""

import importlib
import types
from pathlib import Path

import pytest
import transformers

from support.engines import random_prompts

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
