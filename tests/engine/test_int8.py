"""An int8 engine gives transformers' answer for weights that are rounded by the plain formula."""

import re
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mirjax
from mirjax.runtime import Placement
from mirjax_kernels.quantized import xla
from support.checkpoints import HYBRID_FAMILIES, WINDOW_FAMILIES, make_checkpoint
from support.engines import engine, greedy, random_prompts
from support.marks import redundant
from support.oracle import assert_same_answer, dense_logprobs

pytestmark = pytest.mark.slow
SIZES = {"quantization": "int8", "max_num_seqs": 1}
PRECISE = re.compile(r"bias|router|mlp\.gate\.|shared_expert_gate|in_proj_ba|conv1d")


def rounded(llm, model, folder):
    """The checkpoint with the engine's weights, which must be the formula's. Only a tie may round either way."""
    tensors = {name: np.asarray(each) for name, each in llm.weights().items()}
    for name, tensor in load_file(model / "model.safetensors").items():
        if tensor.ndim == 1 or PRECISE.search(name):
            np.testing.assert_array_equal(tensors[name], tensor, err_msg=name)
            continue
        # gpt-oss stores its experts' inputs before their outputs.
        scales = np.abs(tensor).max(-2 if tensor.ndim == 3 else -1, keepdims=True).astype(np.float64) / 127
        codes = tensors[name] / scales
        assert np.abs(codes - codes.round()).max() < 1e-4 and np.abs(codes - tensor / scales).max() < 0.5001, name
    save_file(tensors, shutil.copytree(model, folder) / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("family", "settings", "fields"),
    [
        ("Llama", {"tie_word_embeddings": True}, {}),
        redundant(
            *WINDOW_FAMILIES["gpt-oss"], {"tensor_parallel_size": 4, "expert_parallel_size": 2, "scan_layers": True}
        ),
        redundant(*HYBRID_FAMILIES["qwen3-next"], {"scan_layers": True}),
    ],
    ids=["tied", "split experts in xla", "hybrid"],
)
def test_each_channel_is_rounded_alike_however_it_is_split_or_given(
    tmp_path, request, family, settings, fields, on_cpus
):
    if "tensor_parallel_size" in fields:
        request.getfixturevalue("without_cpp")
    old, new = (make_checkpoint(tmp_path / str(n), family, seed=n, tokenizer=False, **settings) for n in (0, 1))
    llm = engine(old, **SIZES, **fields)
    (completion,) = llm.generate(random_prompts(20), greedy(4))
    assert_same_answer(rounded(llm, old, tmp_path / "old"), [completion])
    exact = dense_logprobs(old, completion)[range(4), completion.token_ids]
    assert np.abs(exact - completion.logprobs).max() > 1e-3
    llm.update_weights(load_file(new / "model.safetensors"))
    assert_same_answer(rounded(llm, new, tmp_path / "new"), llm.generate(random_prompts(20), greedy(4)))


def test_no_more_than_one_layers_matrix_is_ever_held_in_full_precision(tmp_path, monkeypatch):
    from mirjax.checkpoints import from_files

    model = make_checkpoint(tmp_path, tokenizer=False, num_hidden_layers=8, hidden_size=128, intermediate_size=256)
    before, peaks, read = {id(each): each for each in jax.live_arrays()}, [], from_files._read

    def held(dtype):
        return sum(each.nbytes for each in jax.live_arrays() if id(each) not in before and each.dtype == dtype)

    monkeypatch.setattr(from_files, "_read", lambda *own: peaks.append(held(np.float32)) or read(*own))
    llm = engine(model, quantization="int8", scan_layers=True)
    whole = (model / "model.safetensors").stat().st_size
    assert len(peaks) > 32 and max(peaks) < whole / 20
    assert sum(each.nbytes for each in llm._core.runner.weights.arrays) < 0.27 * whole


@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.redundant)])
def test_a_gpu_that_cannot_fuse_a_cast_multiplies_in_integers(tmp_path, monkeypatch, without_cpp, tied):
    monkeypatch.setattr(Placement, "before_ampere", True)
    monkeypatch.setattr(xla, "multiply", None)
    model = make_checkpoint(tmp_path / "model", tokenizer=False, tie_word_embeddings=tied)
    llm = engine(model, **SIZES, scan_layers=tied)
    assert_same_answer(rounded(llm, model, tmp_path / "rounded"), llm.generate(random_prompts(20), greedy(4)))


def test_its_pages_never_mix_with_those_of_full_precision(tiny, llm):
    with pytest.raises(mirjax.PeerError, match="different weights"):
        llm.pair(engine(tiny, quantization="int8"))
    with pytest.raises(mirjax.InvalidArgumentError, match="quantization must be 'int8', 'int4' or None"):
        engine(tiny, quantization="int2")
