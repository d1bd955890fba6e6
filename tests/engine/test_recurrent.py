"""Each hybrid family gives transformers' answer on every path. A page is 4 tokens."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mirjax
from support.checkpoints import HYBRID_FAMILIES, make_checkpoint
from support.encoder_checkpoints import encoder_hidden
from support.engines import assert_idle, engine, greedy, random_prompts, run_by_hand
from support.marks import grouped
from support.oracle import assert_same_answer, sequence_logprobs, sixteen_bit_errors

pytestmark = pytest.mark.slow
# One set of shapes for every test, so that a family compiles few steps.
SIZES = {"num_pages": 36, "state_slots": 12, "max_num_seqs": 2, "decode_headroom": 0, "admission_reserve": 0}


def checkpoint_of(name, folder, **options):
    family, settings = HYBRID_FAMILIES[name]
    return make_checkpoint(folder, family, tokenizer=False, **settings, **options)


# Dense Qwen3.5 takes the same paths in `test_images.py`.
@pytest.fixture(scope="module", params=grouped(["qwen3-next", "qwen3.5-moe"], full_suite="qwen3.5-moe"))
def model(request, tmp_path_factory):
    return checkpoint_of(request.param, tmp_path_factory.mktemp("model"))


def test_steps_are_planned_ahead_past_checkpoints_and_no_decode_sits_one_out(model):
    in_turn, ahead = engines = [engine(model, **SIZES, overlap=overlap) for overlap in (False, True)]
    with ahead.record() as run:
        first = [llm.generate(random_prompts(5, 7), greedy(40)) for llm in engines][1]
    assert in_turn.stats().steps == ahead.stats().steps
    spans = [span for step in mirjax.replay(run) for span in step.plan.spans]
    assert sum(span.state.table.recurrence.copy is not None for span in spans) >= 4
    # The next turn starts from a checkpoint that was copied in that way.
    prompt = first[0].prompt_token_ids + first[0].token_ids
    (second,) = ahead.generate(prompt, greedy(3))
    assert second.cached_tokens == (len(prompt) - 1) // ahead.config.page_size * ahead.config.page_size
    assert_same_answer(model, [*first, second])


def test_cold_chunked_and_batched(model):
    llm = engine(model, **SIZES)
    alone = [llm.generate(prompt, greedy(6))[0] for prompt in random_prompts(1, 2, 16)]
    together, plans = run_by_hand(llm, random_prompts(5, 75, 11, seed=1), greedy(14))
    assert any(span.length > 16 and not span.samples for plan in plans for span in plan.spans)
    assert any(len({span.state.decoding for span in plan.spans}) == 2 for plan in plans)
    assert not llm.stats().cached_tokens
    assert_same_answer(model, alone + together)
    assert_idle(llm)


@pytest.mark.parametrize("preemption", ["whole", "partial"])
def test_a_preempted_request_resumes_from_a_checkpoint(model, preemption):
    llm = engine(model, **SIZES, preemption=preemption)
    completions, plans = run_by_hand(llm, random_prompts(3, 4), greedy(76))
    starts = [span.start for plan in plans for span in plan.spans if span.state.history.preemptions]
    assert completions[1].preemptions == llm.stats().restored_checkpoints == 1 and starts[0] >= 56
    assert_same_answer(model, completions)
    assert_idle(llm)


def test_from_a_checkpoint_on_the_device_and_on_the_host(model):
    llm, (prompt,) = engine(model, **SIZES, host_pages=40), random_prompts(43)
    first = llm.generate(prompt, greedy(12))[0]
    again = llm.generate(prompt, greedy())[0]
    llm.offload_cache()
    onward = llm.generate(prompt + first.token_ids, greedy())[0]
    assert [(each.cached_tokens, each.cache_source) for each in (again, onward)] == [(40, "device"), (52, "host")]
    assert_same_answer(model, [first, again, onward])


def test_catching_up_leaves_the_pages_of_another_request_as_they_are(model):
    llm, (long, own, other) = engine(model, **SIZES), random_prompts(70, 9, 6)
    reader = llm.submit(long, greedy(24))
    while not llm.state.counters.generated_tokens:
        llm.step()
    table, pool = llm.state.requests[0].table, llm.config.pools[0]

    def full_pages():
        pages = np.array(llm._core.runner.allocate().pages[0])
        return pages.reshape(pool.layers, pool.pages, -1)[:, table.pages[: len(long) // 4]]

    before = full_pages()
    recomputed = llm.generate(long[:50] + own, greedy(2))[0]
    np.testing.assert_array_equal(full_pages(), before)
    assert before.any() and not reader.done() and recomputed.cached_tokens == 0
    restored = llm.generate(long[:49] + other, greedy())[0]
    assert restored.cached_tokens == 48
    assert_same_answer(model, [reader.result(), recomputed, restored])


def test_a_turn_computes_its_new_tokens_and_at_most_a_page_more_and_the_first_can_return(model):
    llm, turns, history = engine(model, **SIZES), [], []
    for said in random_prompts(*[13] * 5):
        computed = llm.stats().computed_tokens
        turns += llm.generate(mirjax.Prompt(token_ids=history + said, context_key="a"), greedy(6))
        assert llm.stats().computed_tokens - computed - 5 <= len(said) + 4
        history = turns[-1].prompt_token_ids + turns[-1].token_ids
    back = llm.generate(turns[0].prompt_token_ids + turns[0].token_ids + [1, 2], greedy())
    assert [each.cache_source for each in turns[1:]] == ["conversation"] * 4
    assert_same_answer(model, turns + back)


def test_scores_and_embeddings(model):
    llm, (context, *continuations) = engine(model, **SIZES), random_prompts(42, 5, 9)
    scores = llm.score(context, continuations)
    assert [each.cached_tokens for each in scores] == [0, 40]
    for tokens, score in zip(continuations, scores, strict=True):
        wanted = sequence_logprobs(model, context + tokens)[np.arange(len(tokens)) + 41, tokens]
        np.testing.assert_allclose(score.token_logprobs, wanted, atol=1e-4, rtol=0)
    np.testing.assert_allclose(llm.embed(context)[0], encoder_hidden(model, context)[-1], atol=1e-4, rtol=0)


def test_slots_that_are_asked_for_do_not_come_out_of_the_default_pool(tmp_path):
    model = checkpoint_of("qwen3.5", tmp_path)
    plain = engine(model, num_pages=None).config
    slots = 2**30 // plain.pools[1].page_bytes + 1
    assert engine(model, num_pages=None, state_slots=slots).config.num_pages == plain.num_pages


@pytest.mark.xdist_group("qwen3-next")
def test_a_state_of_nan_fails_its_request_alone_and_its_slot_serves_again(tmp_path):
    model = checkpoint_of("qwen3-next", tmp_path)
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][299] = np.nan
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    llm, (bad, good, later) = engine(model, **SIZES), random_prompts(40, 9, 9)
    params = greedy(logit_bias={299: -np.inf}, logprobs_mode="raw")
    failed, beside = llm.generate([[*bad, 299], good], params)
    assert failed.error_code == mirjax.ErrorCode.NOT_FINITE
    after = llm.generate([later, [*bad, 1]], params)
    assert after[1].cached_tokens == 0
    assert_same_answer(model, [beside, *after], greedy=False)


@pytest.mark.redundant
def test_bfloat16_is_as_close_to_float32_as_in_transformers(tmp_path):
    model = checkpoint_of("qwen3.5", tmp_path, dtype="bfloat16")
    llm = engine(model, **SIZES, dtype="bfloat16", scan_layers=True)
    ours, theirs = sixteen_bit_errors(
        model, llm.generate(random_prompts(9, 37), greedy(return_logits=True)), "bfloat16"
    )
    assert 0 < ours <= 1.5 * theirs


def test_a_hybrid_model_says_that_it_cannot_slide(tmp_path):
    with pytest.raises(mirjax.InvalidArgumentError, match="recurrent layers cannot slide"):
        engine(checkpoint_of("qwen3.5", tmp_path), context_overflow="slide")
