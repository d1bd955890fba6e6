"""SmolLM2-135M-Instruct gives transformers' answer on every path. One small set of shapes keeps compiling short."""

import numpy as np
import pytest

import mirjax
from mirjax.runtime.batch import buckets
from support.engines import assert_idle, engine, greedy, run_by_hand
from support.marks import redundant
from support.oracle import REAL_MODEL, assert_same_answer, sequence_logprobs, sixteen_bit_errors

pytestmark = [pytest.mark.slow, pytest.mark.real_model, pytest.mark.xdist_group("real_model")]

STORY = "Once upon a time, in a village by the sea, there lived a keeper of a lighthouse who had never seen a ship. "
PROMPTS = [STORY + "One night", "def fibonacci(n):", STORY * 2, "The capital of France is"]


def real(**fields):
    sizes = {"page_size": 8, "num_pages": 16, "max_num_seqs": 4, "decode_headroom": 0, "scan_layers": True}
    return engine(REAL_MODEL, **sizes | fields)


def mixed(plan):
    return len({span.state.decoding for span in plan.spans}) == 2


def admitted(plans):
    return list(dict.fromkeys(span.state.id for plan in plans for span in plan.spans))


@pytest.mark.usual_code
def test_a_chat_on_the_code_that_users_get():
    """That takes far longer to compile, so this needs only two programs. Neither copies a layer out of its stack."""
    with real(scan_layers=None) as llm:
        (reply,) = llm.chat([{"role": "user", "content": "What is the capital of France?"}], greedy(8))
        if llm.config.attention == "native":
            scratch = llm._core.runner.programs[buckets(llm.config)[0]].memory_analysis().temp_size_in_bytes
            assert llm.config.scan_layers and scratch < 4 * 576 * 1536, "the bytes of one down projection"
    assert "Paris" in reply.text
    assert_same_answer(REAL_MODEL, [reply])


def test_alone_and_in_a_mixed_batch():
    with real(enable_prefix_caching=False) as llm:
        alone = [llm.generate(prompt, greedy(10))[0] for prompt in PROMPTS]
        together, plans = run_by_hand(llm, PROMPTS, greedy(10))
    assert any(map(mixed, plans))
    assert [each.text for each in together] == [each.text for each in alone]
    assert_same_answer(REAL_MODEL, [*alone, *together])


@pytest.mark.redundant
def test_in_chunks_of_seven():
    with real(max_num_batched_tokens=7) as llm:
        completions, plans = run_by_hand(llm, PROMPTS, greedy(6))
    assert [plan.spans[0].length for plan in plans[:3]] == [7, 7, 7]
    assert_same_answer(REAL_MODEL, completions)


@pytest.mark.parametrize("preemption", [redundant("whole"), "partial", redundant("off")])
def test_each_preemption_mode(preemption):
    with real(preemption=preemption, enable_prefix_caching=False) as llm:
        handles, kept, most_running = [llm.submit(STORY + word, greedy(26)) for word in "ABC"], False, 0
        while llm.state.requests:
            llm.step()
            kept, most_running = kept or bool(llm.state.holding), max(most_running, llm.stats().running)
        assert_idle(llm)
        path = llm.stats().preemptions > 0, kept, most_running
    assert path == {"whole": (True, False, 3), "partial": (True, True, 3), "off": (False, False, 2)}[preemption]
    assert_same_answer(REAL_MODEL, [handle.result() for handle in handles])


def prefill_beside_decodes(plans):
    return max((sum(s.length for s in plan.spans if not s.state.decoding) for plan in plans if mixed(plan)), default=0)


PATHS = {
    "balanced": lambda plans: admitted(plans) == [0, 1, 2, 3] and prefill_beside_decodes(plans) > 4,
    "latency": lambda plans: prefill_beside_decodes(plans) == 4,
    "throughput": lambda plans: admitted(plans).index(3) < admitted(plans).index(2),
    "prefill_first": lambda plans: not any(map(mixed, plans)),
    "priority": lambda plans: admitted(plans) == [3, 2, 1, 0],
    "cache_aware": lambda plans: admitted(plans) == [3, 1, 0, 2],
}


@pytest.mark.parametrize("policy", [name if name == "balanced" else redundant(name) for name in PATHS])
def test_each_policy(policy):
    texts = [STORY + "One night", "In Python, a list and a tuple differ in that", "Then: " + STORY * 3, "Paris is"]
    with real(policy=policy) as llm:
        prompts = [mirjax.Prompt(text, priority=-index) for index, text in enumerate(texts)]
        completions, plans = run_by_hand(llm, prompts, greedy(5))
    assert PATHS[policy](plans)
    assert_same_answer(REAL_MODEL, completions)


def test_each_cache_source():
    with real(host_pages=32) as llm:
        cold = llm.generate(mirjax.Prompt(STORY + "One night", context_key="tale"), greedy(6))[0]
        turn = llm.generate(mirjax.Prompt(STORY + "One night" + cold.text + " But", context_key="tale"), greedy(6))[0]
        device = llm.generate(STORY + "One day", greedy(6))[0]
        llm.offload_cache()
        host = llm.generate(STORY + "One morning", greedy(6))[0]
    completions, shared = [cold, turn, device, host], len(cold.prompt_token_ids) - 1
    assert [each.cache_source for each in completions] == [None, "conversation", "device", "host"]
    assert [each.cached_tokens for each in completions] == [0, shared + 6, shared, shared]
    assert_same_answer(REAL_MODEL, completions)


def test_scores_with_a_cold_cache_and_a_warm_one_and_a_token_that_spans_the_seam():
    with real() as llm:
        context, paris = llm.tokenizer.encode(STORY + "The capital of France is"), llm.tokenizer.encode(" Paris.")
        (cold,) = llm.score(STORY + "The capital of France is", " Paris.")
        (warm,) = llm.score(STORY + "The capital of France is ", "Paris.")
    assert (cold.cached_tokens, warm.cached_tokens) == (0, len(context) - 1)
    expected = sequence_logprobs(REAL_MODEL, context + paris)[np.arange(len(paris)) + len(context) - 1, paris]
    for score in (cold, warm):
        assert score.token_ids == paris
        np.testing.assert_allclose(score.token_logprobs, expected, atol=1e-3, rtol=0)


@pytest.mark.usual_code
@pytest.mark.redundant
def test_bfloat16_is_as_close_to_float32_as_in_transformers():
    with real(dtype="bfloat16", max_num_seqs=2) as llm:
        completions = llm.generate(PROMPTS, greedy(8, return_logits=True))
    ours, theirs = sixteen_bit_errors(REAL_MODEL, completions, "bfloat16")
    assert 0 < ours <= 1.5 * theirs


def scores(llm, outputs):
    found = llm.score(PROMPTS, outputs)
    return np.array([each.token_logprobs for each in found]), sum(each.cached_tokens for each in found)


@pytest.mark.usual_code
@pytest.mark.redundant
@pytest.mark.parametrize("kv_cache_dtype", ["int8", "fp8"])
def test_schedules_move_an_8_bit_cache_about_as_much_as_its_rounding_does(kv_cache_dtype):
    params = mirjax.SamplingParams(max_tokens=48, temperature=1, seed=0, ignore_eos=True)
    with real(kv_cache_dtype=kv_cache_dtype, num_pages=128) as llm:
        completions = llm.generate(PROMPTS, params)
        outputs, decoded = [each.token_ids for each in completions], np.array([each.logprobs for each in completions])
        warm, cached_tokens = scores(llm, outputs)
    with real(kv_cache_dtype=kv_cache_dtype, num_pages=128, max_num_batched_tokens=7) as llm:
        chunked, _ = scores(llm, outputs)
        assert llm.stats().steps >= decoded.size / 7
    with real(num_pages=128) as llm:
        unrounded, _ = scores(llm, outputs)
    spread, rounding = np.ptp([decoded, warm, chunked], axis=0).mean(), np.abs(decoded - unrounded).mean()
    assert cached_tokens > 0 and 1e-3 < rounding < 0.1
    assert spread <= 1.5 * rounding
