"""Checkpoints as their makers publish them, which is not how transformers saves them today."""

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import mirjax
from mirjax.models import Settings, model_config
from support import exports
from support.checkpoints import SIZES, randomize
from support.engines import engine, greedy, random_prompts
from support.exports import assert_loads_the_same, read_config, stored_tensors
from support.families import DECODERS, make_family
from support.judge import needs_torch
from support.oracle import GPT2, PYTHIA, assert_same_answer

(TOKENS,) = random_prompts(20)


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.redundant
@pytest.mark.parametrize("model", [GPT2, PYTHIA])
def test_a_published_model_gives_the_answer_of_transformers(model):
    text = "The Eiffel Tower is in the city of Paris, and the Colosseum is in the city of"
    with engine(model, max_num_seqs=2, page_size=16) as llm:
        completions = llm.generate([text, "Once upon a time"], greedy(12))
    assert_same_answer(model, completions)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("gpt2", "transformer.h.1.attn.bias"),
        ("gpt-neox", "gpt_neox.layers.1.attention.masked_bias"),
        ("gemma4", "model.layers.5.self_attn.k_proj.weight"),
        ("deepseek-v3", "model.layers.3.eh_proj.weight"),
    ],
)
def test_a_tensor_that_transformers_ignores_is_ignored_in_files_and_in_a_dict(tmp_path, name, extra):
    folder = make_family(tmp_path, name)
    tensors = load_file(folder / "model.safetensors") | {extra: np.ones((4, 4), np.float32)}
    rewrite(folder, lambda _: tensors)
    for weights in (None, tensors):
        assert extra not in mirjax.tensors_of(mirjax.load_model(folder, weights=weights, progress=False))


@pytest.mark.parametrize(
    ("name", "extra"),
    [("gpt2", "transformer.h.1.attn.q_attn.bias"), ("gemma4-moe", "model.layers.1.self_attn.v_proj.weight")],
)
def test_another_tensor_in_a_block_is_refused_by_its_stored_name(tmp_path, name, extra):
    rewrite(make_family(tmp_path, name), lambda tensors: tensors | {extra: np.ones(4, np.float32)})
    with pytest.raises(mirjax.CheckpointError, match=f"has the tensor {extra}, which config.json gives no place"):
        mirjax.load_model(tmp_path)


@needs_torch
def make_multimodal(folder, name):
    import transformers

    text = SIZES | DECODERS[name][1]
    tower = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 8,
    }
    if name == "gemma4-unified":
        config = transformers.Gemma4UnifiedConfig(
            text_config=text, vision_config={"mm_embed_dim": 16, "output_proj_dims": 16}
        )
    elif name == "gemma4":
        sound = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
        config = transformers.Gemma4Config(
            text_config=text, vision_config=tower | {"num_key_value_heads": 2}, audio_config=sound
        )
    else:
        config = transformers.Mistral3Config(text_config=text | {"model_type": name}, vision_config=tower)
    randomize(transformers.AutoModelForImageTextToText.from_config(config), 0).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "name",
    ["gemma4", *(pytest.param(n, marks=pytest.mark.redundant) for n in ("gemma4-unified", "ministral3", "mistral"))],
)
def test_the_text_model_of_a_multimodal_checkpoint_runs_and_is_converted_whole(tmp_path, name):
    folder = make_multimodal(tmp_path / "whole", name)
    assert any("vision" in name for name in stored_tensors(folder))
    model = mirjax.load_model(folder, progress=False)
    logits = nnx.jit(lambda each: each(exports.TOKENS))(model)
    np.testing.assert_allclose(logits, exports.as_transformers_loads(folder)[0], atol=1e-4, rtol=0)
    mirjax.convert(folder, tmp_path / "out", weights=model, format="safetensors", progress=False)
    assert_loads_the_same(tmp_path / "out", folder)


def test_gemma_4s_global_keys_and_its_config_for_each_layer_read_alike(tmp_path):
    saved = read_config(make_family(tmp_path, "gemma4-moe"))
    published = {key: value for key, value in saved.items() if key != "per_layer_config"}
    published |= {"global_head_dim": 16, "num_global_key_value_heads": 1}
    config = model_config(Settings(published))
    assert config == model_config(Settings(saved)) and "per_layer_config" in saved
    assert [(layer.kv_heads, layer.head_dim) for layer in config.layers] == [(2, 8), (1, 16)]


def test_a_trainer_takes_no_position_that_gpt_2_has_not_learned(tmp_path):
    model = mirjax.load_model(make_family(tmp_path, "gpt2", max_position_embeddings=16), progress=False)
    with pytest.raises(mirjax.InvalidArgumentError, match="20 tokens, but the model knows 16 positions"):
        model(TOKENS)
    finite = nnx.jit(lambda model, ids: jax.numpy.isfinite(model(TOKENS, segment_ids=ids)).all(1))
    assert finite(model, np.arange(20) // 10).all()
    assert finite(model, np.zeros(20, int)).tolist() == [True] * 16 + [False] * 4


@pytest.mark.parametrize(("name", "buffer"), [("gemma4", "layer_scalar"), ("deepseek-v3", "e_score_correction_bias")])
def test_a_buffer_is_no_parameter(tmp_path, name, buffer):
    model = mirjax.load_model(make_family(tmp_path, name), progress=False)
    frozen = [weight for weight in mirjax.models.weights_of(model) if not isinstance(weight, nnx.Param)]
    assert frozen and all(weight.layout.parts[0][0].endswith(buffer) for weight in frozen)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "activation_function", "mish"),
        ("gpt-neox", "sliding_window", 8),
        ("smollm3", "no_rope_layers", [1]),
        ("phi3", "is_causal", False),
        ("mixtral", "attention_chunk_size", 8),
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma2", "attn_logit_softcapping", 0),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "num_kv_shared_layers", 7),
        ("gemma4", "vocab_size_per_layer_input", 100),
        ("gemma4", "per_layer_config", {"1": {"head_dim": 32}}),
        ("gemma4", "per_layer_config", {"1": {"hidden_size": 32}}),
        ("gemma4", "per_layer_config", {"last": {}}),
        ("deepseek-v2", "norm_topk_prob", True),
        ("deepseek-v2", "topk_method", "noaux_tc"),
        ("deepseek-v2", "num_key_value_heads", 2),
        ("deepseek-v3", "n_group", 8),
        ("deepseek-v3", "num_experts_per_tok", 5),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(name, key, value):
    family, settings = DECODERS[name]
    values = SIZES | settings | {"architectures": ["GPT2LMHeadModel" if name == "gpt2" else f"{family}ForCausalLM"]}
    model_config(Settings(values))
    with pytest.raises(mirjax.CheckpointError, match=f"{key} must be"):
        model_config(Settings(values | {key: value}))
