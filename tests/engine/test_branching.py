"""A fork of a request goes on from its parent's pages, and gives the answer of a request with those tokens."""

import dataclasses
import re

import numpy as np
import pytest

import mirjax
from support.engines import assert_idle, engine, greedy, random_prompts, tokens_of
from support.families import make_family
from support.hook_oracle import assert_as_hooked
from support.marks import redundant
from support.oracle import assert_same_answer

(PROMPT,) = random_prompts(18)


def sampled(max_tokens=16, **fields):
    return greedy(max_tokens, **{"temperature": 1, "seed": 3} | fields)


def running(llm, params, steps=3):
    handle = llm.submit(PROMPT, params)
    for _ in range(steps):
        llm.step()
    assert not handle.done()
    return handle


def results(handles):
    return [handle.result() for handle in handles]


@pytest.mark.parametrize("at", [None, 1, 7])
def test_forks_of_a_running_request_recompute_one_token_and_only_the_first_has_its_noise(tiny, llm, at):
    parent = running(llm, sampled())
    children = parent.fork(3, at)
    whole, (same, *others), at = parent.result(), results(children), 9 if at is None else at
    assert same.token_ids == whole.token_ids and same.text == whole.text
    assert len({tuple(tokens) for tokens in tokens_of([same, *others])}) == 3
    for child in (same, *others):
        assert child.token_ids[:at] == whole.token_ids[:at] and len(child.token_ids) == 16
        assert child.prompt_token_ids == PROMPT and child.cached_tokens == len(PROMPT) + at - 1
        assert child.timings.first_token_s is not None
    assert llm.stats().computed_tokens == len(PROMPT) + 15 + 3 * (16 - at)
    assert_same_answer(tiny, [same, *others], greedy=False)


def test_a_finished_request_forks_anywhere_and_a_child_with_nothing_left_ends_at_once(tiny, llm):
    parent = llm.submit(PROMPT, greedy(10))
    whole = parent.result()
    longer = results(parent.fork(at=at, params=greedy(14))[0] for at in (0, 5, 10))
    assert tokens_of(longer) == tokens_of(llm.generate(PROMPT, greedy(14))) * 3
    assert [child.cached_tokens for child in longer] == [17, 22, 27]

    steps = llm.stats().steps
    (ended,) = results(parent.fork())
    (stopped,) = results(parent.fork(params=greedy(14, stop_token_ids=whole.token_ids[0])))
    assert (ended.finish_reason, ended.token_ids, ended.text) == ("length", whole.token_ids, whole.text)
    assert (stopped.finish_reason, stopped.token_ids) == ("stop", whole.token_ids[:1])
    assert llm.stats().steps == steps


def test_a_child_streams_its_whole_output_and_can_be_forked_in_turn(llm):
    (child,) = running(llm, sampled()).fork(at=4, params=sampled(seed=8))
    pieces = list(child)
    assert "".join(piece.text for piece in pieces) == child.result().text and len(pieces[0].token_ids) == 4
    assert tokens_of(results(child.fork(at=6))) == tokens_of([child.result()])
    unseeded = results(child.fork(2, at=6, params=sampled(seed=None)) + child.fork(at=6, params=sampled(seed=None)))
    assert len({tuple(tokens) for tokens in tokens_of(unseeded)}) == 3


def test_inherited_tokens_count_as_output_for_penalties_and_the_minimum_length(llm):
    params = sampled(frequency_penalty=5, min_tokens=7, ignore_eos=False, stop_token_ids=range(150))
    parent = llm.submit(PROMPT, params)
    whole = parent.result()
    assert whole.finish_reason == "stop" and tokens_of(results(parent.fork(at=5))) == [whole.token_ids]


def test_a_child_goes_on_in_its_parents_grammar_and_fails_in_one_that_its_tokens_break(llm):
    parent = llm.submit(PROMPT, sampled(40, regex="[a-f]{6}-[0-9]{6}", ignore_eos=False))
    parent.result()
    children = results(parent.fork(3, at=4))
    assert all(re.fullmatch("[a-f]{6}-[0-9]{6}", child.text) for child in children)
    assert len({child.text for child in children}) == 3
    assert "regex cannot be met" in parent.fork(at=4, params=sampled(regex="[0-9]+"))[0].result().error


@pytest.mark.slow
def test_a_child_inherits_what_its_parent_returned_and_recomputes_what_it_changes(tiny, llm):
    params = sampled(capture="layers.1.resid_post", prompt_logprobs=True, top_logprobs=2, return_logits=True)
    parent = running(llm, params, steps=8)
    patch = {"layers.0.mlp_out": {len(PROMPT) + 5: np.ones(48)}}
    same, other = results(parent.fork(2, at=5))
    (patched,) = results(parent.fork(at=5, params=sampled(patch=patch)))
    (changed,) = results(parent.fork(at=5, params=dataclasses.replace(params, patch=patch)))
    whole = parent.result()
    assert other.cached_tokens == patched.cached_tokens == len(PROMPT) + 4 and changed.cached_tokens == 0
    assert other.prompt_logprobs == whole.prompt_logprobs and other.top_logprobs[:5] == whole.top_logprobs[:5]
    np.testing.assert_allclose(same.logits, whole.logits, atol=1e-4)
    assert_as_hooked(tiny, other)
    assert_as_hooked(tiny, patched, patch)
    assert_as_hooked(tiny, changed, patch)
    assert patched.token_ids == changed.token_ids and patched.top_logprobs is patched.logits is None

    # A child with nothing to generate still computes what its parent did not return.
    plain = llm.submit(PROMPT, greedy(4))
    tokens = plain.result().token_ids
    (look,) = results(plain.fork(params=greedy(4, capture="layers.0.attn_out", prompt_logprobs=True)))
    assert (look.finish_reason, look.token_ids, look.text) == ("length", tokens, plain.result().text)
    assert look.prompt_logprobs[1:] == pytest.approx(whole.prompt_logprobs[1:], abs=1e-4) and look.activations
    assert_as_hooked(tiny, look)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", redundant("mistral"), redundant("qwen3-next")])
def test_windows_and_recurrent_state_are_shared_from_the_last_page_boundary(tmp_path, family):
    llm = engine(model := make_family(tmp_path, family))
    parent = llm.submit(PROMPT, sampled(20))
    while len(llm.state.requests[0].tokens) < len(PROMPT) + 8:
        llm.step()
    length = len(llm.state.requests[0].tokens)
    children = results(parent.fork(2))
    assert [child.cached_tokens for child in children] == [(length - 1) // 4 * 4] * 2
    assert children[0].token_ids == parent.result().token_ids
    assert_same_answer(model, children + results(parent.fork(2, at=3)), greedy=False)
    assert_idle(llm)


def test_forks_outlive_their_parent_a_conversation_a_snapshot_and_new_weights(tiny, llm, tmp_path):
    parent = llm.submit(mirjax.Prompt(token_ids=PROMPT, context_key="chat"), sampled())
    for _ in range(2):
        llm.step()
    children = parent.fork(2)
    llm.step()
    assert llm.stats().running == 3
    parent.cancel()
    llm.save(tmp_path / "snapshot")
    llm.update_weights(tiny, in_flight="keep")
    wanted = results(children)
    (grandchild,) = results(children[1].fork(at=12))
    assert grandchild.token_versions == wanted[1].token_versions == [0] * 6 + [1] * 10
    assert (grandchild.prompt_version, grandchild.recomputed_at) == (0, [12])
    for fields in ({}, {"preemption": "partial"}):
        with mirjax.LLM.restore(tmp_path / "snapshot", **fields) as restored:
            assert tokens_of(results(restored.handles())) == tokens_of(wanted)


@pytest.mark.redundant
@pytest.mark.parametrize("fields", [{"enable_prefix_caching": False}, {"num_pages": 14, "decode_headroom": 0}], ids=str)
def test_with_no_cache_or_too_few_pages_the_answer_is_the_same(tiny, fields):
    llm = engine(tiny, **fields)
    parent = running(llm, sampled(24))
    children = results(parent.fork(4))
    assert children[0].token_ids == parent.result().token_ids
    assert llm.stats().preemptions or "num_pages" not in fields
    assert_same_answer(tiny, children, greedy=False)
    assert_idle(llm)


@pytest.mark.redundant
def test_a_fork_goes_to_the_replica_of_its_parent_running_or_finished(tiny, on_cpus):
    llm = engine(tiny, data_parallel_size=2, routing="round_robin")
    parent = running(llm, sampled())
    assert [child.cached_tokens for child in results(parent.fork(2, at=3))] == [20, 20]
    parent.result()
    assert [child.cached_tokens for child in results(parent.fork(4, at=3))] == [20] * 4


def test_a_wrong_fork_is_refused_and_harms_nothing(llm):
    parent, several = running(llm, sampled()), llm.submit(PROMPT, sampled(n=2))
    for message, fork in {
        "has 9 output tokens": lambda: parent.fork(at=10),
        "at must be": lambda: parent.fork(at=-1),
        "n must be": lambda: parent.fork(0),
        "give that as fork's n": lambda: parent.fork(params=sampled(n=2)),
        "sample=": several.fork,
        "was refused": llm.submit([10**6]).fork,
    }.items():
        with pytest.raises(mirjax.InvalidArgumentError, match=message):
            fork()
    assert "no site" in parent.fork(params=sampled(capture="x"))[0].result().error
    assert "no room for output" in llm.submit([1] * llm.config.max_length).fork()[0].result().error
    second = several.result()[1]
    assert parent.result().error is None and several.fork(at=2, sample=1)[0].result().token_ids == second.token_ids
