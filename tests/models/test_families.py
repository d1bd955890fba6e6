"""Every decoder family gives transformers' answer, under every schedule.

CI runs one case of each family, and spreads those over the tests. The other cases are `redundant`.
"""

import jax
import numpy as np
import pytest
from flax import nnx

import mirjax
from mirjax.models import Settings, registry
from support.adapters import make_adapter
from support.engines import assert_idle, engine, greedy, random_prompts, run_by_hand, tokens_of
from support.exports import assert_loads_the_same, read_config
from support.families import DECODERS, make_family
from support.gradients import assert_as_in_transformers
from support.loras import assert_as_with_peft, peft_logprobs
from support.marks import redundant
from support.oracle import assert_same_answer, sixteen_bit_errors

PROMPTS = random_prompts(1, 9, 37, 22)


def in_ci(*names):
    """Parametrizes a test over every family, of which CI runs these."""
    assert DECODERS.keys() >= set(names)
    IN_CI.update(names)
    cases = [pytest.param(name, marks=() if name in names else pytest.mark.redundant) for name in DECODERS]
    return pytest.mark.parametrize("model", cases, indirect=True)


IN_CI = set()


@pytest.fixture
def model(request, tmp_path):
    return make_family(tmp_path / "model", request.param)


def test_every_family_of_text_decoder_is_in_the_suite_and_has_a_case_in_ci():
    covered = {f"{family}ForCausalLM" for family, _ in DECODERS.values()} | {"GPT2LMHeadModel"}
    assert {name for name in registry.FAMILIES if name.endswith(("ForCausalLM", "LMHeadModel"))} <= covered
    assert DECODERS.keys() == IN_CI


@in_ci("llama", "gpt-neox", "mixtral", "gpt-oss", "qwen3-next")
def test_cold_alone_and_in_a_mixed_batch(model):
    llm = engine(model, enable_prefix_caching=False)
    alone = [llm.generate(prompt, greedy(12))[0] for prompt in PROMPTS]
    together, plans = run_by_hand(llm, PROMPTS, greedy(12))
    assert any(len({span.state.decoding for span in plan.spans}) == 2 for plan in plans)
    assert_same_answer(model, alone + together)
    assert tokens_of(together) == tokens_of(alone)


@in_ci("qwen2", "gemma4", "ministral3", "ministral", "gemma3", "qwen3.5-moe")
def test_in_chunks_of_seven_with_layers_under_scan(model):
    completions, plans = run_by_hand(engine(model, max_num_batched_tokens=7, scan_layers=True), PROMPTS[::-1], greedy())
    assert max(span.length for plan in plans for span in plan.spans) == 7
    assert_same_answer(model, completions)


@in_ci("qwen3", "gemma2", "deepseek-v3")
def test_under_forced_preemption(model):
    only_windows = all(layer.window for layer in mirjax.models.model_config(Settings(read_config(model))).layers)
    llm = engine(model, num_pages=5 if only_windows else 20, decode_headroom=0, max_num_seqs=2, scan_layers=False)
    completions = llm.generate(PROMPTS, greedy(30))
    assert sum(completion.preemptions for completion in completions) == llm.stats().preemptions > 0
    assert_same_answer(model, completions)
    assert_idle(llm)


@in_ci("deepseek-v2")
def test_from_the_prefix_cache_and_from_the_host(model):
    llm, prompt = engine(model, host_pages=64), PROMPTS[2]
    completions = [llm.generate(prompt, greedy())[0], llm.generate([*prompt, 5, 6], greedy())[0]]
    llm.offload_cache()
    completions += llm.generate([*prompt, 7], greedy())
    assert [each.cache_source for each in completions[1:]] == ["device", "host"]
    assert min(each.cached_tokens for each in completions[1:]) >= 32
    assert_same_answer(model, completions)
    assert_idle(llm)


@pytest.mark.slow
@pytest.mark.usefixtures("on_cpus")
@in_ci("olmo2", "phi3")
def test_sharded(model):
    """Four devices hold copies of the K/V heads. The hybrid models have only two key heads, which have no copies."""
    shape = mirjax.models.empty_model(Settings(read_config(model)))
    sizes = {"tensor_parallel_size": max(shape.tensor_parallel_sizes())}
    sizes["expert_parallel_size"] = 2 if 2 in shape.expert_parallel_sizes() else 1
    assert sizes["tensor_parallel_size"] > 1
    with engine(model, max_num_seqs=2, **sizes) as llm:
        assert_same_answer(model, llm.generate(PROMPTS[1:3], greedy(6)))


@pytest.mark.slow
@in_ci("gpt2")
def test_with_an_adapter_beside_the_base_model_and_merged_into_it(model, tmp_path):
    make_adapter(adapter := tmp_path / "adapter", model, target_modules="all-linear")
    with engine(model, max_loras=1, max_lora_rank=4, max_num_seqs=2) as llm:
        llm.add_lora("a", adapter)
        adapted, plain = llm.generate([PROMPTS[2]] * 2, [greedy(4, lora="a"), greedy(4)])
        assert adapted.logprobs != pytest.approx(plain.logprobs, abs=1e-2)
        assert_as_with_peft(model, adapter, adapted)
        assert_same_answer(model, [plain])
        llm.update_weights(adapter)
        assert_as_with_peft(model, adapter, llm.generate(PROMPTS[2], greedy(4))[0])


@pytest.mark.slow
@in_ci("gemma4-unified", "olmo3", "smollm3", "mistral", "qwen3-moe", "qwen3.5")
def test_gradients(model):
    assert not assert_as_in_transformers(mirjax.load_model(model, progress=False), model)


@pytest.mark.slow
@in_ci("gemma4-moe")
def test_a_trained_adapter_gives_the_same_in_peft_and_merged(model, tmp_path):
    trained, generator = mirjax.load_model(model, lora=mirjax.LoRA(2), progress=False), np.random.default_rng(0)
    noisy = lambda each: each + generator.normal(0, 0.1, each.shape).astype(np.float32)  # noqa: E731
    nnx.update(trained, jax.tree.map(noisy, nnx.state(trained, nnx.Param)))
    logprobs = nnx.jit(lambda each: each.logprobs(PROMPTS[3])[1:])
    expected, _ = peft_logprobs(model, mirjax.save_lora(trained, tmp_path / "adapter"), PROMPTS[3])
    assert abs(expected - peft_logprobs(model, None, PROMPTS[3])[0]).max() > 1e-2
    for each in (trained, mirjax.load_model(model, weights=trained, progress=False)):
        np.testing.assert_allclose(logprobs(each), expected, atol=1e-4, rtol=0)


@in_ci("mixtral", "gpt-oss", "qwen3-next")
def test_transformers_loads_a_model_that_is_converted(model, tmp_path):
    loaded = mirjax.load_model(model, progress=False)
    mirjax.convert(model, tmp_path / "out", weights=loaded, format="safetensors", progress=False)
    assert_loads_the_same(tmp_path / "out", model)


@pytest.mark.slow
@pytest.mark.usual_code
@in_ci()
def test_a_deterministic_engine_has_the_bits_of_its_trainer_in_any_batch(model):
    with engine(model, deterministic=True) as llm:
        together = llm.generate(PROMPTS, greedy(6))
        llm.clear_cache()
        (alone,) = llm.generate(PROMPTS[2], greedy(6))
    assert_same_answer(model, together)
    assert alone.logprobs == together[2].logprobs
    trainer = mirjax.load_model(model, deterministic=True, config={"page_size": 4}, progress=False)
    logprobs = nnx.jit(lambda each: each.logprobs(alone.prompt_token_ids + alone.token_ids))(trainer)
    np.testing.assert_array_equal(logprobs[-6:], np.float32(alone.logprobs))


@pytest.mark.slow
@in_ci()
def test_with_drafts_from_the_prompt(model):
    """Among so few tokens, some drafts are right and some are wrong."""
    params = greedy(24, temperature=1, seed=0, logit_bias=dict.fromkeys((5, 6), 50))
    with engine(model, speculation="ngram", max_num_seqs=2) as llm:
        completions = llm.generate([[5, 6, 6, 5, 5] * 4, PROMPTS[1]], params)
        assert llm.stats().drafts > llm.stats().accepted_drafts
    assert_same_answer(model, completions, greedy=False)


@pytest.mark.slow
@in_ci()
def test_int8_is_close_to_floats(model):
    tokens = PROMPTS[2]
    models = (mirjax.load_model(model, quantization=kind, progress=False) for kind in (None, "int8"))
    exact, rounded = (np.asarray(nnx.jit(lambda each: each.logprobs(tokens))(each)) for each in models)
    assert 0 < np.median(abs(exact - rounded)) < 0.1
    with engine(model, quantization="int8") as llm:
        np.testing.assert_allclose(
            llm.score([tokens[:7]], [tokens[7:]])[0].token_logprobs, rounded[-30:], atol=1e-3, rtol=0
        )


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("qwen3", "bfloat16"),
        ("qwen3", "float16"),
        redundant("deepseek-v2", "bfloat16"),
        redundant("deepseek-v2", "float16"),
        *(redundant(name, "bfloat16") for name in ("gpt2", "gemma2", "gemma4")),
    ],
)
def test_sixteen_bits_are_as_close_to_float32_as_in_transformers(tmp_path, name, dtype):
    dense = {"first_k_dense_replace": 3} if name == "deepseek-v2" else {}  # Rounding would change a token's experts.
    model = make_family(tmp_path, name, dtype=dtype, **dense)
    completions = engine(model, dtype=dtype).generate(PROMPTS, greedy(return_logits=True))
    ours, theirs = sixteen_bit_errors(model, completions, dtype)
    assert 0 < ours <= 1.5 * theirs


@pytest.mark.slow
@in_ci()
def test_an_adapter_trains_and_is_served_in_bfloat16(model):
    trained = mirjax.load_model(model, dtype="bfloat16", lora=mirjax.LoRA(2), progress=False)
    gradients = nnx.jit(nnx.grad(lambda each: each.logprobs(PROMPTS[3]).sum()))(trained)
    assert 0 < sum(float(abs(gradient).sum()) for gradient in jax.tree.leaves(gradients)) < np.inf
    with engine(model, dtype="bfloat16", max_loras=1, max_lora_rank=2, max_num_seqs=1) as llm:
        llm.add_lora("a", trained)
        (completion,) = llm.generate(PROMPTS[3], greedy(3, lora="a"))
    assert completion.error is None and np.isfinite(completion.logprobs).all()
