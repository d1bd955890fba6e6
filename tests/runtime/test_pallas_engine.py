"""The whole engine on each kernel: on its device if that is here, and otherwise in its interpreter."""

import jax
import numpy as np
import pytest

import mirjax
from mirjax_kernels.quantized.selection import QUANTIZED_MATMUL
from support.checkpoints import HYBRID_FAMILIES, WINDOW_FAMILIES, make_checkpoint, make_mxfp4_checkpoints
from support.devices import needs_interpreter
from support.engines import engine, greedy, random_prompts
from support.families import make_family
from support.marks import redundant
from support.oracle import assert_same_answer, dense_logprobs, sixteen_bit_errors

pytestmark = pytest.mark.slow
# Every token takes every expert, since in 16 bits a near tie in the router would decide the error.
_GPT_OSS = {"head_dim": 64, "intermediate_size": 64, "num_local_experts": 2}
_MOE = {"moe_intermediate_size": 64, "num_experts": 2, "num_hidden_layers": 1}
_DELTA = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_DELTA |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_ONE_WIDE_HEAD = {"hidden_size": 64, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
_KINDS = {
    "qwen3-moe": (WINDOW_FAMILIES["qwen3-moe"], _MOE, "moe_backend"),
    "hybrid": (HYBRID_FAMILIES["qwen3.5"], _DELTA, "recurrent_backend"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), head_dim=64, tokenizer=False)


def assert_transformers_answer(model, completions, dtype):
    if dtype == "float32":
        assert_same_answer(model, completions)
    else:
        ours, theirs = sixteen_bit_errors(model, completions, dtype)
        assert 0 < ours <= 1.5 * theirs


def run(model, attention, params, **fields):
    """Chunks, mixed steps, a shared partial page and preemption."""
    sizes = {"page_size": 16, "num_pages": 4, "max_num_seqs": 2, "decode_headroom": 0, "scan_layers": True}
    llm = engine(model, attention=attention, interpret=needs_interpreter(attention), **sizes, **fields)
    short, long = random_prompts(12, 45)
    completions = llm.generate([short, long, long[:20]], params)
    stats = llm.stats()
    assert llm.config.attention == attention and not stats.failed_steps
    assert stats.preemptions and completions[2].cached_tokens and completions[0].shared_steps
    return completions


@pytest.mark.parametrize("attention", ["xla", "pallas_tpu"])
def test_float32_gives_the_same_answer(model, attention, without_cpp):
    assert_same_answer(model, run(model, attention, greedy(7)))


def test_the_tpu_kernel_runs_on_its_own_heads_under_shard_map(model, on_cpus):
    """The GPU interpreter takes one device's barriers for a leak of another's, so that kernel is only compiled so."""
    sizes = {"page_size": 16, "num_pages": 4, "max_num_seqs": 1, "scan_layers": True}
    llm = engine(model, attention="pallas_tpu", interpret=True, tensor_parallel_size=2, **sizes)
    assert_same_answer(model, llm.generate(random_prompts(20), greedy(1)))
    assert not llm.stats().failed_steps


@pytest.mark.redundant
def test_the_gpu_kernel_keeps_to_the_bound_of_sixteen_bits(model):
    completions = run(model, "pallas_gpu", greedy(7, return_logits=True), dtype="bfloat16")
    ours, theirs = sixteen_bit_errors(model, completions, "bfloat16")
    assert 0 < ours <= 1.5 * theirs


@pytest.mark.parametrize(("attention", "dtype"), [("pallas_tpu", "float32"), ("pallas_gpu", "float16")])
def test_sinks_windows_and_a_replay_run_on_each_kernel(tmp_path, attention, dtype):
    family, settings = WINDOW_FAMILIES["gpt-oss"]
    model = make_checkpoint(tmp_path, family, tokenizer=False, **settings | _GPT_OSS)
    sizes = {"page_size": 16, "num_pages": 8, "max_num_seqs": 2, "scan_layers": True, "dtype": dtype}
    llm, (long, own) = (
        engine(model, attention=attention, interpret=needs_interpreter(attention), **sizes),
        random_prompts(70, 6),
    )
    completions = [llm.generate(prompt, greedy(2, return_logits=True))[0] for prompt in (long, long[:50] + own)]
    assert (llm.stats().replays, llm.stats().failed_steps, llm.config.moe_backend) == (1, 0, attention)
    assert_transformers_answer(model, completions, dtype)


@pytest.mark.parametrize(
    ("kind", "kernel", "dtype"),
    [
        redundant("qwen3-moe", "pallas_tpu", "float32"),
        ("qwen3-moe", "pallas_gpu", "float16"),
        redundant("hybrid", "pallas_tpu", "float32"),
        redundant("hybrid", "pallas_gpu", "float16"),
    ],
)
def test_experts_and_recurrent_layers_run_on_each_kernel(tmp_path, kind, kernel, dtype):
    (family, settings), sizes, field = _KINDS[kind]
    model = make_checkpoint(tmp_path, family, tokenizer=False, **settings | _ONE_WIDE_HEAD | sizes)
    fields = {"page_size": 16, "num_pages": 8, "max_num_seqs": 2, "dtype": dtype, field: kernel}
    llm = engine(model, attention=kernel, interpret=needs_interpreter(kernel), **fields)
    completions = llm.generate(random_prompts(3, 34), greedy(3, return_logits=True))
    assert completions[0].shared_steps and not llm.stats().failed_steps
    assert_transformers_answer(model, completions, dtype)


@pytest.mark.redundant
def test_mxfp4_experts_run_on_the_gpu_kernel(tmp_path):
    packed, floats = make_mxfp4_checkpoints(tmp_path, **_GPT_OSS)
    sizes = {"page_size": 16, "num_pages": 8, "max_num_seqs": 1, "dtype": "float16"}
    llm = engine(packed, attention="pallas_gpu", interpret=needs_interpreter("pallas_gpu"), **sizes)
    assert llm.config.moe_backend == "pallas_gpu"
    assert_transformers_answer(floats, llm.generate(random_prompts(9), greedy(2, return_logits=True)), "float16")


@pytest.mark.parametrize(("kernel", "dtype"), [("pallas_tpu", "float32"), redundant("pallas_gpu", "float16")])
def test_int4_linears_run_on_each_kernel_under_a_scan(tmp_path, without_cpp, monkeypatch, kernel, dtype):
    """The fused gate and up have 96 outputs, and `down` has 48 inputs, which stay with `xla` on a GPU."""
    model = make_checkpoint(tmp_path, tokenizer=False, **_ONE_WIDE_HEAD, intermediate_size=48, num_hidden_layers=2)
    fields = {"page_size": 16, "num_pages": 2, "max_num_seqs": 1, "scan_layers": True, "dtype": dtype}
    fields |= {"quantization": "int4", "attention": "xla", "interpret": needs_interpreter(kernel)}
    backend, stacks = QUANTIZED_MATMUL.backend(kernel), set()
    multiply = backend.multiply
    monkeypatch.setattr(backend, "multiply", lambda x, w, **rest: stacks.add(w.shape) or multiply(x, w, **rest))
    ours, theirs = (
        engine(model, matmul_backend=name, **fields).generate(random_prompts(9), greedy(1, return_logits=True))[0]
        for name in (kernel, "xla")
    )
    assert stacks == {(2, 64, 256), (2, 128, 64)} | ({(2, 64, 96)} if kernel == "pallas_tpu" else set())
    np.testing.assert_allclose(ours.logits, theirs.logits, rtol=0, atol=1e-4 if dtype == "float32" else 1e-2)


@pytest.mark.parametrize(("attention", "dtype"), [("pallas_tpu", "float32"), redundant("pallas_gpu", "float16")])
def test_each_kernel_checks_drafts(model, attention, dtype):
    sizes = {"page_size": 16, "num_pages": 4, "max_num_seqs": 1, "scan_layers": True, "dtype": dtype}
    llm = engine(model, attention=attention, interpret=needs_interpreter(attention), speculation="ngram", **sizes)
    # The bias decides the tokens, so that drafts are right. The log-probabilities are the model's own.
    completions = llm.generate([1, 2, 3, 4, 5, 5, 5, 5], greedy(5, logit_bias={5: 50}))
    assert llm.stats().accepted_drafts and not llm.stats().failed_steps
    expected = dense_logprobs(model, completions[0])[:, 5]
    np.testing.assert_allclose(completions[0].logprobs, expected, atol=1e-4 if dtype == "float32" else 1e-2, rtol=0)


def test_a_kernel_that_is_named_never_falls_back(model, tmp_path):
    absent = "pallas_gpu" if jax.default_backend() == "tpu" else "pallas_tpu"
    with pytest.raises(mirjax.InvalidArgumentError, match=f"{absent} cannot run here"):
        engine(model, attention=absent)
    family, settings = HYBRID_FAMILIES["qwen3-next"]
    hybrid = make_checkpoint(tmp_path, family, tokenizer=False, **settings)
    for field in ("moe_backend", "recurrent_backend"):
        with pytest.raises(mirjax.InvalidArgumentError, match=f"{absent} cannot run here"):
            engine(hybrid, **{field: absent})


_SHARED_KV = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SHARED_KV |= {"num_kv_shared_layers": 2, "head_dim": 64, "global_head_dim": 128}
_LATENT = {"kv_lora_rank": 128, "qk_rope_head_dim": 64, "num_hidden_layers": 2, "first_k_dense_replace": 2}


@pytest.mark.parametrize(
    ("name", "settings", "attention", "dtype"),
    [
        redundant("gemma2", {"head_dim": 64}, "pallas_tpu", "float32"),
        redundant("gemma2", {"head_dim": 64}, "pallas_gpu", "bfloat16"),
        redundant("gemma4", _SHARED_KV, "pallas_tpu", "float32"),
        redundant("gemma4", _SHARED_KV, "pallas_gpu", "bfloat16"),
        redundant("deepseek-v2", _LATENT, "pallas_gpu", "bfloat16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_soft_caps_shared_keys_and_latents_run_on_each_kernel(tmp_path, name, settings, attention, dtype):
    model = make_family(tmp_path, name, **settings)
    sizes = {"page_size": 16, "num_pages": 8, "max_num_seqs": 2, "scan_layers": True, "dtype": dtype}
    llm = engine(model, attention=attention, interpret=needs_interpreter(attention), **sizes)
    completions = llm.generate(random_prompts(40, 6), greedy(3, return_logits=True))
    assert llm.config.attention == attention
    assert_transformers_answer(model, completions, dtype)
