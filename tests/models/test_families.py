"""Every family gives transformers' answer, under every schedule."""

import pytest

from support.checkpoints import edit_json, make_checkpoint
from support.engines import assert_idle, engine, greedy, random_prompts, run_by_hand, tokens_of
from support.oracle import assert_same_answer, sixteen_bit_errors

FAMILIES = {
    "llama": ("Llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
    "qwen2": ("Qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3", {"head_dim": 32, "num_key_value_heads": 1, "attention_bias": True}),
}
PROMPTS = random_prompts(1, 9, 37, 22)


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    family, settings = FAMILIES[request.param]
    return make_checkpoint(tmp_path_factory.mktemp(request.param), family, tokenizer=False, **settings)


def test_alone_and_in_a_mixed_batch(model):
    llm = engine(model, enable_prefix_caching=False)
    alone = [llm.generate(prompt, greedy(12))[0] for prompt in PROMPTS]
    together, plans = run_by_hand(llm, PROMPTS, greedy(12))
    assert any(len({span.state.decoding for span in plan.spans}) == 2 for plan in plans)
    assert_same_answer(model, alone + together)
    assert tokens_of(together) == tokens_of(alone)


def test_in_chunks_of_seven_with_layers_under_scan(model):
    completions, plans = run_by_hand(engine(model, max_num_batched_tokens=7, scan_layers=True), PROMPTS[::-1], greedy())
    assert max(span.length for plan in plans for span in plan.spans) == 7
    assert_same_answer(model, completions)


def test_under_forced_preemption(model):
    llm = engine(model, num_pages=20, decode_headroom=0, max_num_seqs=2)
    completions = llm.generate(PROMPTS, greedy(30))
    assert sum(completion.preemptions for completion in completions) == llm.stats().preemptions > 0
    assert_same_answer(model, completions)
    assert_idle(llm)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_are_as_close_to_float32_as_in_transformers(tmp_path, dtype):
    model = make_checkpoint(tmp_path, "Qwen3", head_dim=16, dtype=dtype, tokenizer=False)
    completions = engine(model, dtype=dtype).generate(PROMPTS, greedy(return_logits=True))
    ours, theirs = sixteen_bit_errors(model, completions, dtype)
    assert 0 < ours <= 1.5 * theirs


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ROPES = {
    "theta": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "old theta": {"rope_theta": 50.0, "rope_scaling": None},
    "old linear": {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama3": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    "old llama3": {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "yarn": {"rope_parameters": {"rope_theta": 500.0, **YARN}},
    "yarn, not truncated": {"rope_theta": 500.0, "rope_scaling": {**YARN, "truncate": False, "beta_fast": 4.0}},
    "yarn, mscale": {"rope_parameters": {"rope_theta": 500.0, **YARN, "mscale": 2.0, "mscale_all_dim": 0.5}},
}


@pytest.mark.parametrize("rope", ROPES)
def test_rope_is_read_in_both_spellings(tmp_path, rope):
    model = make_checkpoint(tmp_path, tokenizer=False, num_hidden_layers=1)
    edit_json(model / "config.json", "rope_parameters", **ROPES[rope])
    assert_same_answer(model, engine(model).generate(random_prompts(30, 64, 94), greedy(1)))
