"""An engine with 4-bit weights, or with 8-bit activations, gives transformers' answer for the same rounding."""

import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mirjax
from support.adapters import make_adapter
from support.checkpoints import WINDOW_FAMILIES, make_checkpoint
from support.engines import assert_idle, engine, greedy, random_prompts
from support.families import make_family
from support.marks import redundant
from support.oracle import assert_same_answer
from support.quantized_checkpoints import make_awq, make_fp8
from support.rounded_oracle import assert_same_with_rounded_activations
from support.snapshots import TIGHT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_cpus")]
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "tokenizer": False}
ROUNDS = {"activation_dtype": "int8"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("blocks"), **WHOLE_BLOCKS)


def twin_of(llm, model, folder):
    """The checkpoint with the engine's weights, in floats."""
    tensors = {name: np.asarray(tensor) for name, tensor in llm.weights().items()}
    save_file(tensors, shutil.copytree(model, folder) / "model.safetensors", {"format": "pt"})
    return folder


def assert_rounded_by_group(original, found, name):
    """A group has at most 16 evenly spaced values, and less error than the plain choice of scale would give it."""
    original, found = (tensor.astype(np.float64).reshape(-1, 32) for tensor in (original, found))
    steps = np.where(found != 0, np.abs(found), np.inf).min(1, keepdims=True)
    codes = np.stack([found / steps * least for least in (1, 2)])
    assert ((np.abs(codes - codes.round()) < 1e-4) & (np.abs(codes) < 8.001)).all(2).any(0).all(), name
    scales = np.take_along_axis(original, np.abs(original).argmax(1)[:, None], 1) / -8
    plain = (original / scales).round().clip(-8, 7) * scales
    assert np.square(found - original).sum() < np.square(plain - original).sum(), name


@pytest.mark.parametrize(
    ("family", "settings", "fields"),
    [
        ("Llama", {}, {}),
        redundant(*WINDOW_FAMILIES["qwen3-moe"], {"tensor_parallel_size": 2}),
    ],
    ids=["dense", "sharded experts in xla"],
)
def test_int4_rounds_each_group_and_keeps_8_bits_for_the_vocabulary(tmp_path, request, family, settings, fields):
    if fields:
        request.getfixturevalue("without_cpp")
        settings = settings | {"moe_intermediate_size": 64}
    model = make_checkpoint(tmp_path / "model", family, **settings | WHOLE_BLOCKS)
    llm = engine(model, quantization="int4", max_num_seqs=1, **fields)
    twin = twin_of(llm, model, tmp_path / "twin")
    found = load_file(twin / "model.safetensors")
    for name, tensor in load_file(model / "model.safetensors").items():
        if re.search(r"embed_tokens|lm_head", name):
            assert 0 < np.abs(found[name] - tensor).max() <= np.abs(tensor).max() / 253
        elif name.endswith("_proj.weight"):
            assert_rounded_by_group(tensor, found[name], name)
    assert_same_answer(twin, llm.generate(random_prompts(20), greedy(4)))
    if fields:
        for name, tensor in engine(model, quantization="int4").weights().items():
            np.testing.assert_array_equal(tensor, found[name], err_msg=name)


@pytest.mark.parametrize(
    ("quantization", "fields"), [("int4", {}), redundant("int8", {}), redundant("int4", {"tensor_parallel_size": 2})]
)
def test_activations_are_rounded_in_blocks_under_every_schedule(model, tmp_path, quantization, fields):
    llm = engine(model, **TIGHT, quantization=quantization, **ROUNDS, **fields)
    prompts = random_prompts(45, 20, 21)
    assert_same_with_rounded_activations(
        twin_of(llm, model, tmp_path / "twin"), llm.generate(random_prompts(5, seed=1), greedy(3))
    )
    alone = [llm.generate(prompt, greedy(30 if len(prompt) < 40 else 8))[0] for prompt in prompts]
    (cached,) = llm.generate(prompts[0], greedy(8))
    llm.clear_cache()
    crowded = llm.generate(prompts[1:], greedy(30))
    assert any(completion.preemptions for completion in crowded)
    for found, expected in zip([cached, *crowded], alone, strict=True):
        assert found.token_ids == expected.token_ids
        np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-4, rtol=0)
    assert_idle(llm)


@pytest.mark.usual_code
@pytest.mark.parametrize("fields", [{}, redundant({"kv_cache_dtype": "int8"})], ids=["floats", "8-bit KV cache"])
def test_with_rounded_activations_no_logit_depends_on_the_batch(model, fields):
    """XLA treats sums over 4,096 values or more apart, which the crowd's steps have and a lone request's have not."""
    sizes = {"max_num_batched_tokens": 256, "num_pages": 128, "enable_prefix_caching": False}
    llm = engine(model, quantization="int8", **ROUNDS, **sizes, **fields)
    prompts, params = random_prompts(5, 60, 60, 60), greedy(4, return_logits=True)
    np.testing.assert_array_equal(llm.generate(prompts, params)[0].logits, llm.generate(prompts[0], params)[0].logits)


@pytest.mark.usual_code
@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("llama", 128),
        *(redundant("llama", width) for width in (96, 1536)),
        *(redundant(name, 256) for name in ("gpt-neox", "mixtral", "olmo2")),
    ],
)
def test_with_rounded_activations_no_prompt_token_depends_on_the_size_of_a_step(tmp_path, name, width):
    """Only LLVM's optimised code reorders a norm's sum, and a last bit takes hundreds of tokens to move an integer."""
    model = make_family(tmp_path, name, hidden_size=width, intermediate_size=256)
    prompts, found = random_prompts(200, 200, 200, 200), []
    for tokens in (8, 256):
        with engine(model, quantization="int8", **ROUNDS, max_num_batched_tokens=tokens, num_pages=512) as llm:
            scores = llm.score([prompt[:1] for prompt in prompts], [prompt[1:] for prompt in prompts])
        found.append([score.token_logprobs for score in scores])
    np.testing.assert_allclose(*found, atol=1e-5, rtol=0)


def assert_alone_as_in_a_crowd(llm, **options):
    prompts, params = random_prompts(50, 22, 37, 100), greedy(4, return_logits=True, **options)
    for prompt, crowded in zip(prompts[2:], llm.generate(prompts, params)[2:], strict=True):
        np.testing.assert_array_equal(crowded.logits, llm.generate(prompt, params)[0].logits)


WIDE = {"hidden_size": 256, "intermediate_size": 256}
CHUNKED = {"enable_prefix_caching": False, "max_num_batched_tokens": 64, "num_pages": 256, "quantization": "int8"}


@pytest.mark.usual_code
@pytest.mark.parametrize(
    ("name", "settings"),
    [("mixtral", {}), redundant("qwen3-moe", {"use_sliding_window": False}), redundant("gpt-neox", {})],
)
def test_a_router_and_an_adapter_sum_in_one_order_beside_rounded_activations(tmp_path, name, settings):
    model = make_family(tmp_path / "model", name, **WIDE, **settings)
    make_adapter(tmp_path / "adapter", model, target_modules=["o_proj", "dense"])
    with engine(model, **CHUNKED, **ROUNDS, max_loras=1) as llm:
        llm.add_lora("a", tmp_path / "adapter")
        assert_alone_as_in_a_crowd(llm, lora="a")


@pytest.mark.usual_code
@pytest.mark.parametrize("name", ["deepseek-v3", redundant("qwen3.5"), redundant("gpt-oss")])
def test_other_kinds_of_layer_round_activations_only_in_a_deterministic_engine(tmp_path, name):
    model = make_family(tmp_path, name, **WIDE)
    with pytest.raises(mirjax.InvalidArgumentError, match=r"follows the batch.*set deterministic=True"):
        engine(model, **CHUNKED, **ROUNDS)
    with engine(model, **CHUNKED, **ROUNDS, deterministic=True) as llm:
        assert_alone_as_in_a_crowd(llm)


@pytest.mark.redundant
@pytest.mark.usual_code
def test_an_embedding_with_rounded_activations_does_not_depend_on_the_batch():
    texts = ["A cat sleeps. " * count for count in (1, 9, 30, 4)]
    with mirjax.LLM("sentence-transformers/all-MiniLM-L6-v2", quantization="int8", progress=False, **ROUNDS) as llm:
        np.testing.assert_allclose(llm.embed(texts), [llm.embed(text)[0] for text in texts], atol=1e-6, rtol=0)


@pytest.mark.redundant
def test_a_published_checkpoints_integers_take_rounded_activations(model, tmp_path):
    quantized, twin = make_awq(model, tmp_path, 32)
    llm = engine(quantized, quantization="int8", **ROUNDS, max_num_seqs=1)
    assert_same_with_rounded_activations(
        twin_of(llm, twin, tmp_path / "rounded"), llm.generate(random_prompts(5), greedy(3))
    )


@pytest.mark.redundant
def test_rounded_activations_share_no_page_with_exact_ones(model):
    with pytest.raises(mirjax.PeerError, match="different weights"):
        engine(model, quantization="int8").pair(engine(model, quantization="int8", **ROUNDS))


def test_what_cannot_be_rounded_alike_is_refused(tiny, tmp_path):
    for folder in (tiny, make_fp8(tiny, tmp_path).quantized):
        with pytest.raises(mirjax.InvalidArgumentError, match=r"needs weights of integers.* set quantization"):
            engine(folder, **ROUNDS)
    with pytest.raises(mirjax.InvalidArgumentError, match=r"rounds 32 inputs together.* shard it fewer ways"):
        engine(tiny, quantization="int8", tensor_parallel_size=2, **ROUNDS)
    for fields in ({"attention": "xla"}, {"context_overflow": "slide"}):
        with pytest.raises(mirjax.InvalidArgumentError, match=r"follows the batch.*set deterministic=True"):
            engine(tiny, quantization="int8", **ROUNDS, **fields)


def test_rounded_activations_need_the_cpp_kernels(tiny, without_cpp):
    with pytest.raises(mirjax.InvalidArgumentError, match=r"needs the C\+\+ kernels of a CPU"):
        engine(tiny, quantization="int8", **ROUNDS)
