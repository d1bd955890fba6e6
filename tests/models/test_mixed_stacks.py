"""Families with windows, sinks and experts give transformers' answer."""

import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mirjax
from mirjax.models import Settings, model_config, weights_of
from mirjax.models.families.gpt_oss import GptOss
from support.checkpoints import GPT_OSS_20B, WINDOW_FAMILIES, edit_json, make_checkpoint, make_mxfp4_checkpoints
from support.engines import engine, random_prompts
from support.oracle import sequence_logprobs

pytestmark = pytest.mark.slow
(TOKENS,) = random_prompts(40)
W, F = "sliding_attention", "full_attention"
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 8}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}


def make(folder, name, **changes):
    family, settings = WINDOW_FAMILIES.get(name, (name, {}))
    return make_checkpoint(folder, family, tokenizer=False, **settings | changes)


def assert_agrees(found, folder):
    np.testing.assert_allclose(found, sequence_logprobs(folder, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", WINDOW_FAMILIES)
def test_each_family_unrolled(tmp_path, load, logprobs, name):
    assert_agrees(logprobs(load(make(tmp_path, name)), TOKENS), tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "runs"),
    [
        ("gpt-oss", {"num_hidden_layers": 5}, [(2, 2), (1, 1)]),
        ("gemma3", {"num_hidden_layers": 8, "layer_types": [W, W, F] * 2 + [W, W]}, [(3, 2), (1, 2)]),
        ("qwen3-moe", {"num_hidden_layers": 3, "mlp_only_layers": [0], "norm_topk_prob": False}, [(1, 1), (1, 2)]),
        ("qwen3-moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "use_sliding_window": False}, [(2, 2)]),
        ("Qwen2", QWEN_WINDOW | {"num_hidden_layers": 3, "max_window_layers": 1}, [(1, 1), (1, 2)]),
        ("Qwen3", QWEN_WINDOW | {"head_dim": 16, "layer_types": [W, F]}, [(1, 1), (1, 1)]),
    ],
)
def test_a_mixed_stack_scans_over_its_repeating_block(tmp_path, load, logprobs, name, changes, runs):
    folder = make(tmp_path, name, **changes)
    if "layer_types" not in changes:
        edit_json(folder / "config.json", "layer_types")
    model = load(folder, scan_layers=True)
    assert [(len(stack.blocks), stack.repeats) for stack in model.stacks] == runs
    assert_agrees(logprobs(model, TOKENS), folder)


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    return make_mxfp4_checkpoints(tmp_path_factory.mktemp("mxfp4"), tokenizer=False, num_hidden_layers=4)


def test_mxfp4_stays_packed_and_agrees_with_transformers_dequantisation(mxfp4, load, logprobs):
    packed, plain = mxfp4
    model = load(packed, scan_layers=True)
    on_device = sum(weight[...].nbytes for weight in weights_of(model))
    stored = load_file(packed / "model.safetensors")
    padding = sum(scales[..., 0].size * (32 - scales.shape[-1]) for name, scales in stored.items() if "scales" in name)
    padding += 4 * 300 * (128 - 64)  # The embedding's columns.
    assert model.weight_bytes == on_device == sum(tensor.nbytes for tensor in stored.values()) + padding
    assert_agrees(logprobs(model, TOKENS), plain)


def test_mxfp4_in_bfloat16_is_as_close_to_float32_as_transformers(mxfp4, load, logprobs):
    """By the median, since rounding sends a few tokens to other experts."""
    packed, plain = mxfp4
    found = (
        logprobs(load(packed, dtype="bfloat16", scan_layers=True), TOKENS),
        sequence_logprobs(plain, TOKENS, "bfloat16"),
    )
    ours, theirs = (np.median(abs(each - sequence_logprobs(plain, TOKENS))) for each in found)
    assert 0 < ours <= 1.5 * theirs


def test_padding_takes_no_expert(tmp_path, load, logprobs):
    found = logprobs(load(make(tmp_path, "qwen3-moe", num_hidden_layers=1)), TOKENS, live=np.arange(40) % 3 > 0)
    errors = abs(found - sequence_logprobs(tmp_path, TOKENS)).max(-1)
    assert (errors > 0.01).tolist() == (errors > 1e-4).tolist() == [token % 3 == 0 for token in range(40)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": None}, r"lacks the tensor model\.layers\.0\.mlp\.experts\.gate_up_proj;"),
        ({"num_local_experts": 4}, r"gate_up_proj_blocks.*\(6, 192, 2, 16\).*\(4, 192, 2, 16\)"),
    ],
)
def test_mxfp4_that_does_not_fit_its_config_is_named(mxfp4, tmp_path, load, change, message):
    (tmp_path / "model.safetensors").symlink_to(mxfp4[0] / "model.safetensors")
    edit_json(tmp_path / "config.json", **json.loads((mxfp4[0] / "config.json").read_text()) | change)
    with pytest.raises(mirjax.CheckpointError, match=message):
        load(tmp_path)


def test_gpt_oss_20b_has_its_published_size():
    model = GptOss(model_config(Settings(GPT_OSS_20B)), jnp.dtype("bfloat16"), scan_layers=True)
    # The scales of each expert get 6 rows of padding, and the embedding 64 columns.
    padding = 24 * 32 * 6 * 3 * 2880 + 2 * 201088 * 64
    assert (model.weight_bytes - padding) / 2**30 == pytest.approx(12.8, abs=0.05)
    assert [(spec.window, spec.layers) for spec in model.cache_specs] == [(None, 12), (128, 12)]


def test_gemma_from_a_multimodal_checkpoint_in_the_published_form(tmp_path, load, logprobs):
    folder = make(tmp_path, "gemma3", vision_config=VISION)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    omitted = ("layer_types", "rope_parameters", "hidden_activation", "rms_norm_eps", "tie_word_embeddings")
    text = {name: value for name, value in text.items() if name not in omitted}
    text |= {"sliding_window_pattern": 3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_json(folder / "config.json", "tie_word_embeddings", text_config=text)
    names = load_file(folder / "model.safetensors").keys()
    assert "language_model.model.norm.weight" in names and any(name.startswith("vision_tower") for name in names)
    assert_agrees(logprobs(load(folder), TOKENS), folder)


@pytest.mark.parametrize("head", ["language_model.lm_head", "lm_head"])
def test_a_multimodal_checkpoint_gives_its_own_head_vocabulary_and_end_token(tmp_path, head):
    folder = make(tmp_path, "gemma3", vision_config=VISION, tie_word_embeddings=False)
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", "eos_token_id", tie_word_embeddings=True)
    tensors = load_file(folder / "model.safetensors")
    del tensors[next(name for name in tensors if "lm_head" in name)]
    if head == "lm_head":
        tensors = {re.sub(r"^language_model\.model", "model.language_model", n): t for n, t in tensors.items()}
    save_file(tensors | {f"{head}.weight": np.zeros((300, 48), np.float32)}, folder / "model.safetensors")
    llm = engine(folder)
    (output,) = llm.generate([1], mirjax.SamplingParams(max_tokens=2, temperature=0, logit_bias={257: 1e-3}))
    assert (llm.vocab_size, output.token_ids, output.finish_reason) == (300, [257], "stop")
    assert output.logprobs == pytest.approx([-np.log(300)], abs=1e-4)
