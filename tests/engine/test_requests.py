"""Bad requests, seeds, limits and counters."""

import math
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mirjax
from mirjax import ErrorCode, SamplingParams
from support.checkpoints import make_checkpoint
from support.engines import assert_idle, engine, greedy, random_prompts, run_by_hand, tokens_of
from support.oracle import assert_same_answer, dense_logits


def test_a_prompt_that_can_never_run_fails_with_its_cause_and_the_rest_go_on(tiny, caplog):
    bad = [
        ("", greedy(), ErrorCode.INVALID_PROMPT, "empty"),
        ([], greedy(), ErrorCode.INVALID_PROMPT, "empty"),
        ("a\ud800", greedy(), ErrorCode.INVALID_PROMPT, "not valid Unicode"),
        ([1, 300], greedy(), ErrorCode.INVALID_PROMPT, "token id 300"),
        ([-1], greedy(), ErrorCode.INVALID_PROMPT, "token id -1"),
        ([2**70], greedy(), ErrorCode.INVALID_PROMPT, "outside the vocabulary"),
        ([1] * 256, greedy(), ErrorCode.TOO_LONG_FOR_MODEL, "256 tokens"),
        ([1] * 81, greedy(), ErrorCode.TOO_LARGE_FOR_POOL, "21 pages, but the pool has 20"),
        ([1], greedy(logit_bias={300: 1}), ErrorCode.INVALID_PARAMS, "logit_bias has the token id 300"),
        ([1], greedy(stop_token_ids=[2**40]), ErrorCode.INVALID_PARAMS, "stop_token_ids"),
        ([1], greedy(logit_bias=dict.fromkeys(range(300), -math.inf)), ErrorCode.INVALID_PARAMS, "ban every token"),
    ]
    llm = engine(tiny, num_pages=20)
    *failed, good = llm.generate([case[0] for case in bad] + ["fine"], [case[1] for case in bad] + [greedy()])
    for completion, (_, _, code, cause) in zip(failed, bad, strict=True):
        assert (completion.finish_reason, completion.error_code, completion.token_ids) == ("error", code, [])
        assert cause in completion.error and completion.error in caplog.text
    assert_same_answer(tiny, [good])
    assert_idle(llm)


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        (["a", "b"], [greedy()], "2 prompts but 1 params"),
        ("a", {"max_tokens": 3}, "params must be a SamplingParams"),
        (["a", None], greedy(), "a prompt is a string"),
        ([{"role": "user", "content": "a"}], greedy(), "messages go to chat"),
    ],
)
def test_a_call_of_the_wrong_form_raises_and_queues_nothing(llm, prompts, params, message):
    with pytest.raises(mirjax.InvalidArgumentError, match=message):
        llm.generate(prompts, params)
    assert not llm.state.requests


def test_output_that_reaches_the_context_ends_with_length(tiny, llm):
    completions = llm.generate(random_prompts(250, 255), greedy(None))
    assert [(len(each.token_ids), each.finish_reason) for each in completions] == [(6, "length"), (1, "length")]
    assert_same_answer(tiny, completions)


def test_a_seeded_request_gives_the_same_tokens_beside_unseeded_ones(tiny, llm):
    seeded = SamplingParams(max_tokens=20, seed=-7, top_p=0.9, ignore_eos=True)
    alone = llm.generate("a", seeded)
    together = llm.generate(["b" * 40, "a", "c"], [SamplingParams(max_tokens=9), seeded, SamplingParams(max_tokens=9)])
    assert together[1].token_ids == alone[0].token_ids
    assert_same_answer(tiny, together, greedy=False)


def test_samples_are_independent_and_the_engines_seed_repeats_them(tiny):
    def samples(seed):
        llm, fields = engine(tiny, seed=seed), {"max_tokens": 6, "ignore_eos": True}
        many = llm.generate("a", SamplingParams(**fields, n=64))
        assert [each.sample_index for each in many] == list(range(64))
        return {tuple(tokens) for tokens in tokens_of(many + llm.generate(["a"] * 64, SamplingParams(**fields)))}

    first = samples(1)
    assert len(first) == 128 and first == samples(1) and not first & samples(2)


@pytest.mark.parametrize("preemption", ["whole", "partial"])
def test_preemption_in_mid_decode_keeps_penalties_and_samples(tiny, llm, preemption):
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "penalty_window": 25, "ignore_eos": True}
    prompts = random_prompts(10, 13, 6, 9)
    params = [SamplingParams(max_tokens=40, seed=row, temperature=row % 2, **penalties) for row in range(4)]
    cold = [llm.generate(prompt, own)[0] for prompt, own in zip(prompts, params, strict=True)]
    squeezed = engine(tiny, num_pages=20, decode_headroom=0, preemption=preemption).generate(prompts, params)
    assert sum(each.preemptions for each in squeezed) >= 3
    assert tokens_of(squeezed) == tokens_of(cold)
    assert [each.prompt_token_ids for each in squeezed] == prompts


def test_the_repetition_penalty_follows_transformers_through_a_whole_output(tiny, llm):
    (prompt,) = random_prompts(30)
    (completion,) = llm.generate(prompt, greedy(40, repetition_penalty=1.8))
    assert completion.token_ids != llm.generate(prompt, greedy(40))[0].token_ids
    for index, logits in enumerate(dense_logits(tiny, completion)):
        seen = list({*prompt, *completion.token_ids[:index]})
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / 1.8, logits[seen] * 1.8)
        assert logits.argmax() == completion.token_ids[index]


def test_logits_come_on_request(tiny, llm):
    asked, other = llm.generate(random_prompts(40, 3), [greedy(6, return_logits=True), greedy(12)])
    np.testing.assert_allclose(asked.logits, dense_logits(tiny, asked), atol=1e-4, rtol=0)
    assert other.logits is None


def test_one_step_decodes_several_tokens(llm):
    (completion,), plans = run_by_hand(llm, [[1, 2]], greedy(10))
    assert [plan.spans[0].samples for plan in plans] == [1, 4, 4, 1]
    assert len(completion.token_ids) == 10 and not llm.step().has_work


def test_nan_fails_its_request_is_not_cached_and_harms_no_other(tiny, tmp_path):
    folder, poison = shutil.copytree(tiny, tmp_path / "model"), 299
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][[0, poison]] = np.nan  # Token 0 pads every batch.
    save_file(tensors, folder / "model.safetensors")
    llm, good = engine(folder, num_pages=20), [[token or 1 for token in p] for p in random_prompts(9, 50, 33)]
    safe = greedy(logit_bias={0: -math.inf, poison: -math.inf})

    in_prompt, in_output = llm.generate([[5, poison] * 20, [7] * 9], [safe, greedy(logit_bias={poison: 99})])
    assert (in_prompt.token_ids, in_output.token_ids) == ([], [poison])
    assert all(
        each.error_code == ErrorCode.NOT_FINITE and "not finite" in each.error for each in (in_prompt, in_output)
    )
    assert llm.stats().pages_cached == 0
    *others, again = llm.generate([*good, [5, poison]], safe)
    assert again.error_code == ErrorCode.NOT_FINITE
    assert_same_answer(tiny, others, greedy=False)


def test_an_earlier_state_is_unchanged_by_later_steps(llm):
    handles, seen = [llm.submit(prompt, greedy(12)) for prompt in random_prompts(40, 5, 17, 9, 30)], []
    while llm.state.requests:
        seen.append((llm.state, [np.array(leaf) for leaf in jax.tree.leaves(llm.state)]))
        llm.step()
    assert len(seen) > 5 and all(handle.done() for handle in handles)
    for state, copies in seen:
        leaves = jax.tree.leaves(state)
        assert all(np.array_equal(leaf, copy) for leaf, copy in zip(leaves, copies, strict=True))
        assert not any(leaf.flags.writeable for leaf in leaves if isinstance(leaf, np.ndarray))


def test_statistics_follow_the_work(llm):
    handles = [llm.submit(prompt, greedy(3)) for prompt in random_prompts(4, 60, 4)]
    llm.step()
    stats = llm.stats()
    assert (stats.steps, stats.running, stats.waiting, stats["computed_tokens"]) == (1, 2, 1, 32)
    assert stats.pages_in_use + stats.pages_free == 128 and stats.last_step_s > 0
    first, _, last = (handle.result() for handle in handles)
    assert (first.shared_steps, first.shared_tokens) == (3, 6)
    assert 0 <= first.timings.queue_s < last.timings.queue_s < last.timings.first_token_s < last.timings.total_s
    assert dict(llm.stats()).items() >= {"completed": 3, "generated_tokens": 9, "prompt_tokens": 68}.items()


def test_a_cpu_with_no_compiler_runs_on_xla(tmp_path, on_cpus, without_cpp):
    model = make_checkpoint(tmp_path, tokenizer=False, tie_word_embeddings=True)
    llm = engine(model, max_num_seqs=1)
    assert (llm.config.attention, llm.config.scan_layers) == ("xla", False)
    assert_same_answer(model, llm.generate(random_prompts(20), greedy()))
    with pytest.raises(mirjax.InvalidArgumentError, match="native cannot run here: MIRJAX_NATIVE is 0"):
        engine(model, attention="native")
