"""What can be checked of `mirjax.tunix` without tunix. `make test-tunix` runs the rest, in tests/tunix/."""

import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import mirjax
from mirjax.tunix import weights

WIDTH, HEADS, HEAD_DIM, RANK = 6, 2, 4, 3
SIZES = {"D": WIDTH, "N": HEADS, "H": HEAD_DIM, "F": 5, "C": 2, "S": 3, "R": RANK}
# Each weight's einsum in tunix, as inputs, weight and outputs, and the checkpoint's modules that it holds.
PROJECTIONS = {
    "attn.k_proj.w": ("D", "DNH", "NH", ["self_attn.k_proj"]),
    "attn.o_proj.w": ("NH", "NHD", "D", ["self_attn.o_proj"]),
    "mlp.down_proj.kernel": ("F", "FD", "D", ["mlp.down_proj"]),
    "attn.q_einsum.w": ("D", "NDH", "NH", ["self_attn.q_proj"]),
    "attn.kv_einsum.w": ("D", "CNDH", "CNH", ["self_attn.k_proj", "self_attn.v_proj"]),
    "attn.qkv_einsum.w": ("D", "SNDH", "SNH", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    "attn.attn_vec_einsum.w": ("NH", "NHD", "D", ["self_attn.o_proj"]),
}


@pytest.mark.parametrize("path", PROJECTIONS)
def test_a_mapped_weight_and_adapter_compute_what_tunixs_einsum_does(path):
    inputs, weight, outputs, modules = PROJECTIONS[path]
    generator, path = np.random.default_rng(0), f"layers.11.{path}"
    x, w, a, b = (
        generator.normal(size=[SIZES[axis] for axis in axes]).astype(np.float32)
        for axes in (inputs, weight, f"{inputs}R", f"R{outputs}")
    )
    base = np.einsum(f"{inputs},{weight}->{outputs}", x, w).ravel()
    change = 0.5 * np.einsum(f"{inputs},{inputs}R,R{outputs}->{outputs}", x, a, b).ravel()

    tensors = weights.checkpoint_tensors({path: w})
    adapters = weights.adapters({f"{path}_lora_a": a, f"{path}_lora_b": b}, {path: 0.5})
    peft, merged = weights.peft_tensors(adapters), weights.merged(tensors, adapters)

    def stacked(arrays, suffix="weight"):
        return [arrays[f"model.layers.11.{module}.{suffix}"] for module in modules]

    apart = np.matmul(stacked(peft, "lora_B.weight"), stacked(peft, "lora_A.weight"))
    for matrices, wanted in [(stacked(tensors), base), (apart, change), (stacked(merged), base + change)]:
        np.testing.assert_allclose(np.concatenate(matrices) @ x.ravel(), wanted, atol=1e-5)
    assert weights.can_stay_apart(adapters)


def test_a_llamas_paths_give_the_names_of_its_checkpoint(tiny):
    parts = [f"attn.{name}_proj.w" for name in "qkvo"] + [f"mlp.{name}_proj.kernel" for name in ("gate", "up", "down")]
    parts += ["input_layernorm.w", "post_attention_layernorm.w"]
    paths = [f"layers.{layer}.{part}" for layer in range(2) for part in parts]
    paths += ["embedder.input_embedding", "final_norm.w", "lm_head.w", "vision_encoder.siglip_encoder.pos_embedding"]
    tensors = weights.checkpoint_tensors(dict.fromkeys(paths, np.ones((2, 2))))
    assert tensors.keys() == load_file(tiny / "model.safetensors").keys()


def test_a_weight_or_an_adapter_with_no_place_is_refused():
    with pytest.raises(mirjax.InvalidArgumentError, match=r"a weight at layers\.0\.attn\.sinks"):
        weights.checkpoint_tensors({"layers.0.attn.sinks": np.ones(2)})
    with pytest.raises(mirjax.InvalidArgumentError, match=r"an adapter on embedder\.input_embedding.*module_path"):
        weights.adapters({}, {"embedder.input_embedding": 1.0})


def test_without_tunix_the_error_gives_the_install(monkeypatch):
    for name in ("tunix", "tunix.generate.tokenizer_adapter"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "mirjax.tunix.rollout", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r"pip install google-tunix==0\.1\.7`, and then install mirjax"):
        mirjax.tunix.Rollout  # noqa: B018
    assert not hasattr(mirjax.tunix, "Sampler")
