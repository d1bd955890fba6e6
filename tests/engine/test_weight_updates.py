"""`in_flight="keep"`: running requests go on over the K and V of older weights. A page is 4 tokens."""

import numpy as np
import pytest

from support.checkpoints import make_checkpoint
from support.engines import assert_idle, engine, greedy, random_prompts
from support.oracle import assert_same_answer, logprobs_over_kept_cache, sequence_logprobs


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("newer"), seed=1)


def run_until(llm, handle, tokens):
    def output():
        return llm.state.requests[handle.ids[0]].output_length

    while output() < tokens:
        llm.step()
    return output()


def test_a_running_request_goes_on_as_transformers_does_over_its_old_cache(llm, tiny, newer):
    (prompt,) = random_prompts(10)
    handle = llm.submit(prompt, greedy(16))
    old = run_until(llm, handle, 5)
    llm.update_weights(newer, in_flight="keep")
    computed = llm.stats().computed_tokens
    completion = handle.result()
    assert llm.stats().computed_tokens - computed == 16 - old
    assert (completion.token_versions, completion.recomputed_at) == ([0] * old + [1] * (16 - old), [])
    expected = logprobs_over_kept_cache(tiny, newer, prompt + completion.token_ids, len(prompt) + old - 1)
    np.testing.assert_allclose(completion.logprobs, expected[len(prompt) - 1 :], atol=1e-4)

    # Neither the new weights, nor the old ones when they come back, find its pages.
    for weights in (newer, tiny):
        later = llm.generate([prompt + completion.token_ids], greedy())
        assert later[0].cached_tokens == 0
        assert_same_answer(weights, later)
        llm.update_weights(tiny, in_flight="keep")


def test_a_request_that_is_then_preempted_is_recomputed_on_the_new_weights_and_says_so(tiny, newer):
    with engine(tiny, decode_headroom=0) as llm:
        handles = [llm.submit(prompt, greedy(48)) for prompt in random_prompts(*[100] * 4)]
        run_until(llm, handles[-1], 1)
        llm.update_weights(newer, in_flight="keep")
        completions = [handle.result() for handle in handles]
        assert [bool(each.recomputed_at) for each in completions] == [each.preemptions > 0 for each in completions]
        last = completions[-1]
        (start,), tokens = last.recomputed_at, last.prompt_token_ids + last.token_ids
        expected = sequence_logprobs(newer, tokens[:-1])[np.arange(len(tokens) - 1), tokens[1:]]
        np.testing.assert_allclose(last.logprobs[start:], expected[99 + start :], atol=1e-4)
        assert_idle(llm)


def test_a_prompt_that_is_being_scored_is_read_again_on_the_new_weights(llm, newer):
    (prompt,) = random_prompts(70)
    handle = llm.submit(prompt, greedy(2, prompt_logprobs=True))
    llm.step()
    llm.update_weights(newer, in_flight="keep")
    completion = handle.result()
    expected = sequence_logprobs(newer, prompt[:-1])[np.arange(69), prompt[1:]]
    np.testing.assert_allclose(completion.prompt_logprobs[1:], expected, atol=1e-4)
    assert (completion.prompt_version, completion.token_versions, completion.recomputed_at) == (1, [1, 1], [])


def test_a_prompt_that_was_half_read_by_older_weights_says_so(llm, newer):
    begun, waiting = llm.submit(random_prompts(70)[0], greedy(2)), llm.submit(random_prompts(9)[0], greedy(2))
    llm.step()
    llm.update_weights(newer, in_flight="keep")
    assert [(each.result().prompt_version, each.result().token_versions) for each in (begun, waiting)] == [
        (0, [1, 1]),
        (1, [1, 1]),
    ]


def test_recompute_gives_each_token_its_version_too(llm, newer):
    handle = llm.submit(random_prompts(10)[0], greedy(16))
    old = run_until(llm, handle, 5)
    llm.update_weights(newer, in_flight="recompute")
    assert (handle.result().token_versions, handle.result().recomputed_at) == ([0] * old + [1] * (16 - old), [old])


def test_a_fork_keeps_the_old_pages_or_reports_that_it_could_not(llm, newer):
    handle = llm.submit(random_prompts(10)[0], greedy(16))
    old = run_until(llm, handle, 5)
    llm.update_weights(newer, in_flight="keep")
    with llm.fork() as same, llm.fork(max_cached_pages=9) as other:
        kept, lost = (fork.handles()[0].result() for fork in (same, other))
    assert (kept.logprobs, kept.recomputed_at) == (handle.result().logprobs, [])
    assert (lost.token_versions, lost.recomputed_at) == (kept.token_versions, [old])
