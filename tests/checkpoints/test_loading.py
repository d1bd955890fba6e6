"""A checkpoint loads whole, or gives an error that names what is wrong."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mirjax
from mirjax.runtime import Placement
from support.checkpoints import edit_json, make_checkpoint
from support.engines import engine, greedy, random_prompts
from support.oracle import assert_same_answer

NORM = "model.layers.1.input_layernorm.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    folder = make_checkpoint(tmp_path, shard="60KB", tokenizer=False)
    assert len(list(folder.glob("*.safetensors"))) > 2
    return folder


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_the_fingerprint_follows_the_weights_and_not_their_files(tiny, sharded, folder):
    def fingerprint(model, **fields):
        return engine(model, **fields).state.cache.fingerprint

    assert fingerprint(tiny) == fingerprint(sharded) == fingerprint(tiny, scan_layers=True)
    rewrite(folder, lambda tensors: tensors[NORM].__setitem__(0, 7))
    assert len({fingerprint(tiny), fingerprint(folder), fingerprint(tiny, dtype="bfloat16")}) == 3


@pytest.mark.parametrize("damage", ["missing", "cut off", "empty"])
def test_a_bad_shard_is_named(sharded, damage):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    if damage == "missing":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[: -10 if damage == "cut off" else 0])
    with pytest.raises(mirjax.CheckpointError, match=shard.name) as refusal:
        engine(sharded)
    assert "download" not in str(refusal.value)


def test_an_index_cannot_name_a_file_outside_the_checkpoint(sharded):
    edit_json(sharded / "model.safetensors.index.json", weight_map={NORM: "../other.safetensors"})
    with pytest.raises(mirjax.CheckpointError, match="outside the checkpoint"):
        engine(sharded)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(NORM), f"lacks the tensor {NORM}"),
        (lambda tensors: tensors.update({NORM: np.ones(5, np.float32)}), rf"{NORM}.*\(5,\).*\(48,\)"),
        (lambda tensors: tensors.update({NORM: np.ones(48, np.int8)}), f"{NORM} is I8"),
        (lambda tensors: tensors.update({"model.layers.0.mlp.up_proj.bias": np.ones(80)}), "up_proj.bias.*no place"),
    ],
)
def test_a_bad_tensor_is_named(folder, change, message):
    rewrite(folder, change)
    with pytest.raises(mirjax.CheckpointError, match=message):
        engine(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"architectures": ["GPTJForCausalLM"], "model_type": "gptj"},
            "GPTJForCausalLM.*Llama, .*Qwen2, Qwen3",
        ),
        ({"rope_parameters": {"rope_type": "axial"}}, "'axial'.*default, linear, llama3, yarn"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "low_freq_factor.*is missing"),
        ({"hidden_size": "wide"}, "hidden_size must be a positive integer, but is 'wide'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must be a divisor"),
        ({"hidden_act": "gelu"}, "hidden_act must be silu"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1\..*no place"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(folder, settings, message):
    edit_json(folder / "config.json", **settings)
    with pytest.raises(mirjax.CheckpointError, match=message):
        engine(folder)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
def test_a_damaged_json_file_is_named(folder, name):
    (folder / name).write_text('{"cut": ')
    with pytest.raises(mirjax.CheckpointError, match=name.removesuffix(".json")):
        engine(folder).generate("a")


def test_a_config_with_a_byte_order_mark_loads(folder):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text())), "utf-8-sig")
    assert engine(folder).vocab_size == 300


def test_a_path_that_is_no_checkpoint_says_what_to_give(tmp_path, folder):
    for path, message in [
        (tmp_path / "no", "no folder"),
        (tmp_path, "no config.json"),
        (folder / "config.json", "a file"),
    ]:
        with pytest.raises(mirjax.CheckpointError, match=message):
            engine(str(path))


@pytest.mark.parametrize(
    ("free", "fields", "message"),
    [
        (1000, {}, "for the weights.*; use a smaller model"),
        (2**30, {"num_pages": 10**7}, "for 10000000 pages.*lower or leave out num_pages"),
        (2**30, {"max_num_seqs": 10**6}, "for a step.*lower or leave out max_num_seqs"),
        (2**30, {"host_pages": 10**12}, "for the host tier.*lower host_pages"),
    ],
)
def test_too_little_memory_is_found_before_loading(folder, monkeypatch, free, fields, message):
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr(Placement, "free_bytes", lambda self: free)
    with pytest.raises(mirjax.OutOfMemoryError, match=message):
        engine(folder, **fields)


def test_a_stored_head_counts_even_if_the_config_ties_it(tiny, folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_same_answer(tiny, engine(folder).generate(random_prompts(9), greedy(1)))
