"""Each family with window layers gives transformers' answer on every path. The window is 8, and a page is 4."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mirjax
from mirjax.types.errors import ErrorCode
from support.checkpoints import WINDOW_FAMILIES, make_checkpoint, make_mxfp4_checkpoints
from support.engines import assert_idle, engine, greedy, random_prompts, run_by_hand
from support.marks import grouped
from support.oracle import assert_same_answer

pytestmark = pytest.mark.slow
# One set of shapes for every test, so that a family compiles few steps.
SIZES = {"num_pages": 36, "max_num_seqs": 2, "decode_headroom": 0, "admission_reserve": 0}


def checkpoint_of(name, folder):
    family, settings = WINDOW_FAMILIES[name]
    if name == "gemma3":
        # A replay's error must also pass through a full layer to a later window.
        settings = settings | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
    return make_checkpoint(folder, family, tokenizer=False, **settings)


# gpt-oss has experts beside its windows too.
@pytest.fixture(scope="module", params=grouped(WINDOW_FAMILIES, full_suite="qwen3-moe"))
def model(request, tmp_path_factory):
    return checkpoint_of(request.param, tmp_path_factory.mktemp("model"))


def methods(llm):
    return llm.stats().restored_checkpoints, llm.stats().replays


def test_cold_around_the_window_in_chunks_longer_than_it_and_batched(model):
    llm = engine(model, **SIZES)
    alone = [llm.generate(prompt, greedy(3))[0] for prompt in random_prompts(7, 8, 9, 16)]
    together, plans = run_by_hand(llm, random_prompts(5, 75, 11, seed=1), greedy(14))
    assert any(span.length > 16 and not span.samples for plan in plans for span in plan.spans)
    assert any(len({span.state.decoding for span in plan.spans}) == 2 for plan in plans)
    assert not llm.stats().cached_tokens
    assert_same_answer(model, alone + together)
    assert_idle(llm)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("preemption", ["whole", "partial"])
def test_preempted(model, preemption, overlap):
    llm = engine(model, **SIZES, preemption=preemption, overlap=overlap)
    if len(llm.config.pools) == 1:
        # Windows alone never outgrow this pool.
        llm = engine(model, **SIZES | {"num_pages": 5}, preemption=preemption, overlap=overlap)
    completions = llm.generate(random_prompts(3, 4), greedy(85))
    # In so small a pool, a step that is planned ahead may take the pages of the victim's checkpoint.
    assert completions[1].preemptions and (any(methods(llm)) or overlap)
    assert_same_answer(model, completions)
    assert_idle(llm)


def test_from_a_checkpoint_on_the_device_and_on_the_host(model):
    llm, (prompt,) = engine(model, **SIZES, host_pages=40), random_prompts(43)
    first = llm.generate(prompt, greedy(12))[0]
    again = llm.generate(prompt, greedy())[0]
    llm.offload_cache()
    onward = llm.generate(prompt + first.token_ids, greedy())[0]
    assert [(each.cached_tokens, each.cache_source) for each in (again, onward)] == [(40, "device"), (52, "host")]
    assert methods(llm) == (2, 0)
    assert_same_answer(model, [first, again, onward])


def test_by_replay_over_pages_that_another_request_is_reading(model):
    llm, (long, own, other) = engine(model, **SIZES), random_prompts(90, 9, 6)
    reader = llm.submit(long, greedy(24))
    while not llm.state.counters.generated_tokens:
        llm.step()
    table, pool = llm.state.requests[0].table, llm.config.pools[0]

    def full_pages():
        pages = np.array(llm._core.runner.allocate().pages[0])
        return pages.reshape(pool.layers, pool.pages, -1)[:, table.pages[: len(long) // 4]]

    before = full_pages()
    assert before.any() == (pool.window is None)
    replayed = llm.generate(long[:62] + own, greedy(2))[0]
    np.testing.assert_array_equal(full_pages(), before)
    window_layers = sum(each.layers for each in llm.config.pools if each.window)
    assert not reader.done() and methods(llm) == (0, 1) and replayed.cached_tokens == 60 - (1 + 7 * window_layers)

    restored = llm.generate(long[:60] + other, greedy())[0]
    assert restored.cached_tokens == 60 and methods(llm) == (1, 1)
    assert_same_answer(model, [reader.result(), replayed, restored])


def test_five_turns_and_then_back_to_the_first(model):
    llm, turns, history = engine(model, **SIZES), [], []
    for said in random_prompts(*[13] * 5):
        turns += llm.generate(mirjax.Prompt(token_ids=history + said, context_key="a"), greedy(5))
        history = turns[-1].prompt_token_ids + turns[-1].token_ids
    back = llm.generate(turns[0].prompt_token_ids + turns[0].token_ids + [1, 2], greedy())
    assert [each.cache_source for each in turns[1:]] == ["conversation"] * 4 and back[0].cached_tokens == 16
    assert_same_answer(model, turns + back)


def test_mxfp4_gives_the_answer_of_its_dequantised_twin(tmp_path):
    packed, plain = make_mxfp4_checkpoints(tmp_path, tokenizer=False)
    assert_same_answer(plain, engine(packed, **SIZES).generate(random_prompts(20, 9), greedy(1)))


def test_a_nan_that_no_window_carries_to_the_end_still_fails_its_request(tmp_path):
    model = checkpoint_of("mistral", tmp_path)
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][299] = np.nan
    save_file(tensors, model / "model.safetensors")
    llm, (prompt,) = engine(model, **SIZES | {"max_num_batched_tokens": 256, "num_pages": 80}), random_prompts(200)
    assert llm.generate([299, *prompt], greedy(1))[0].error_code == ErrorCode.NOT_FINITE
    assert not llm.stats().pages_cached
