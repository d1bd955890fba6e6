"""A context that slides, against transformers with the rule as a dense mask."""

import dataclasses

import numpy as np
import pytest

from support.checkpoints import WINDOW_FAMILIES, make_checkpoint
from support.engines import assert_idle, engine, greedy, random_prompts
from support.marks import redundant
from support.oracle import assert_same_answer
from support.sliding_oracle import sliding_logprobs

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sliding")]
SLIDE = {"context_overflow": "slide", "max_model_len": 20, "max_num_seqs": 2}


def assert_follows_the_rule(model, completions, context=20, keep=4):
    for completion in completions:
        tokens = completion.prompt_token_ids + completion.token_ids
        expected = sliding_logprobs(model, tokens, context, keep)
        ours = (completion.prompt_logprobs or [None])[1:] + completion.logprobs
        np.testing.assert_allclose(ours, expected[-len(ours) :], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("keep", "chunk"), [redundant(4, 32), (0, 32), (7, 5)])
def test_prompts_and_outputs_past_the_context_follow_the_rule(tiny, keep, chunk):
    llm = engine(tiny, **SLIDE, keep_tokens=keep, max_num_batched_tokens=chunk)
    completions = llm.generate(random_prompts(3, 300), greedy(45, prompt_logprobs=True))
    assert [(each.finish_reason, len(each.token_ids)) for each in completions] == [("length", 45)] * 2
    assert_follows_the_rule(tiny, completions, keep=keep)
    assert_idle(llm)


@pytest.mark.parametrize("name", ["gpt-oss", "gemma3"])
def test_a_models_own_window_layers_keep_their_rule(tmp_path, name):
    family, settings = WINDOW_FAMILIES[name]
    model = make_checkpoint(tmp_path, family, tokenizer=False, **settings)
    completions = engine(model, **SLIDE).generate(random_prompts(62, 62), greedy(1, prompt_logprobs=True))
    assert_follows_the_rule(model, completions)


def test_checkpoints_replay_and_preemption_change_nothing(tiny):
    llm, (long, own) = engine(tiny, **SLIDE, num_pages=11, decode_headroom=0), random_prompts(130, 9)
    completions = [llm.generate(prompt, greedy())[0] for prompt in (long, long, long[:90] + own)]
    assert [each.cached_tokens for each in completions] == [0, 128, 88 - (1 + 2 * 15)]
    completions += llm.generate(random_prompts(5, 6, seed=1), greedy(60))
    assert completions[-1].preemptions
    assert_follows_the_rule(tiny, completions)


def test_penalties_count_the_latest_context(tiny):
    llm, prompts = engine(tiny, **SLIDE), random_prompts(250)
    params = greedy(30, repetition_penalty=50.0, logit_bias=dict.fromkeys(range(21), 500.0))
    tokens = prompts[0] + llm.generate(prompts, params)[0].token_ids
    # Of the 21 favoured tokens, one is always outside the last 20, even once the history's ring has wrapped.
    assert all(tokens[at] < 21 and tokens[at] not in tokens[at - 20 : at] for at in range(250, 280))


@pytest.mark.redundant
def test_a_million_tokens_on_it_equals_the_contiguous_context(tmp_path):
    """One layer sees nothing but the kept and the latest tokens, so plain transformers can judge."""
    model = make_checkpoint(tmp_path, tokenizer=False, num_hidden_layers=1, num_attention_heads=2)
    llm = engine(model, **SLIDE, page_size=128, num_pages=40, max_num_batched_tokens=4096)
    (prompt,) = random_prompts(245 * 4096)
    far = llm.generate(prompt, greedy(1))[0]
    assert_same_answer(model, [dataclasses.replace(far, prompt_token_ids=prompt[:4] + prompt[-16:])])


def test_within_the_context_it_is_plain_attention(tiny):
    assert_same_answer(tiny, engine(tiny, **SLIDE).generate(random_prompts(9, 12), greedy()))
