"""The cache's faults, with real K and V in the pages."""

import dataclasses

import pytest

import mirjax
from support.engines import engine, greedy, random_prompts
from support.oracle import assert_same_answer


def test_the_same_prompt_of_whole_pages_computes_one_token(tiny, llm):
    (prompt,) = random_prompts(12)
    first, second = (llm.generate(prompt, greedy())[0] for _ in range(2))
    assert [(each.cached_tokens, each.cache_source) for each in (first, second)] == [(0, None), (11, "device")]
    assert_same_answer(tiny, [first, second])


def test_two_requests_continue_one_partial_page_differently(tiny, llm):
    (prompt,) = random_prompts(10)
    llm.generate(prompt, greedy(1))
    completions = llm.generate([[*prompt, 1, 2], [*prompt, 3, 4], [*prompt[:9], 5]], greedy())
    assert [each.cached_tokens for each in completions] == [10, 10, 9]
    assert_same_answer(tiny, completions)


def test_a_batch_and_n_samples_compute_their_shared_prefix_once(tiny, llm):
    shared, *own = random_prompts(80, 3, 3, 3)
    completions = llm.generate([shared + each for each in own], mirjax.SamplingParams(max_tokens=1, n=2))
    assert llm.stats().computed_tokens <= 80 + 6 * 3
    assert_same_answer(tiny, completions, greedy=False)


def test_a_follower_of_a_request_cancelled_in_mid_prefill_reads_no_unwritten_page(tiny, llm):
    first, second = (llm.submit(random_prompts(90)[0], greedy()) for _ in range(2))
    llm.step()
    first.cancel()
    assert second.result().cached_tokens == 32
    assert_same_answer(tiny, [second.result()])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_evicted_pages_come_back_from_the_host(tiny, dtype):
    llm, prompts = engine(tiny, num_pages=20, host_pages=64, dtype=dtype), random_prompts(70, 70, 45)
    resident = [[llm.generate(prompt, greedy(4))[0] for _ in range(2)][1] for prompt in prompts]
    llm.offload_cache()
    assert (llm.stats().pages_cached, llm.stats().pages_on_host) == (0, 50)
    restored = [llm.generate(prompt, greedy(4))[0] for prompt in prompts * 2]
    assert [(each.cache_source, each.cached_tokens) for each in restored] == [("host", n) for n in (69, 69, 44)] * 2
    assert [each.logprobs for each in restored] == [each.logprobs for each in resident] * 2

    llm.clear_cache()
    assert (llm.stats().pages_on_host, llm.generate(prompts[0], greedy(1))[0].cached_tokens) == (0, 0)


def test_a_conversation_runs_in_order_and_can_be_released(tiny):
    llm = engine(tiny, enable_prefix_caching=False)
    turns = [mirjax.Prompt("one two three"[:end], context_key="a") for end in (3, 7, 13)]
    completions = llm.generate(turns, greedy(1))
    assert [(each.cache_source, each.cached_tokens) for each in completions[1:]] == [
        ("conversation", n) for n in (4, 8)
    ]
    assert_same_answer(tiny, completions)
    llm.release_conversation("a")
    assert llm.generate(turns[2], greedy(1))[0].cached_tokens == 0


def test_a_cached_prompt_is_scored_at_every_position_even_if_it_is_preempted(tiny):
    llm, (short, long) = engine(tiny, num_pages=20, admission_reserve=0, decode_headroom=0), random_prompts(8, 69)
    llm.generate(long, greedy(1))
    _, scored = llm.generate([short, long], [greedy(40), greedy(2, prompt_logprobs=True)])
    assert scored.preemptions and scored.cached_tokens == 0 and scored.prompt_logprobs[0] is None
    as_output = {"prompt_token_ids": long[:1], "token_ids": long[1:], "logprobs": scored.prompt_logprobs[1:]}
    assert_same_answer(tiny, [scored, dataclasses.replace(scored, **as_output)], greedy=False)
