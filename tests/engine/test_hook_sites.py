"""Captures and patches equal transformers' forward hooks, in every family and under every schedule."""

import dataclasses

import jax
import numpy as np
import pytest

import mirjax
from mirjax import ErrorCode
from mirjax.engine import hooks
from mirjax.runtime import hook_inputs
from support.engines import assert_idle, engine, greedy, random_prompts, run_by_hand, tokens_of
from support.families import DECODERS, make_family
from support.hook_oracle import assert_as_hooked, assert_close, hooked_pass, patches_everywhere, ran
from support.marks import redundant
from support.oracle import assert_same_answer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("introspection")]
SIZES = {"num_pages": 20, "max_num_seqs": 2, "decode_headroom": 0, "admission_reserve": 0}
VECTOR = np.random.default_rng(0).normal(size=48)


def check_every_site(model, llm, length=37):
    """One request captures every site, and another in its batch also patches them all, in its prompt and its output."""
    prompt, other = random_prompts(length, 9)
    values, _ = hooked_pass(model, [*prompt, 1, 2, 3])
    patch = patches_everywhere(values, [length - 20, length - 1, length + 1, length - 6])
    capturing = greedy(6, capture=list(values))
    params = [capturing, dataclasses.replace(capturing, patch=patch), greedy(6)]
    clean, patched, plain = llm.generate([prompt, prompt, other], params)
    assert list(clean.activations) == list(values)
    assert_as_hooked(model, clean)
    assert_as_hooked(model, patched, patch)
    assert_same_answer(model, [plain])
    assert not np.allclose(clean.logprobs, patched.logprobs, atol=1e-2)
    assert_idle(llm)


@pytest.mark.parametrize("family", [name if name == "gpt-oss" else redundant(name) for name in DECODERS])
def test_every_site_is_transformers_value_and_every_patch_its_pass_in_chunks(tmp_path, family):
    model = make_family(tmp_path, family)
    check_every_site(model, engine(model, max_num_seqs=2, max_num_batched_tokens=16))


@pytest.mark.parametrize(
    ("family", "settings", "fields"),
    [
        redundant("llama", {"intermediate_size": 75}, {"tensor_parallel_size": 2, "data_parallel_size": 2}),
        redundant("gpt-oss", {}, {"tensor_parallel_size": 2, "scan_layers": False}),
        redundant("deepseek-v3", {}, {"tensor_parallel_size": 2}),
        redundant("qwen3-next", {}, {"tensor_parallel_size": 2}),
        redundant("gemma4", {}, {"tensor_parallel_size": 2}),
        redundant("llama", {}, {"speculation": "ngram", "scan_layers": False, "attention": "xla"}),
    ],
    ids=str,
)
def test_every_site_when_sharded_unrolled_or_drafted(tmp_path, on_cpus, family, settings, fields):
    model = make_family(tmp_path, family, **settings)
    check_every_site(model, engine(model, max_num_seqs=2, **fields))


def test_heads_and_a_padded_mlp_are_whole_across_devices(tmp_path, on_cpus):
    model, (prompt,) = make_family(tmp_path, "llama", intermediate_size=75), random_prompts(11)
    sites = ["layers.0.mlp_act", "layers.1.head_out"]
    patch = {sites[0]: {4: np.linspace(-1, 1, 75)}, sites[1]: {(7, 3): np.ones(20)}}
    llm = engine(model, max_num_seqs=1, tensor_parallel_size=2)
    assert_as_hooked(model, llm.generate(prompt, greedy(1, capture=sites, patch=patch))[0], patch)


@pytest.mark.redundant
def test_a_batch_that_is_preempted_on_a_warm_cache(tiny):
    llm, prompts = engine(tiny, **SIZES), random_prompts(5, 41)
    llm.generate(prompts[1], greedy(1))
    values, _ = hooked_pass(tiny, [*prompts[1], 1, 2, 3])
    patch = patches_everywhere(values, [30, 40, 42])
    params = [greedy(30, capture="layers.0.attn_pattern"), greedy(30, capture=list(values), patch=patch)]
    first, second = llm.generate(prompts, params)
    assert second.preemptions
    assert_as_hooked(tiny, first)
    assert_as_hooked(tiny, second, patch)
    assert_idle(llm)


def test_a_sweep_shares_the_prefix_before_each_patch_and_no_other_request_sees_a_patched_page(tiny):
    llm, (prompt,) = engine(tiny, **SIZES), random_prompts(18)
    (clean,) = llm.generate(prompt, greedy(3))
    patches = [{"layers.1.resid_pre": {position: VECTOR}} for position in (0, 5, 8, 17, 18)]
    patched = llm.generate([prompt] * 5, [greedy(3, patch=patch) for patch in patches])
    assert [completion.cached_tokens for completion in patched] == [0, 5, 8, 17, 17]
    for completion, patch in zip(patched, patches, strict=True):
        assert_as_hooked(tiny, completion, patch)
        assert completion.logprobs != clean.logprobs

    # The same patch finds its own pages, and another value or site does not.
    others = [patches[2], {"layers.1.resid_pre": {8: -VECTOR}}, {"layers.0.mlp_out": {-10: VECTOR}}]
    again = llm.generate([prompt] * 3, [greedy(3, patch=patch) for patch in others])
    assert [completion.cached_tokens for completion in again] == [17, 8, 8]

    llm.clear_cache()
    (first,) = llm.generate(prompt, greedy(3, patch=patches[1]))
    (unpatched,) = llm.generate(prompt + first.token_ids, greedy(3))
    assert unpatched.cached_tokens == 5
    assert_same_answer(tiny, [unpatched])


def test_a_patch_holds_through_preemption(tiny):
    llm, patch = engine(tiny, **SIZES), {"layers.1.attn_out": {20: VECTOR, 45: -VECTOR}}
    _, second = llm.generate(random_prompts(5, 41), [greedy(30), greedy(30, patch=patch)])
    assert second.preemptions
    assert_as_hooked(tiny, second, patch)
    assert_idle(llm)


def test_chosen_positions_come_in_the_order_given_and_the_cache_serves_those_before(tiny):
    llm, (prompt,), site = engine(tiny, **SIZES), random_prompts(18), "layers.1.resid_post"
    llm.generate(prompt, greedy(1))
    chosen = [[-1], [19, 12], "output"]
    completions = llm.generate([prompt] * 3, [greedy(4, capture=site, capture_positions=at) for at in chosen])
    assert [completion.cached_tokens for completion in completions] == [17, 12, 17]
    values, _ = hooked_pass(tiny, ran(completions[0]))
    for completion, rows in zip(completions, ([17], [19, 12], [17, 18, 19, 20]), strict=True):
        assert_close(completion.activations[site], values[site][rows])

    # Its decodes capture nothing, so they are ordinary ones.
    _, plans = run_by_hand(llm, [prompt], greedy(capture=site, capture_positions=-1))
    assert plans[1].trips == 4


@pytest.mark.redundant
def test_a_capture_is_a_patch_for_another_prompt(tiny):
    llm, (clean, corrupt) = engine(tiny, **SIZES), random_prompts(9, 9)
    (source,) = llm.generate(clean, greedy(1, capture=["layers.*.resid_pre", "layers.-1.attn_pattern"]))
    assert list(source.activations) == ["layers.0.resid_pre", "layers.1.resid_pre", "layers.-1.attn_pattern"]
    (patched,) = llm.generate(corrupt, greedy(1, patch=source.activations))
    assert tokens_of([patched]) == tokens_of([source])
    assert patched.logprobs == pytest.approx(source.logprobs, abs=1e-5)


@pytest.mark.redundant
@pytest.mark.parametrize(
    "fields",
    [{"context_overflow": "slide", "max_model_len": 16}, {"kv_cache_dtype": "int8"}, {"dtype": "bfloat16"}],
    ids=str,
)
def test_a_pattern_is_what_the_kernel_used_in_a_cache_that_transformers_lacks(tiny, fields):
    """With a pattern of zeros, a head's output is the kernel's less the pattern's own sum of V."""
    llm, (prompt,) = engine(tiny, **fields), random_prompts(37)
    sites = ["layers.1.attn_pattern", "layers.1.head_out"]
    zeros = {sites[0]: dict.fromkeys(range(38), 0)}
    plain, ablated = llm.generate([prompt] * 2, [greedy(2, capture=sites), greedy(2, capture=sites, patch=zeros)])
    np.testing.assert_allclose(plain.activations[sites[0]].sum(-1), 1, atol=1e-5)
    rest = np.abs(ablated.activations[sites[1]]).max() / np.abs(plain.activations[sites[1]]).max()
    assert rest < (2**-7 if "dtype" in fields else 1e-5)


@pytest.mark.redundant
def test_a_warm_up_compiles_a_sweeps_programs_under_any_settings_of_the_caller(tiny):
    def params(layer, position):
        site = f"layers.{layer}.attn_out"
        return greedy(3, patch={site: {position: VECTOR}}, capture=site, capture_positions=-2)

    llm = engine(tiny, max_num_seqs=1)
    with jax.numpy_rank_promotion("raise"):
        llm.warmup(params(0, 5))
    before = llm.stats().compilations
    assert llm.generate(random_prompts(12), params(1, 9))[0].error is None
    assert llm.stats().compilations == before


@pytest.mark.redundant
def test_a_large_capture_keeps_only_its_own_tokens_of_a_step(tiny, monkeypatch):
    monkeypatch.setattr(hook_inputs, "_SMALL_BYTES", 0)
    llm = engine(tiny)
    _, short = llm.generate(random_prompts(25, 3), [greedy(1), greedy(1, capture="layers.*.mlp_act")])
    assert [name.hooks.picked for name in llm._core.runner.programs._compiled if getattr(name, "hooks", None)] == [4]
    assert_as_hooked(tiny, short)


def test_a_request_that_asks_for_what_the_model_lacks_fails_alone(tiny, llm):
    known = "N from 0 to 1, and then one of resid_pre, attn_pattern, head_out, attn_out, mlp_act, mlp_out, resid_post"
    site = "layers.0.head_out"
    wrong = {
        known: {"capture": "blocks.0.hook_z"},
        "no site 'layers.2.mlp_out'": {"capture": "layers.2.mlp_out"},
        "no site 'layers.0.routed_experts'": {"patch": {"layers.0.routed_experts": {0: 1}}},
        "position 12, but the model runs only this request's positions 0 to 11": {"patch": {site: {12: 0}}},
        "capture_positions has the position -6": {"capture": site, "capture_positions": [-6]},
        "has the shape (48,); give one number, or the shape (4, 12)": {"patch": {site: {1: VECTOR}}},
        "head or channel 4; use 0 to 3": {"patch": {site: {(1, 4): 0}}},
        "with an axis for the positions": {"patch": {site: VECTOR}},
        "where the engine has no hook": {"hook_args": {site: {"scale": 2}}},
    }
    *refused, good = llm.generate(
        random_prompts(*[5] * 10), [*(greedy(**fields) for fields in wrong.values()), greedy()]
    )
    for message, completion in zip(wrong, refused, strict=True):
        assert message in completion.error and completion.error_code == ErrorCode.INVALID_PARAMS
    assert_same_answer(tiny, [good])
    for fields in (
        {"capture": [3]},
        {"capture_positions": "last"},
        {"patch": {site: {0: [np.nan]}}},
        {"patch": {site: {0.5: 1}}},
        {"patch": {site: {0: "text"}}},
        {"patch": [site]},
        {"hook_args": {site: 2}},
    ):
        with pytest.raises(mirjax.InvalidArgumentError, match=next(iter(fields))):
            greedy(**fields)


def test_a_site_that_only_some_layers_have_is_listed_with_them(tmp_path):
    (completion,) = engine(make_family(tmp_path, "deepseek-v2")).generate([1], greedy(capture="layers.1.mlp_act"))
    assert "mlp_act (layers 0), mlp_out" in completion.error


def test_a_capture_that_cannot_fit_is_refused_with_its_size(tiny, monkeypatch):
    llm = engine(tiny, context_overflow="slide", max_model_len=64)
    (completion,) = llm.generate([1] * 9, greedy(2**17 - 8, capture="layers.*.attn_pattern"))
    assert "131072 positions would take 512.0 GiB" in completion.error

    zeros = {"layers.*.attn_pattern": dict.fromkeys(range(0, 2**20, 2**8), 0)}
    assert "the patches would take 128.0 GiB" in llm.generate([1] * 9, greedy(2**20, patch=zeros))[0].error

    monkeypatch.setattr(hooks.Placement, "jax_bytes", lambda self: 0)
    (completion,) = engine(tiny).generate([1] * 9, greedy(capture="layers.0.mlp_act"))
    assert "a step of 32 tokens would take" in completion.error and "max_num_batched_tokens" in completion.error
