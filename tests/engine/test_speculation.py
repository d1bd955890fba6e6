"""Drafts change how many steps an answer takes, and never the answer."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mirjax
from mirjax import SamplingParams
from mirjax.cli.bench import measure
from mirjax.runtime.spec_decode import look_up
from mirjax.types.request import frozen_ints
from support.checkpoints import HYBRID_FAMILIES, WINDOW_FAMILIES, edit_json, make_checkpoint
from support.engines import assert_idle, engine, greedy, random_prompts, run_by_hand, tokens_of
from support.marks import grouped
from support.oracle import assert_same_answer

pytestmark = pytest.mark.slow
# The shapes of the families' own tests, whose programs these share.
SIZES = {"num_pages": 36, "state_slots": 12, "max_num_seqs": 2, "decode_headroom": 0, "admission_reserve": 0}
FAMILIES = {"full": ("Llama", {}), "mistral": WINDOW_FAMILIES["mistral"], "gpt-oss": WINDOW_FAMILIES["gpt-oss"]}
FAMILIES |= {"qwen3-next": HYBRID_FAMILIES["qwen3-next"]}
# Few tokens are likely, so that the text repeats itself in part and a lookup is right about as often as wrong.
NARROW = {"logit_bias": dict.fromkeys(range(3), 9.0), "ignore_eos": True}


def checkpoint_of(name, folder):
    family, settings = FAMILIES[name]
    return make_checkpoint(folder, family, tokenizer=False, **settings)


def near(model, folder, noise=0.03):
    """A draft model that mostly agrees with `model`."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tensors, generator = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    noisy = {
        name: (x + noise * x.std() * generator.standard_normal(x.shape)).astype(x.dtype) for name, x in tensors.items()
    }
    save_file(noisy, folder / "model.safetensors")
    return str(folder)


# gpt-oss has windows too.
@pytest.fixture(scope="module", params=grouped(FAMILIES, full_suite="mistral"))
def model(request, tmp_path_factory):
    return checkpoint_of(request.param, tmp_path_factory.mktemp("model"))


def assert_unchanged(model, llm, prompts, params):
    """Against the same engine with its drafts withheld, and then every log-probability against transformers."""
    completions = llm.generate(prompts, params)
    stats = llm.stats()
    assert 0 < stats.accepted_drafts < stats.drafts
    plain = engine(model, **SIZES).generate(prompts, params)
    assert tokens_of(completions) == tokens_of(plain)
    assert_same_answer(model, completions, greedy=False)
    # What rejected drafts wrote would show in a request that goes on from the cache.
    onward = llm.generate(completions[-1].prompt_token_ids + completions[-1].token_ids + [7], greedy(2))
    assert onward[0].cached_tokens > len(prompts[-1])
    assert_same_answer(model, onward)
    assert_idle(llm)


def test_lookup_leaves_greedy_and_seeded_output_as_it_is(model):
    seeded = SamplingParams(max_tokens=50, seed=1, temperature=0.5, top_p=0.9, frequency_penalty=0.01, **NARROW)
    llm = engine(model, **SIZES, speculation="ngram", draft_tokens=3)
    assert_unchanged(model, llm, random_prompts(5, 9), [greedy(50, **NARROW), seeded])


def test_a_draft_model_leaves_them_as_they_are_too(model, tmp_path):
    recurrent = "linear_attention" in (model / "config.json").read_text()
    draft = str(checkpoint_of("full", tmp_path)) if recurrent else near(model, tmp_path)
    narrow = NARROW if recurrent else {"ignore_eos": True}
    seeded = SamplingParams(max_tokens=30, seed=1, top_k=20, repetition_penalty=1.2, **narrow)
    llm = engine(model, **SIZES, speculation=draft)
    assert_unchanged(model, llm, random_prompts(37, 9), [greedy(30, **narrow), seeded])


@pytest.mark.xdist_group("full")
def test_a_model_that_drafts_for_itself_is_always_right_cached_offloaded_preempted_and_sampled(tmp_path):
    model = checkpoint_of("full", tmp_path)
    llm, prompts = engine(model, **SIZES, speculation=str(model), host_pages=40), random_prompts(41, 9)
    llm.warmup()
    prepared = llm.stats().compilations
    params = SamplingParams(max_tokens=70, seed=3, temperature=1.5, repetition_penalty=3.0, ignore_eos=True)
    llm.generate(prompts, params)
    llm.offload_cache()
    llm.generate([prompts[1] + [1], prompts[0][:38]], params)
    stats = llm.stats()
    assert stats.hits["host"] and stats.preemptions and stats.accepted_drafts == stats.drafts > 150
    assert stats.compilations == prepared


@pytest.mark.xdist_group("full")
def test_drafting_backs_off_when_drafts_are_wrong_and_a_stop_ends_a_run_of_right_ones(tmp_path):
    model = checkpoint_of("full", tmp_path / "model")
    llm = engine(model, **SIZES, speculation=near(model, tmp_path / "draft", noise=30))
    (completion,), plans = run_by_hand(llm, [[1, 2]], greedy(130))
    assert 3 <= sum(span.drafts > 0 for plan in plans for span in plan.spans) <= 8
    assert_same_answer(model, [completion])
    llm = engine(model, **SIZES, speculation=str(model))
    for place in (2, 3):
        (stopped,) = llm.generate([1, 2], greedy(20, stop_token_ids=[completion.token_ids[place]]))
        assert (stopped.token_ids, stopped.finish_reason) == (completion.token_ids[: place + 1], "stop")


@pytest.mark.xdist_group("full")
def test_a_wrong_draft_that_overflows_fails_nothing(tmp_path):
    clean = checkpoint_of("full", tmp_path / "clean")
    model = shutil.copytree(clean, tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][299] = np.nan
    save_file(tensors, model / "model.safetensors")
    llm = engine(model, **SIZES, speculation=str(clean))
    run = llm._core.runner.target.run
    llm._core.runner.target.run = lambda plan, guides, drafts: run(plan, guides, dict.fromkeys(drafts, (299,)))
    assert_same_answer(clean, llm.generate([1, 2], greedy(12)))
    assert llm.stats().drafts


@pytest.mark.xdist_group("full")
def test_bench_counts_only_the_tokens_that_came_and_the_simulator_refuses_drafts(tmp_path):
    llm = engine(checkpoint_of("full", tmp_path), **SIZES, speculation="ngram", draft_tokens=3)
    assert sum(step.tokens for step in measure(llm, random_prompts(8), 64).steps) == 8 + 63
    with pytest.raises(mirjax.InvalidArgumentError, match="leave speculation out"):
        mirjax.simulate("synthetic", speculation="ngram")


def test_a_draft_model_with_another_vocabulary_is_refused(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    text = (tmp_path / "tokenizer.json").read_text()
    (tmp_path / "tokenizer.json").write_text(text.replace('"w298"', '"other"'))
    with pytest.raises(mirjax.InvalidArgumentError, match="another vocabulary than"):
        engine(tiny, speculation=tmp_path)
    edit_json(tmp_path / "config.json", vocab_size=301)
    with pytest.raises(mirjax.InvalidArgumentError, match="another vocabulary, of 301 tokens against 300"):
        engine(tiny, speculation=tmp_path)


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 3, 4, 5, 6, 7, 1, 2], [3, 4, 5]),
        ([9, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 8, 9, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 3, 1, 2, 4, 0, 1, 2], [4, 0, 1]),
        ([5, 5, 5, 5], [5, 5, 5, 5]),
        ([1, 2, 3, -7, 1, 2], [3]),
    ],
)
def test_a_lookup_follows_the_longest_and_latest_match(tokens, drafts):
    assert look_up(frozen_ints(tokens), 4) == drafts
