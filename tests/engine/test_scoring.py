"""`score`, `prompt_logprobs` and `top_logprobs` against a dense transformers pass."""

import itertools
import math
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

import mirjax
from mirjax.types.errors import ErrorCode
from support.checkpoints import START, make_checkpoint
from support.engines import engine, greedy, random_prompts
from support.oracle import processed_logprobs, sequence_logprobs


def assert_scores(model, context, score, temperature=1):
    rows = log_softmax(sequence_logprobs(model, context + score.token_ids)[len(context) - 1 : -1] / temperature, -1)
    wanted = rows[np.arange(len(rows)), score.token_ids]
    np.testing.assert_allclose(score.token_logprobs, wanted, atol=1e-4, rtol=0)
    assert score.total == pytest.approx(wanted.sum(), abs=1e-3)
    assert score.is_greedy == (rows.argmax(-1).tolist() == score.token_ids)


def assert_top(found, row, count):
    best = [token for token in np.argsort(-row)[:count].tolist() if row[token] > -np.inf]
    assert list(found) == best
    np.testing.assert_allclose(list(found.values()), row[best], atol=1e-4, rtol=0)


def test_continuations_of_one_context_share_it_and_a_warm_cache_gives_the_same(tiny, llm):
    (context,) = random_prompts(61)
    likeliest = llm.generate(context, greedy(5))[0].token_ids
    llm.clear_cache()
    continuations, before = [*random_prompts(1, 70, 6, seed=1), likeliest], llm.stats()
    cold = llm.score(context, continuations)
    assert llm.stats().computed_tokens - before.computed_tokens == 60 + sum(map(len, continuations))
    warm = llm.score([context] * 4, continuations, temperature=0.5)
    assert [each.cached_tokens for each in cold + warm] == [0] + [60] * 7
    assert [each.is_greedy for each in cold] == [False, False, False, True]
    assert llm.stats().generated_tokens == before.generated_tokens
    for continuation, one, other in zip(continuations, cold, warm, strict=True):
        assert one.token_ids == continuation
        assert_scores(tiny, context, one)
        assert_scores(tiny, context, other, 0.5)


def test_text_gets_one_start_token_which_also_stands_for_an_empty_context(tiny, llm):
    def bare(text):
        return llm.tokenizer.encode(text, add_special_tokens=False)

    for context, score in zip(["ab", "", "ab"], llm.score(["ab", "", "<s>ab"], "cd"), strict=True):
        assert score.token_ids == bare("cd")
        assert_scores(tiny, [START, *bare(context)], score)
    assert llm.score("ab", "") == [mirjax.Score(0.0, [], True, cached_tokens=2)]


def test_a_bad_pair_fails_alone_and_a_bad_call_raises(tiny, llm):
    outside, long, whole = llm.score([[1], [1] * 250, [1] * 250], [[999], [2] * 8, [2] * 7])
    assert (outside.error_code, long.error_code) == (ErrorCode.INVALID_PROMPT, ErrorCode.TOO_LONG_FOR_MODEL)
    assert math.isnan(outside.total)
    assert_scores(tiny, [1] * 250, whole)
    with pytest.raises(mirjax.InvalidArgumentError, match="2 contexts but 3 continuations"):
        llm.score(["a", "b"], ["a", "b", "c"])
    with pytest.raises(mirjax.InvalidArgumentError, match="temperature"):
        llm.score("a", "b", temperature=0)


def test_top_logprobs_of_the_prompt_and_the_output_in_both_modes(tiny, llm):
    (prompt,) = random_prompts(37)
    shaped = {"max_tokens": 6, "ignore_eos": True, "temperature": 0.7, "top_k": 4, "repetition_penalty": 1.3}
    params = [
        greedy(6, top_logprobs=20, prompt_logprobs=True),
        mirjax.SamplingParams(**shaped, top_logprobs=6, logprobs_mode="processed", seed=0),
        greedy(6, top_logprobs=3, logprobs_mode="processed"),
        greedy(6),
    ]
    raw, processed, certain, plain = llm.generate([prompt] * 4, params)
    rows = sequence_logprobs(tiny, prompt + raw.token_ids)[:-1]
    assert raw.prompt_top_logprobs[0] is None and plain.top_logprobs is None is processed.prompt_top_logprobs
    for found, row in zip(raw.prompt_top_logprobs[1:] + raw.top_logprobs, rows, strict=True):
        assert_top(found, row, 20)
    assert certain.top_logprobs == [{token: 0.0} for token in certain.token_ids]
    logits = llm.generate([prompt], mirjax.SamplingParams(**shaped, seed=0, return_logits=True))[0].logits
    for index, found in enumerate(processed.top_logprobs):
        assert_top(found, processed_logprobs(params[1], logits[index], prompt, processed.token_ids[:index], []), 6)
    assert len(processed.top_logprobs) == 6


def test_a_head_that_gives_nan_fails_with_that_cause_and_a_tiny_temperature_does_not(tiny, llm, tmp_path):
    assert not math.isnan(llm.score([1, 2], [3], temperature=1e-50)[0].total)
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"][7] = np.nan
    save_file(tensors, tmp_path / "model.safetensors")
    assert engine(tmp_path).score([1, 2], [3, 4])[0].error_code == ErrorCode.NOT_FINITE


def test_a_failed_step_in_the_middle_changes_no_score_and_no_embedding(tiny, llm):
    (prompt,), run, calls = random_prompts(100), llm._core.runner.start, itertools.count()
    vector = llm.embed(prompt, pooling="mean")

    def failing(plan, guides):
        if next(calls) in (2, 9):
            raise RuntimeError("lost")
        return run(plan, guides)

    llm._core.runner.start = failing
    assert_scores(tiny, prompt[:9], llm.score(prompt[:9], prompt[9:])[0])
    np.testing.assert_allclose(llm.embed(prompt, pooling="mean"), vector, atol=1e-5)
    assert llm.stats().failed_steps == 2


def test_no_program_holds_a_prompts_logits(tmp_path):
    model = make_checkpoint(tmp_path, tokenizer=False, vocab_size=20000, max_position_embeddings=1024)
    llm, (prompt,) = engine(model, max_num_batched_tokens=1024, num_pages=256), random_prompts(1024)
    assert len(llm.score(prompt[:1], prompt[1:])[0].token_logprobs) == 1023 and llm.stats().steps == 1
    for program in llm._core.runner.programs._compiled.values():
        memory = program.memory_analysis()
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 4 * 1024 * 20000 / 4
