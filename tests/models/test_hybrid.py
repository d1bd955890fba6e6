"""Families with recurrent layers give transformers' answer."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mirjax
from mirjax.kv_cache.specs import AttentionSpec, RecurrentSpec
from mirjax.models import weights_of
from support.checkpoints import HYBRID_FAMILIES, WINDOW_FAMILIES, edit_json, make_checkpoint
from support.engines import random_prompts
from support.oracle import sequence_logprobs

(TOKENS,) = random_prompts(40)
EXPERTS = "model.layers.0.mlp.experts"


def make(folder, name, **changes):
    family, settings = (HYBRID_FAMILIES | WINDOW_FAMILIES)[name]
    return make_checkpoint(folder, family, tokenizer=False, **settings | changes)


def assert_agrees(found, folder):
    np.testing.assert_allclose(found, sequence_logprobs(folder, TOKENS), atol=1e-4, rtol=0)


def fuse(folder, **others):
    """Stores each layer's experts in two tensors, as Qwen3.5 is published."""
    tensors = load_file(folder / "model.safetensors")
    for prefix in {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}.{expert}.{name}_proj.weight") for expert in range(6)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], 1), f"{prefix}.down_proj": down}
    save_file(tensors | others, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("name", ["qwen3-next", "qwen3.5"])
def test_each_family_unrolled(tmp_path, load, logprobs, name):
    model = load(make(tmp_path, name, attention_bias=True))
    assert model.cache_specs == (AttentionSpec(1, 4, 2, 32), RecurrentSpec(2, 2, 4, 16, 12, taps=4))
    assert_agrees(logprobs(model, TOKENS), tmp_path)


def test_a_published_form_under_scan(tmp_path, load, logprobs):
    folder = make(tmp_path, "qwen3.5-moe", num_hidden_layers=6, layer_types=None, full_attention_interval=3)
    edit_json(folder / "config.json", "layer_types", "intermediate_size", full_attention_interval=3)
    model = load(fuse(folder, **{"mtp.layers.0.input_layernorm.weight": np.ones(48)}), scan_layers=True)
    assert [(len(stack.blocks), stack.repeats) for stack in model.stacks] == [(3, 2)]
    assert_agrees(logprobs(model, TOKENS), folder)


def test_bfloat16_is_as_close_to_float32_as_transformers_and_keeps_the_decays_exact(tmp_path, load, logprobs):
    model = load(make(tmp_path, "qwen3.5"), dtype="bfloat16")
    stored, layer = load_file(tmp_path / "model.safetensors"), model.stacks[0].blocks[0].attention
    np.testing.assert_array_equal(layer.log_rate[...], stored["model.layers.0.linear_attn.A_log"])
    np.testing.assert_array_equal(layer.step_bias[...], stored["model.layers.0.linear_attn.dt_bias"])
    found = logprobs(model, TOKENS), sequence_logprobs(tmp_path, TOKENS, "bfloat16")
    ours, theirs = (np.sqrt(np.mean((each - sequence_logprobs(tmp_path, TOKENS)) ** 2)) for each in found)
    assert 0 < ours <= 1.5 * theirs


def test_the_tiny_checkpoint_carries_a_token_fifty_tokens_on_in_its_state_alone(tmp_path):
    """Tests of the engine rely on it to show a stale state."""
    folder, (tokens,) = make(tmp_path, "qwen3.5"), random_prompts(55)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.self_attn.o_proj.weight"] *= 0
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    first, second = (sequence_logprobs(folder, [token, *tokens])[-1] for token in (1, 2))
    assert abs(first - second).max() > 0.01


@pytest.fixture(scope="module")
def separate(tmp_path_factory):
    return make(tmp_path_factory.mktemp("separate"), "qwen3-moe", num_hidden_layers=1, dtype="bfloat16")


def test_fused_experts_load_as_separate_ones(separate, tmp_path, load):
    fused = load(fuse(shutil.copytree(separate, tmp_path / "fused")))
    for found, expected in zip(weights_of(fused), weights_of(load(separate)), strict=True):
        np.testing.assert_array_equal(found[...], expected[...])


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("gate_up_proj", (6, 47, 48), r"gate_up_proj .*\(6, 47, 48\), which does not split"),
        ("down_proj", (6, 48), r"down_proj .*\(6, 48\), which does not split"),
        ("down_proj", (6, 24, 48), r"an expert's matrix in the tensor .*down_proj .*\(24, 48\).*\(48, 24\)"),
        ("down_proj", (5, 48, 24), r"lacks the tensor .*experts\.5\.down_proj"),
        ("down_proj", (7, 48, 24), r"experts\.6\.down_proj.*no place"),
    ],
)
def test_a_misshapen_tensor_of_fused_experts_is_named(separate, tmp_path, load, name, shape, message):
    folder = fuse(shutil.copytree(separate, tmp_path / "fused"), **{f"{EXPERTS}.{name}": np.ones(shape, np.float32)})
    with pytest.raises(mirjax.CheckpointError, match=message):
        load(folder)
